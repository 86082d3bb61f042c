"""How the reports of several routers become one window of time for the autoscaler."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tailcut.core.stats import Histogram, PoolStats, RouterStats, merged


@dataclass
class Window:
    """One pool between two readings, over all routers."""

    requests: int = 0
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
            before = getattr(old, name)
            since = {b: n - before.get(b, 0) for b, n in getattr(new, name).items() if n > before.get(b, 0)}
            setattr(self, name, merged((getattr(self, name), since)))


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
