"""When and where each request runs. Nothing here does I/O or reads a clock, so the simulator runs it too.

The problem
-----------
An engine works in steps. Each step advances every running answer by one token, and computes a piece of any
new prompt. A long prompt therefore stalls every answer beside it, and once a request is inside an engine it
can be neither reordered nor moved. Counting requests does not see this, so the scheduler counts seconds.

A request's way
---------------
1. The router writes down what it knows of the request in a `Ticket`, and opens a `Lease` on it. All that
   becomes of the request reaches the scheduler through that lease.
2. The `Dispatcher` hands the ticket to the `Scheduler`, perhaps in another router. The scheduler opens a
   `Booking`, its private notes on this one stay, and prices it by what `costs/` has learned.
3. The booking waits in `queue/`, which offers requests by priority, objective, tenants' shares and size.
4. `place/` picks one of the `replicas/` for each request that is offered, or says that it should wait.
   It may give the replica only the prompt, as a first leg, and then picks again for the answer.
5. The lease reports the first token and the end. Those two moments are what `costs/` learns from.

The `Roster` follows replicas as they join, report and leave. `flex/` runs low-priority work in the gaps, and
`stats/` keeps the totals that the autoscaler reads.

What always holds
-----------------
- Each booking is in exactly one place: in the queue, or on one replica.
- No pool is a wall. A home pool only settles near ties, and a replica of any role can serve a request whole.
- An estimate holds or refuses a request only while the engine confirms it (`replicas/checks.py`).
- Whoever opens a lease ends it, and that frees the slot.

docs/scheduler.md follows three requests through all this, with numbers.
"""
