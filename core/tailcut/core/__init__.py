"""What every part shares: the spec, the statistics, the scaling policy and the wire.

Private: nothing in this package is a stable interface.
"""
