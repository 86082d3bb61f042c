"""Why the slowest requests are slow. `tailcut explain` and the live page both show it.

- `table.py` holds the answers as columns, and `timings.py` learns the engines' speed from them.
- `delays.py` works out how long each would have taken alone, and splits the rest of its time into parts.
- `blame.py` gives those parts to causes, by what `patterns.py` and `evictions.py` find.
- `causes.py` ranks the causes, `diagnosis.py` sums all of it up, and `page.py` draws it.
"""
