"""Runs an OpenAI batch file as flex work.

The output file is the only record of progress: a row is done when its answer is there. `rows.py` reads the
input, `index.py` remembers its rows on disk, `results.py` keeps the output, and `job.py` sends what is not
done.
"""
