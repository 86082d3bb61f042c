"""The router. A request meets admit, predict, queue, place and relay, in that order.

Private: nothing in this package is a stable interface.
"""
