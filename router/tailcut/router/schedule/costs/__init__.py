"""How long work takes, learned from the requests that are served.

A `meter.py` watches one engine, and turns what it sees into rows: so much work took so many seconds.
`fits.py` fits a `timing.py` to those rows, and prices requests by it. `trust.py` judges the predictor.
"""
