"""An engine with no model, only the timing of one.

Private: nothing in this package is a stable interface.
"""
