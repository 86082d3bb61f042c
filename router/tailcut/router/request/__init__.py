"""One request, from its arrival to its ending. `path.py` reads from top to bottom.

| to change | go to |
|---|---|
| whether a failed request is tried again | `retry.py`: a kind in `Failure`, and a rule in `decide` |
| which service and revision answer | `directory.py`, `service.py`, `visits.py` |
| what follows a failure or a recall | `answering.py` |
| how one worker is called, and given up | `attempt.py`, `calls.py` |
| the two legs of a hand-off | `handoff.py`, `legs.py` |
| a key's limits | `charge.py`, `admit/limits.py`; `peers/quotas.py` holds them over all routers |
| what a tenant is billed for | `telemetry/metering.py` |
| which routes reach a worker | `admit/routes.py` |
| where and when a request runs | `schedule/place/` |
| what the scheduler is told of a request | `tickets.py` |
"""
