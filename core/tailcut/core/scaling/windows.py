"""Turns routers' running totals into what happened between two readings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tailcut.core.goal import Goal
from tailcut.core.stats import Histogram, PoolStats, RouterStats, Times, merged, no_times, quantile_s, since
from tailcut.core.work import Speed, Work

_OWN_HALF = 0.5
"""In replicas. The load that an arrival notes leaves out half of its own, which is at most one replica."""


def _times_since(old: Times, new: Times) -> Times:
    return replace(new.without(old), waiting_ages=new.waiting_ages)


def _add_growth(sums: dict[str, float], old: dict[str, float], new: dict[str, float], per: float = 1) -> None:
    for name, total in new.items():
        sums[name] = sums.get(name, 0.0) + (total - old.get(name, 0.0)) / per


def _is_measured(speed: Speed | None) -> bool:
    return speed is not None and speed.is_measured


@dataclass
class Window:
    """One pool's traffic between two readings, summed over all routers."""

    times: Times = field(default_factory=no_times)
    by_goal: dict[Goal, Times] = field(default_factory=dict)
    """The part of `times` that belongs to requests with an objective other than the service's."""
    replicas: float = 0.0
    """The replicas that the offered work would keep busy. This and the next seven come from `Offered`."""
    work: Work = field(default_factory=Work)
    """In all, and not for each second."""
    speed: Speed | None = None
    fitting: dict[str, float] = field(default_factory=dict)
    load: Histogram = field(default_factory=dict)
    alone: dict[Goal | None, Histogram] = field(default_factory=dict)
    """None stands for the service's goal."""
    backlog_s: float = 0.0
    least_token_s: float = 0.0
    tier_seconds: dict[str, float] = field(default_factory=dict)
    slots: float = 0.0
    """The slots that the offered work would keep busy: what ran, what was shed, and the backlog's growth."""
    served_slots: float = 0.0
    """The slots that were really held."""
    kv_tokens: float = 0.0
    running: int = 0

    def add(self, old: PoolStats, new: PoolStats, span_s: float) -> None:
        """Adds what one router counted between two of its reports."""
        served = new.slot_seconds - old.slot_seconds
        unserved = new.shed_slot_seconds - old.shed_slot_seconds
        unserved += (new.backlog_tokens - old.backlog_tokens) * new.slot_seconds_per_token
        self._add_times(old, new)
        self.slots += (served + unserved) / span_s
        self.served_slots += served / span_s
        self.kv_tokens += (new.kv_token_seconds - old.kv_token_seconds) / span_s
        self.running += new.running
        _add_growth(self.tier_seconds, old.tier_seconds, new.tier_seconds)
        _add_growth(self.fitting, old.offered.fitting_seconds, new.offered.fitting_seconds, span_s)
        self.replicas += (new.offered.seconds - old.offered.seconds) / span_s
        self.work = self.work.plus((new.offered.work or Work()).plus(old.offered.work or Work(), -1))
        if self.speed is None or new.offered.seconds > old.offered.seconds or _is_measured(new.offered.speed):
            self.speed = new.offered.speed
        self.load = merged((self.load, since(old.offered.load, new.offered.load)))
        self.backlog_s += new.offered.backlog_seconds
        self.least_token_s = max(self.least_token_s, new.offered.least_token_s)

    def _add_times(self, old: PoolStats, new: PoolStats) -> None:
        self.times = self.times.plus(_times_since(old, new))
        times_before = dict(old.by_goal or ())
        for goal, times in new.by_goal or ():
            more = _times_since(times_before.get(goal, no_times()), times)
            if more != no_times():
                self.by_goal[goal] = more.plus(self.by_goal.get(goal, no_times()))
        alone_before = {None: old.offered.alone} | dict(old.offered.alone_by_goal)
        for each, alone in [(None, new.offered.alone), *new.offered.alone_by_goal]:
            self.alone[each] = merged((self.alone.get(each, {}), since(alone_before.get(each, {}), alone)))

    def demand(self, slots_per_replica: float) -> float:
        """In replicas. The slots that were really held are a floor, in case the work was priced too low."""
        held_for_arrivals = min(self.served_slots, self.slots)  # and not for a backlog that drains
        return max(self.replicas, held_for_arrivals / slots_per_replica)

    def most_at_once(self, slots_per_replica: float) -> float:
        """The most replicas that its requests could have used at once.

        A request's whole work counts when it arrives. Over a short time, one long answer could thus look like
        the work of several replicas, though it can run on only one.
        """
        load = (quantile_s(self.load, 1) or 0.0) + _OWN_HALF if self.load else 0.0
        return max(load, self.served_slots / slots_per_replica)


class Windows:
    """Remembers each router's last report."""

    def __init__(self) -> None:
        self._previous: dict[str, RouterStats] = {}

    def advance(self, reports: Sequence[RouterStats], pools: Sequence[str]) -> dict[str, Window] | None:
        """Returns None until every router has been read twice.

        Routers may still report on a pool that has left the spec. Its traffic counts for the last of `pools`.
        """
        previous, self._previous = self._previous, {report.router: report for report in reports}
        if not reports or any(
            r.router not in previous or r.clock_s <= previous[r.router].clock_s for r in reports
        ):
            return None
        windows: dict[str, Window] = {}
        for report in reports:
            old = previous[report.router]
            for name, stats in report.pools.items():
                window = windows.setdefault(name if name in pools else pools[-1], Window())
                window.add(old.pools[name], stats, report.clock_s - old.clock_s)
        return windows
