"""Finds the cheapest fleet that meets the objective, without running most of them.

A fleet meets the objective if each quarter of the traffic does, with steps that are slower by the timing's
error.

1. A shape is dropped if requests would miss on idle replicas, or if its work alone would cost more than the
   cheapest fleet so far. One with roles is also dropped if its work costs far more than that fleet's does.
2. Any other is tried at the largest size that is still cheaper, on the busiest quarter alone. Most miss, and
   a run ends as soon as it has. The smallest size of one that meets is found by halving.
3. The winner runs on the other quarters. If one misses, the search goes on with that quarter. What has
   missed once is not tried again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tailcut.tools.plan.shapes import MOST_REPLICAS, Candidate, Counts, Shape
from tailcut.tools.plan.trial import Trials
from tailcut.tools.plan.workers import AT_ONCE, Workers

_FIRST_TRY = 3
"""A search begins at no more than this many times the fleet that the work alone would fill."""
_SESSIONS_FLOOR = 0.5
"""Sessions last longer when they are served slowly, so this share of the GPUs for their work might do."""
_DEAREST_WORK = 1.3
"""Roles are slow to try, and seldom make up for hardware whose work costs this many times as much."""
OURS = "tailcut"
_CLOSE_ENOUGH = 0.03
"""Sizes within this share of each other are not told apart."""


@dataclass
class _Range:
    """The sizes of one shape that may still meet the objective, in its units."""

    shape: Shape
    policy: str
    least: int
    most: int
    work_cost: float
    """What the work alone would cost an hour."""

    @property
    def least_cost(self) -> float:
        return max(self.work_cost, sum(build.gpus for build in self.shape.builds) * self.shape.price)

    def most_for_less_than(self, cost: float) -> int:
        units = cost / (self.shape.unit * self.shape.price)
        return self.most if units > self.most else math.ceil(units - 1e-9) - 1


def _counts_that_meet(trials: Trials, sizes: _Range, units: int, parts: Sequence[int]) -> Counts | None:
    for counts in trials.splits(sizes.shape, units * sizes.shape.unit):
        candidate = Candidate(sizes.shape, counts, sizes.policy)
        if all(trials.p99_s_if_met(candidate, part) < math.inf for part in parts):
            return counts
    return None


def _smallest(
    trials: Trials, sizes: _Range, below_cost: float, parts: Sequence[int]
) -> tuple[int, Counts | None]:
    """Returns the fewest units that have not missed, and the counts of the smallest fleet that met."""
    least, most = sizes.least, sizes.most_for_less_than(below_cost)
    units = min(most, _FIRST_TRY * least)
    while not (best := _counts_that_meet(trials, sizes, units, parts)):
        if units == most:
            return most + 1, None
        least, units = units + 1, min(most, 2 * units)
    while units - least > _CLOSE_ENOUGH * units:
        tried = (least + units) // 2
        if counts := _counts_that_meet(trials, sizes, tried, parts):
            units, best = tried, counts
        else:
            least = tried + 1
    return least, best


@dataclass
class Search:
    """What has been found out about the traffic. It serves one policy after another."""

    workers: Workers
    parts: list[int] = field(default_factory=list)
    """The parts on which fleets are tried, the hardest first."""
    one_pool: Candidate | None = None
    """The cheapest fleet without roles that has met those, under Tailcut's policy."""

    def _range(self, shape: Shape, policy: str) -> _Range:
        trials = self.workers.trials
        busy = [trials.busy_gpus(shape, part) for part in range(len(trials.parts))]
        self.parts = self.parts or [busy.index(max(busy))]
        floor = max(busy) * (_SESSIONS_FLOOR if trials.traffic.has_sessions else 1)
        least_gpus = max(sum(build.gpus for build in shape.builds), floor)
        least = math.ceil(least_gpus / shape.unit)
        useful = trials.most_useful_replicas(shape) * shape.builds[-1].gpus // shape.unit
        return _Range(shape, policy, least, min(MOST_REPLICAS, max(least, useful)), max(busy) * shape.price)

    def _cheapest_on_parts(self, ranges: list[_Range], below_cost: float = math.inf) -> Candidate | None:
        best: Candidate | None = None
        left = sorted(ranges, key=lambda sizes: (sizes.shape.has_roles, sizes.least_cost))
        while True:
            cost = best.cost_per_hour if best else below_cost
            left = [sizes for sizes in left if sizes.least <= sizes.most_for_less_than(cost)]
            if not left:
                return best
            # Once there is a cost to beat, most shapes take one short run, so many are started together.
            count = sum(each.shape.has_roles == left[0].shape.has_roles for each in left) if best else AT_ONCE
            batch, left = left[:count], left[count:]
            results = self.workers.each(_smallest, [(sizes, cost, self.parts) for sizes in batch])
            for sizes, (least, counts) in zip(batch, results, strict=True):
                sizes.least = least
                found = counts and Candidate(sizes.shape, counts, sizes.policy)
                if found and (not best or found.cost_per_hour < best.cost_per_hour):
                    best = found
                    dearest = _DEAREST_WORK * sizes.work_cost
                    left = [each for each in left if not each.shape.has_roles or each.work_cost <= dearest]
                    if found.policy == OURS and not found.shape.has_roles:
                        self.one_pool = found

    def _ranges(self, ways: Iterable[tuple[Shape, str]]) -> list[_Range]:
        return [
            self._range(shape, policy)
            for shape, policy in ways
            if self.workers.trials.overrun_alone(shape) <= 1
        ]

    def cheapest_of(self, ways: Iterable[tuple[Shape, str]], below_cost: float) -> Candidate | None:
        """Each way is a shape and a policy. It need only meet the hardest parts, which favours a rival."""
        return self._cheapest_on_parts(self._ranges(ways), below_cost)

    def cheapest(self, shapes: Iterable[Shape]) -> Candidate | None:
        ranges = self._ranges((shape, OURS) for shape in shapes)
        hard: list[int] = []
        while best := self._cheapest_on_parts(ranges):
            if missed := self.parts_missed_by(best, len(self.parts)):
                self.parts = hard = [missed[0], *hard]
            elif self.meets_as_shown(best):
                return best
            else:
                [sizes] = (each for each in ranges if each.shape is best.shape)
                sizes.least = max(sizes.least, best.gpus // best.shape.unit) + 1
        return None

    def meets_as_shown(self, candidate: Candidate) -> bool:
        """A fleet that only just meets each part may miss by chance in the run that the plan shows."""
        return self.workers.start(Trials.run, candidate, self.parts[0]).result().meets

    def parts_missed_by(self, candidate: Candidate, tried: int) -> list[int]:
        """It has already met the first `tried` of `parts`."""
        others = [part for part in range(len(self.workers.trials.parts)) if part not in self.parts[:tried]]
        found = self.workers.each(Trials.p99_s_if_met, [(candidate, part) for part in others])
        return [part for part, p99_s in zip(others, found, strict=True) if p99_s == math.inf]
