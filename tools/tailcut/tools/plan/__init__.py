"""Searches, with the simulator, for the cheapest service that meets an objective on some traffic.

- `builds.py` lists the replicas that could be bought and would start, and `measured.py` times them from a
  log.
- `shapes.py` makes fleets of those: one pool, or a narrow one that hands off to a wide one.
- `traffic.py` cuts the traffic into parts, and `trial.py` runs one fleet on them, in `workers.py`.
- `search.py` finds the cheapest of the fleets, and `planner.py` adds those that it is compared with.
- `cures.py` prices the ways to get more cache, where that is what runs out.
- `advice.py` puts the result in words.
"""
