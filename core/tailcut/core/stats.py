"""What a router publishes, and how the reports of several routers become one window for the autoscaler.

Totals count from the router's start, so that a reader may ask at any interval and miss nothing. Work is
charged to a request's home pool, wherever it ran.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

BUCKETS_PER_DOUBLING = 8
_SMALLEST_S = 0.001

Histogram = dict[int, int]
"""Counts by bucket. Bucket i ends at `bound_s(i)`; each is 9% wider than the one before."""


def bound_s(bucket: int) -> float:
    return _SMALLEST_S * math.pow(2, bucket / BUCKETS_PER_DOUBLING)


def observe(histogram: Histogram, value_s: float, times: int = 1) -> None:
    bucket = (
        math.ceil(BUCKETS_PER_DOUBLING * math.log2(value_s / _SMALLEST_S)) if value_s > _SMALLEST_S else 0
    )
    histogram[bucket] = histogram.get(bucket, 0) + times


def merged(histograms: Iterable[Histogram]) -> Histogram:
    total: Histogram = {}
    for histogram in histograms:
        for bucket, count in histogram.items():
            total[bucket] = total.get(bucket, 0) + count
    return total


def quantile_s(histogram: Histogram, q: float) -> float | None:
    """None when there is nothing to rank. Anything up to a millisecond reads as zero."""
    rank = q * sum(histogram.values())
    for bucket in sorted(histogram):
        if (count := histogram[bucket]) and rank <= count:
            return bound_s(bucket) * math.pow(2, (rank / count - 1) / BUCKETS_PER_DOUBLING) if bucket else 0.0
        rank -= count
    return None


def in_words(value_s: float) -> str:
    return f"{value_s * 1000:.0f} ms" if value_s < 1 else f"{value_s:.1f} s"


class PoolStats(msgspec.Struct):
    """One pool's totals. No figure has a default: a report that lacks one is refused, and replicas hold.

    During an upgrade a new operator reads old routers. A figure that is added must therefore default to
    None, and its readers must take that as unknown, never as zero.
    """

    requests: int
    slot_seconds: float
    """Work done so far."""
    kv_token_seconds: float
    shed_slot_seconds: float
    """Estimated work of requests that were refused, or left the queue unserved."""
    decode_seconds: float
    decode_tokens: int
    queue_wait_seconds: float
    queue_wait: Histogram
    first_token: Histogram
    total: Histogram
    # The rest describe the present moment.
    running: int
    waiting_ages: Histogram
    backlog_tokens: int
    """As predicted."""
    slot_seconds_per_token: float
    """What a predicted token has lately turned out to cost."""

    @classmethod
    def at_start(cls) -> "PoolStats":
        required = (each for each in msgspec.structs.fields(cls) if each.required)
        return cls(**{each.name: each.type() for each in required})


class ReplicaStats(msgspec.Struct):
    url: str
    pool: str
    slots: int
    in_flight: int
    """Of this router's own requests."""
    serving: bool
    kv_tokens: int | None = None


class PredictorStats(msgspec.Struct):
    tau: float | None = None
    p90_coverage: float | None = None
    right_pool: float | None = None
    drift: float | None = None
    """True lengths over what the model says before it is recalibrated."""
    model: str = "shipped"
    problem: str = ""
    bounds: dict[str, int] = {}


class RouterStats(msgspec.Struct):
    router: str
    """New at each start."""
    clock_s: float
    pools: dict[str, PoolStats]
    replicas: list[ReplicaStats]
    predictor: PredictorStats | None = None
    scheduled: int = 0
    """Requests, of any router, that this one's queue holds or has started."""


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
