"""How the reports of several routers become one window of time for the autoscaler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tailcut.core.kvcache import USABLE_KV
from tailcut.core.stats import Histogram, Offered, PoolStats, RouterStats, merged, quantile_s

_OWN_HALF = 0.5
"""The load that an arrival notes leaves out half of its own, which is at most one replica."""


def _since(old: Histogram, new: Histogram) -> Histogram:
    return {bucket: n - old.get(bucket, 0) for bucket, n in new.items() if n > old.get(bucket, 0)}


@dataclass
class Window:
    """One pool between two readings, over all routers."""

    requests: int = 0
    refused: int = 0
    replicas: float = 0.0
    """Offered work, as replicas kept busy. This and the next five are as in `Offered`."""
    fitting: dict[str, float] = field(default_factory=dict)
    load: Histogram = field(default_factory=dict)
    alone: Histogram = field(default_factory=dict)
    backlog_s: float = 0.0
    least_token_s: float = 0.0
    is_priced: bool = False
    """False from the first release's routers, which count only slots and KV."""
    tier_seconds: dict[str, float] = field(default_factory=dict)
    slots: float = 0.0
    """Offered work, as slots kept busy: what ran, what was shed, and the growth of the backlog."""
    served_slots: float = 0.0
    kv_tokens: float = 0.0
    kv_per_replica: int | None = None
    backlog_slot_seconds: float = 0.0
    running: int = 0
    decode_seconds: float = 0.0
    decode_tokens: int = 0
    queue_wait: Histogram = field(default_factory=dict)
    first_token: Histogram = field(default_factory=dict)
    total: Histogram = field(default_factory=dict)
    waiting_ages: Histogram = field(default_factory=dict)

    def add(self, old: PoolStats, new: PoolStats, span_s: float) -> None:
        served = new.slot_seconds - old.slot_seconds
        unserved = new.shed_slot_seconds - old.shed_slot_seconds
        unserved += (new.backlog_tokens - old.backlog_tokens) * new.slot_seconds_per_token
        self.requests += new.requests - old.requests
        self.slots += (served + unserved) / span_s
        self.served_slots += served / span_s
        self.kv_tokens += (new.kv_token_seconds - old.kv_token_seconds) / span_s
        self.backlog_slot_seconds += new.backlog_tokens * new.slot_seconds_per_token
        self.running += new.running
        self.decode_seconds += new.decode_seconds - old.decode_seconds
        self.decode_tokens += new.decode_tokens - old.decode_tokens
        self.waiting_ages = merged((self.waiting_ages, new.waiting_ages))
        for name in ("queue_wait", "first_token", "total"):
            setattr(self, name, merged((getattr(self, name), _since(getattr(old, name), getattr(new, name)))))
        self.refused += (new.refused or 0) - (old.refused or 0)
        for tier, seconds in (new.tier_seconds or {}).items():
            more_s = seconds - (old.tier_seconds or {}).get(tier, 0.0)
            self.tier_seconds[tier] = self.tier_seconds.get(tier, 0.0) + more_s
        if old.offered and new.offered:
            self._add_offered(old.offered, new.offered, span_s)

    def demand(self, slots_per_replica: int) -> float:
        """In replicas. Slots that are really held are a floor, in case the work was priced too low."""
        if self.is_priced:
            held_for_arrivals = min(self.served_slots, self.slots)  # and not for a backlog that drains
            return max(self.replicas, held_for_arrivals / slots_per_replica)
        by_kv = 0.0
        if self.served_slots and self.kv_per_replica:
            # Waiting requests hold no KV yet: they are taken to be like the running ones.
            by_kv = self.kv_tokens * self.slots / self.served_slots / (USABLE_KV * self.kv_per_replica)
        return max(self.slots / slots_per_replica, by_kv)

    def most_at_once(self, slots_per_replica: int) -> float:
        """The replicas that its requests could use. It bounds a mean over less time than an answer takes."""
        if not self.is_priced:
            return math.inf
        load = (quantile_s(self.load, 1) or 0.0) + _OWN_HALF if self.load else 0.0
        return max(load, self.served_slots / slots_per_replica)

    def _add_offered(self, old: Offered, new: Offered, span_s: float) -> None:
        self.is_priced = True
        self.replicas += (new.seconds - old.seconds) / span_s
        for pool, seconds in new.fitting_seconds.items():
            more = (seconds - old.fitting_seconds.get(pool, 0.0)) / span_s
            self.fitting[pool] = self.fitting.get(pool, 0.0) + more
        self.load = merged((self.load, _since(old.load, new.load)))
        self.alone = merged((self.alone, _since(old.alone, new.alone)))
        self.backlog_s += new.backlog_seconds
        self.least_token_s = max(self.least_token_s, new.least_token_s)


class Windows:
    """Turns successive reports into windows."""

    def __init__(self) -> None:
        self._previous: dict[str, RouterStats] = {}

    def advance(self, reports: Sequence[RouterStats]) -> dict[str, Window] | None:
        """None unless every router has now been read twice: a part of the demand would look like a fall."""
        previous, self._previous = self._previous, {report.router: report for report in reports}
        if not reports or any(
            r.router not in previous or r.clock_s <= previous[r.router].clock_s for r in reports
        ):
            return None
        windows: dict[str, Window] = {}
        for report in reports:
            old = previous[report.router]
            for name, stats in report.pools.items():
                windows.setdefault(name, Window()).add(old.pools[name], stats, report.clock_s - old.clock_s)
            for replica in report.replicas:
                if replica.kv_tokens and replica.pool in windows:
                    windows[replica.pool].kv_per_replica = replica.kv_tokens
        return windows
