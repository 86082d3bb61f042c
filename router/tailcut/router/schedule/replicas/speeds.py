"""Learns how fast each replica is beside the others of its pool, which may have other GPUs.

A replica is judged by the rows that `Costs` learns from, so one that is slow because it is busy is not slow
here. Its `slowness` multiplies the delay of whatever would be placed on it. A pool's timing stays that of its
average replica: with speeds of 3, 1 and 1, the mean is 1.67, and the slownesses are 0.56, 1.67 and 1.67.

A *laggard* is far slower than the rest, as with a throttled or shared GPU. It teaches `Costs` nothing, and
gets one request at a time, unless many are waiting.

One sample at the usual pace clears a replica. A slow one may get no work to show that with, so from time to
time it is put on trial: it is taken to be as fast as any, for one more request.
"""

import operator
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.replicas.replica import Replica

_UNLIKE = 1.3
"""A replica differs from its pool's median if every sample says so by this factor. Chance seldom does."""
_LAGGING = 5.0
"""A replica this much slower than its pool's median is a laggard. Mispriced work alone stays below it."""
_SAMPLES = 3
"""A second gives at most one sample, so one pause is not enough to change a replica's slowness."""
_LEAST_SAMPLE_S = 0.1
"""Rows are added up until they last this long. Shorter ones are mostly the network's jitter."""
_TRY_A_LAGGARD_AFTER_S = 8.0
"""So a laggard that has recovered is back within about 15 s."""
_TRY_A_SLOW_ONE_AFTER_S = 30.0
"""Other GPUs stay as they are, so trials of them are rarer."""

_NO_WORK = Timing(0, 0, 0, 0, 0, 0)


@dataclass(slots=True)
class _Seen:
    """What one replica has done, and how long that took."""

    terms: Timing = _NO_WORK
    seconds: float = 0.0
    """These two add up the rows since the last sample."""
    samples: deque[tuple[Timing, float]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    slowness: float = 1.0
    """As learned. The replica's own is lower during a trial."""
    tried_at: float = 0.0
    """When it last gave a sample, or was put on trial as a laggard."""

    def take_sample(self, now: float) -> None:
        if self.seconds >= _LEAST_SAMPLE_S:
            self.samples.append((self.terms, self.seconds))
            self.terms, self.seconds, self.tried_at = _NO_WORK, 0.0, now

    def paces(self, timing: Timing) -> list[float]:
        """How many times longer than this timing says each sample took."""
        return [took_s / max(1e-6, sum(map(operator.mul, terms, timing))) for terms, took_s in self.samples]


def _times_slower(paces: Sequence[float], usual: float) -> float:
    """Goes by the sample that is nearest to the usual pace, and is 1 unless that is clearly unlike it."""
    if len(paces) < _SAMPLES:
        return 1.0
    if min(paces) > usual * _UNLIKE:
        return min(paces) / usual
    return max(paces) / usual if max(paces) < usual / _UNLIKE else 1.0


class Speeds:
    """Sees every row on its way from a meter to `Costs`."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._seen: dict[str, _Seen] = {}

    def observe(self, replica: Replica, terms: Timing, seconds: float) -> None:
        seen = self._seen.get(replica.name) or _Seen()
        seen.terms = Timing(*map(operator.add, seen.terms, terms))
        seen.seconds += seconds
        if not replica.is_laggard:
            self._costs.observe(replica.pool, terms, seconds / seen.slowness)

    def review(self, replicas: Iterable[Replica], now: float, *, many_wait: bool) -> Iterator[Replica]:
        """Call it once a second. Yields those that it has changed."""
        by_pool: dict[str, dict[Replica, list[float]]] = {}
        before, self._seen = self._seen, {}
        for replica in replicas:
            seen = self._seen[replica.name] = before.get(replica.name) or _Seen()
            seen.take_sample(now)
            by_pool.setdefault(replica.pool, {})[replica] = seen.paces(self._costs.timings[replica.pool])
        for paces in by_pool.values():
            least_slowness = self._judge(paces)
            for replica in paces:
                was = replica.slowness, replica.laggards_limit
                self._treat(replica, least_slowness, now, many_wait=many_wait)
                if (replica.slowness, replica.laggards_limit) != was:
                    yield replica

    def _judge(self, paces: Mapping[Replica, Sequence[float]]) -> float:
        """Notes the slowness of each replica of one pool, and returns the least."""
        usual = statistics.median_low(
            [statistics.median_high(each) for each in paces.values() if each] or [1]
        )
        slower = {replica: _times_slower(each, usual) for replica, each in paces.items()}
        mean_speed = statistics.fmean(1 / times for times in slower.values() if times <= _LAGGING)
        for replica, times in slower.items():
            replica.is_laggard = times > _LAGGING
            self._seen[replica.name].slowness = times * mean_speed
        return min(slower.values()) * mean_speed

    def _treat(self, replica: Replica, least_slowness: float, now: float, *, many_wait: bool) -> None:
        seen = self._seen[replica.name]
        replica.slowness = seen.slowness
        replica.laggards_limit = 1 if replica.is_laggard and not many_wait else None
        if replica.laggards_limit and now - seen.tried_at > _TRY_A_LAGGARD_AFTER_S:
            seen.tried_at = now
            replica.slowness = least_slowness
            replica.laggards_limit = replica.in_flight + 1
        elif not replica.in_flight and now - seen.tried_at > _TRY_A_SLOW_ONE_AFTER_S:
            replica.slowness = least_slowness
