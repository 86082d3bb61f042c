"""Several routers, one schedule.

Every router serves clients and relays tokens. The oldest one that reaches the workers also runs the queue for
all of them, so slots are shared exactly, however traffic is split. The others send it a few bytes a request.

The leader holds nothing that the others cannot tell its successor: each router knows its own leases, and
sends them all again when the leader changes. Routers that cannot reach each other schedule apart, and engines
queue the excess until they meet again.

The same links carry two more things. `quotas.py` holds tenants' limits over all routers, and `lessons.py`
shares what each router has learned.
"""
