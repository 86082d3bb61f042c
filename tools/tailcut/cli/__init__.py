"""The command line. Commands import their work late, so that each starts quickly.

Private: nothing in this package is a stable interface.
"""
