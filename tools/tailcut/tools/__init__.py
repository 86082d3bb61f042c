"""What the command line does beyond routing.

Private: nothing in this package is a stable interface.
"""
