"""Finds a replica that is far slower than the others of its pool, as with a throttled or shared GPU.

It is judged by the rows that `Costs` learns from, so a replica that is slow because it is busy is no laggard.
A laggard gets one request at a time, is chosen as if all its work took that much longer, and teaches `Costs`
nothing. One row at the usual pace clears it, and now and then it is given a request that could show one.
"""

import operator
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tailcut.router.schedule.costs import Costs
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.timing import Timing

_TIMES_SLOWER = 5.0
_SECONDS_OF_EVIDENCE = 3
"""A row from each of so many different seconds, so that one pause is not enough."""
_TRY_AGAIN_AFTER_S = 30.0

_Row = tuple[Timing, float]


@dataclass(slots=True)
class _Seen:
    latest: _Row | None = None
    rows: deque[_Row] = field(default_factory=lambda: deque(maxlen=_SECONDS_OF_EVIDENCE))
    row_at: float = 0.0


class Laggards:
    """Stands between the meters and `Costs`."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._seen: dict[str, _Seen] = {}

    def observe(self, replica: Replica, terms: Timing, seconds: float) -> None:
        if seen := self._seen.get(replica.url):
            seen.latest = terms, seconds
        if not replica.is_laggard:
            self._costs.observe(replica.pool, terms, seconds)

    def _paces(self, replica: Replica) -> list[float]:
        """By today's timing, which may have changed since the rows came."""
        timing = self._costs.timings[replica.pool]
        rows = self._seen[replica.url].rows
        return [seconds / max(1e-6, sum(map(operator.mul, terms, timing))) for terms, seconds in rows]

    def review(self, replicas: Iterable[Replica], now: float) -> Iterator[Replica]:
        """Call it once a second. Yields those that it has changed."""
        by_pool: dict[str, dict[Replica, list[float]]] = {}
        before, self._seen = self._seen, {}
        for replica in replicas:
            seen = self._seen[replica.url] = before.get(replica.url) or _Seen()
            if seen.latest:
                seen.rows.append(seen.latest)
                seen.latest, seen.row_at = None, now
            if paces := self._paces(replica):
                by_pool.setdefault(replica.pool, {})[replica] = paces
        for pool in by_pool.values():
            usual = statistics.median_low(map(statistics.median_high, pool.values()))
            for replica, paces in pool.items():
                slowness = min(paces) / usual if len(paces) == _SECONDS_OF_EVIDENCE else 1.0
                if slowness > _TIMES_SLOWER or replica.is_laggard:
                    replica.is_laggard = slowness > _TIMES_SLOWER
                    is_on_trial = now - self._seen[replica.url].row_at > _TRY_AGAIN_AFTER_S
                    replica.slowness = slowness if replica.is_laggard and not is_on_trial else 1.0
                    yield replica
