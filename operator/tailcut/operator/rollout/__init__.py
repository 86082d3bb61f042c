"""How a service gets from one revision to the next.

`revisions.py` remembers which revision is stable and which is wanted. `groups.py` says how their pods are
doing, and `steps.py` decides from that how many replicas each should have now.
"""
