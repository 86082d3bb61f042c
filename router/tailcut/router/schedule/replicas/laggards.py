"""Finds a replica that is far slower than the others of its pool, as with a throttled or shared GPU.

It is judged by the rows that `Costs` learns from, so a replica that is slow because it is busy is no laggard.
A laggard is chosen as if all its work took that much longer, and teaches `Costs` nothing. It gets one request
at a time, unless many are waiting. One row at the usual pace clears it, so one that has given no row for a
while is put on trial: it is given one more request, as if it were well.
"""

import operator
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.replicas.replica import Replica

_TIMES_SLOWER = 5.0
"""A replica this much slower than its pool's median is a laggard. Mispriced work alone stays below it."""
_SECONDS_OF_EVIDENCE = 3
"""It must be slow in this many different seconds, so that one pause is not enough."""
_TRY_AGAIN_AFTER_S = 8.0
"""A laggard gets a trial this often, so one that has recovered is back within about 15 s."""

_Row = tuple[Timing, float]


@dataclass(slots=True)
class _Seen:
    latest: _Row | None = None
    rows: deque[_Row] = field(default_factory=lambda: deque(maxlen=_SECONDS_OF_EVIDENCE))
    tried_at: float = 0.0
    """When it last gave a row, or was given a request on trial."""


class Laggards:
    """Sees every row on its way from a meter to `Costs`, and keeps back those of laggards."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._seen: dict[str, _Seen] = {}

    def observe(self, replica: Replica, terms: Timing, seconds: float) -> None:
        if seen := self._seen.get(replica.url):
            seen.latest = terms, seconds
        if not replica.is_laggard:
            self._costs.observe(replica.pool, terms, seconds)

    def _paces(self, replica: Replica) -> list[float]:
        """How many times longer than expected each of its latest rows took, by the present timing."""
        timing = self._costs.timings[replica.pool]
        rows = self._seen[replica.url].rows
        return [seconds / max(1e-6, sum(map(operator.mul, terms, timing))) for terms, seconds in rows]

    def review(self, replicas: Iterable[Replica], now: float, *, many_wait: bool) -> Iterator[Replica]:
        """Call it once a second. Yields those that it has changed."""
        by_pool: dict[str, dict[Replica, list[float]]] = {}
        before, self._seen = self._seen, {}
        for replica in replicas:
            seen = self._seen[replica.url] = before.get(replica.url) or _Seen()
            if seen.latest:
                seen.rows.append(seen.latest)
                seen.latest, seen.tried_at = None, now
            if paces := self._paces(replica):
                by_pool.setdefault(replica.pool, {})[replica] = paces
        for pool in by_pool.values():
            usual = statistics.median_low(map(statistics.median_high, pool.values()))
            for replica, paces in pool.items():
                slowness = min(paces) / usual if len(paces) == _SECONDS_OF_EVIDENCE else 1.0
                if slowness > _TIMES_SLOWER or replica.is_laggard:
                    self._treat(replica, slowness, now, many_wait=many_wait)
                    yield replica

    def _treat(self, replica: Replica, slowness: float, now: float, *, many_wait: bool) -> None:
        seen = self._seen[replica.url]
        replica.is_laggard = slowness > _TIMES_SLOWER
        replica.slowness = slowness if replica.is_laggard else 1.0
        replica.laggards_limit = 1 if replica.is_laggard and not many_wait else None
        if replica.laggards_limit and now - seen.tried_at > _TRY_AGAIN_AFTER_S:
            seen.tried_at = now
            replica.slowness = 1.0
            replica.laggards_limit = replica.in_flight + 1
