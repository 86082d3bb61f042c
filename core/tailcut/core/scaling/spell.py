"""A short stretch of the traffic of one group of pools. The autoscaler learns a spell at a time."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tailcut.core.goal import Goal
from tailcut.core.scaling.windows import Window
from tailcut.core.stats import Histogram, Times, merged, no_times, quantile_s

_PEAK_QUANTILE = 0.8
"""Of the load that arrivals found. With that many replicas, about 95% of them start within the objective,
since most of the rest wait only briefly. It held within 15% on all the traces of docs/performance.md."""


@dataclass
class Spell:
    """The sum of consecutive windows, over all of a group's pools."""

    seconds: float = 0.0
    ended_at: float = 0.0
    work_s: dict[str, float] = field(default_factory=dict)
    most_at_once: dict[str, float] = field(default_factory=dict)
    """These two are by pool."""
    load: Histogram = field(default_factory=dict)
    times: Times = field(default_factory=no_times)
    by_goal: dict[Goal, Times] = field(default_factory=dict)
    alone: dict[Goal | None, Histogram] = field(default_factory=dict)
    """`times`, `by_goal` and `alone` are as in a `Window`. Those that wait do so at the spell's end."""
    least_token_s: float = 0.0

    def add_demand(
        self, now: float, span_s: float, windows: Mapping[str, Window], slots: Mapping[str, float]
    ) -> None:
        self.seconds += span_s
        self.ended_at = now
        self.least_token_s = min(window.least_token_s for window in windows.values())
        for pool, window in windows.items():
            self.work_s[pool] = self.work_s.get(pool, 0.0) + span_s * window.demand(slots[pool])
            self.most_at_once[pool] = max(self.most_at_once.get(pool, 0.0), window.most_at_once(slots[pool]))
            self.load = merged((self.load, window.load))

    def add_latencies(self, windows: Sequence[Window]) -> None:
        for times in (self.times, *self.by_goal.values()):
            times.waiting_ages = {}
        for window in windows:
            self.times = self.times.plus(window.times)
            for goal, times in window.by_goal.items():
                self.by_goal[goal] = times.plus(self.by_goal.get(goal, no_times()))
            for each, alone in window.alone.items():
                self.alone[each] = merged((self.alone.get(each, {}), alone))

    def times_of(self, goal: Goal | None) -> Times:
        """Of the requests that have this goal. None stands for the service's."""
        if goal is None:
            return functools.reduce(Times.without, self.by_goal.values(), self.times)
        return self.by_goal.get(goal, no_times())

    @property
    def mean(self) -> float:
        """The mean demand, in replicas."""
        by_pool = [min(self.most_at_once[pool], s / self.seconds) for pool, s in self.work_s.items()]
        return max(0.0, sum(by_pool))

    @property
    def peak(self) -> float:
        """The replicas that its bursts needed."""
        return max(self.mean, quantile_s(self.load, _PEAK_QUANTILE) or 0.0)

    @property
    def has_backlog(self) -> bool:
        """Whether its waits come from work that piled up, and not from one burst."""
        return self.times.p95_s("queue_wait") > self.seconds / 10
