"""Reads users' traffic: traces, prompt files and logs. Start at `traffic.py`.

- `records.py` parses the file, `shapes.py` knows other tools' formats, and `nested.py` makes flat rows.
- `columns.py` finds what each column holds, and `entries.py` makes requests of a row, with `prompts.py`,
  `answers.py` and `times.py`.
- `services.py` picks one model's requests, and `turns.py` joins them into sessions.
- `guesses.py` finds what only the rows together show.

Each reader names the cause of what it cannot read, and the line where it can.
"""
