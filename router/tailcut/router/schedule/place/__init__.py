"""Which replica a request goes to. `placement.py` is Tailcut's rule, and `rivals.py` has other balancers'."""
