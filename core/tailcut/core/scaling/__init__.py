"""How many replicas each pool should have. Nothing here does I/O, so the simulator runs it too.

The problem
-----------
A replica takes minutes to start, and a burst is over in seconds. Queue wait cannot size a fleet by itself,
since it stays near zero until the fleet is almost full. So the fleet is sized from the work that is offered,
with room for the bursts that this traffic is known to have, and the queue wait only corrects that.

One round
---------
`loop.py` runs these steps every second or two.

1. The routers' running totals become one *window* for each pool (`windows.py`).
2. Windows add up to *spells* of about a minute (`spell.py`). Each has a mean demand and a peak, in replicas.
3. The latest spells say what peak to expect when a new replica could be ready (`forecast.py`).
4. A *margin* goes on top. It rises when an objective is missed (`judge.py`), and slowly falls otherwise
   (`margin.py`).
5. That need is shared among the pools (`autoscaler.py`), and put as work (`buying.py`). The work goes to the
   pools that do it for least (`mix.py`), with batches small enough for the objective's tokens (`pace.py`).
6. Needs become whole counts, which rise at once and fall late (`counts.py`), within a budget (`budget.py`).

Say that demand is 4 replicas and its bursts reach 6. With a margin of 10%, the need is 6.6, so 7 are run.
With no reports from the routers, nothing is decided and the counts hold.
"""
