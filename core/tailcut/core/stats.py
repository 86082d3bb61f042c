"""What a router publishes at /stats.

Totals count from the router's start, so that a reader may ask at any interval and miss nothing. Work is
charged to a request's home pool, wherever it ran. Where that pool has a role, the prompt's work is charged to
the first prefill pool, and the answer's to the first decode pool.
"""

import math
from collections.abc import Iterable

import msgspec

from tailcut.core.goal import Goal
from tailcut.core.work import Speed, Work

BUCKETS_PER_DOUBLING = 8
_SMALLEST_S = 0.001
MOST_GOALS = 32
"""Of one pool. Clients' headers could otherwise make a report very large."""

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


def since(old: Histogram, new: Histogram) -> Histogram:
    return {bucket: n - old.get(bucket, 0) for bucket, n in new.items() if n > old.get(bucket, 0)}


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


class Offered(msgspec.Struct):
    """The work that has come for one pool, in a replica's time. Only the router that leads counts it."""

    seconds: float = 0.0
    """What was refused is included, and flex work is not."""
    fitting_seconds: dict[str, float] = {}
    """The part of it that each pool could have served."""
    load: Histogram = {}
    """What each request found on arrival: the replicas that its model would need to keep nobody waiting."""
    alone: Histogram = {}
    """What the service's objective measures, as each request would have it on an idle replica."""
    alone_by_goal: list[tuple[Goal, Histogram]] = []
    """The same for requests that have another objective. They are not in `alone`."""
    work: Work | None = None
    """The same work as `seconds`, in terms that hold on any hardware."""
    # The rest describe the present moment.
    speed: Speed | None = None
    """That of this pool's replicas, by which `seconds` is priced."""
    backlog_seconds: float = 0.0
    least_token_s: float = 0.0
    """The time of a token on an idle replica."""


class Times(msgspec.Struct):
    """How long some requests took."""

    requests: int
    refused: int
    """Those that were turned away at once, and so have no queue wait."""
    decode_seconds: float
    decode_tokens: int
    queue_wait: Histogram
    first_token: Histogram
    total: Histogram
    waiting_ages: Histogram
    """Of those that wait at this moment."""

    def plus(self, other: "Times") -> "Times":
        return Times(
            self.requests + other.requests,
            self.refused + other.refused,
            self.decode_seconds + other.decode_seconds,
            self.decode_tokens + other.decode_tokens,
            merged((self.queue_wait, other.queue_wait)),
            merged((self.first_token, other.first_token)),
            merged((self.total, other.total)),
            merged((self.waiting_ages, other.waiting_ages)),
        )

    def without(self, part: "Times") -> "Times":
        return Times(
            self.requests - part.requests,
            self.refused - part.refused,
            self.decode_seconds - part.decode_seconds,
            self.decode_tokens - part.decode_tokens,
            since(part.queue_wait, self.queue_wait),
            since(part.first_token, self.first_token),
            since(part.total, self.total),
            since(part.waiting_ages, self.waiting_ages),
        )

    @property
    def waiting(self) -> int:
        return sum(self.waiting_ages.values())

    @property
    def token_s(self) -> float:
        return self.decode_seconds / self.decode_tokens if self.decode_tokens else 0.0

    def p95_s(self, measure: str) -> float:
        """Requests that still wait count with their age."""
        return quantile_s(merged((getattr(self, measure), self.waiting_ages)), 0.95) or 0.0


def no_times() -> Times:
    return Times(0, 0, 0.0, 0, {}, {}, {}, {})


class PoolStats(Times):
    """One pool's totals. No figure has a default: a report that lacks one is refused, and replicas hold.

    During an upgrade a new operator reads old routers. A figure that is added must therefore default to
    None, and its readers must take that as unknown, never as zero.
    """

    slot_seconds: float
    """Work done so far."""
    kv_token_seconds: float
    shed_slot_seconds: float
    """Estimated work of requests that were refused, or left the queue unserved."""
    queue_wait_seconds: float
    tier_seconds: dict[str, float]
    """The time of this pool's replicas, by what it went to. Only the router that leads counts it."""
    offered: Offered
    # The rest describe the present moment.
    running: int
    backlog_tokens: int
    """As predicted."""
    slot_seconds_per_token: float
    """What a predicted token has lately turned out to cost."""
    by_goal: list[tuple[Goal, Times]] | None = None
    """The part of its times that belongs to requests with an objective other than the service's."""

    @classmethod
    def at_start(cls) -> "PoolStats":
        required = (each for each in msgspec.structs.fields(cls) if each.required)
        return cls(**{each.name: each.type() for each in required})


class ReplicaStats(msgspec.Struct):
    """One worker, as one router sees it."""

    url: str
    pool: str
    slots: int
    in_flight: int
    """Of this router's own requests."""
    serving: bool
    serving_s: float | None = None
    """For how long it has served."""
    problem: str = ""
    """Why it does not serve, though it is up."""
    adapters: dict[str, str] = {}
    """Of those that it should have: empty if it has it, or why it could not load it. The rest are loading."""
    sessions: int | None = None
    """Those that are not over, and have their cache there. Only the router that leads knows them."""

    @property
    def worth_keeping(self) -> int:
        """A pool that shrinks gives up the worker with the least of this."""
        return self.in_flight + (self.sessions or 0)


class PredictorStats(msgspec.Struct):
    """How well recent lengths were predicted."""

    tau: float | None = None
    p90_coverage: float | None = None
    right_pool: float | None = None
    drift: float | None = None
    """True lengths over what the model says before it is recalibrated."""
    model: str = "shipped"
    problem: str = ""
    bounds: dict[str, int] = {}


class Outcomes(msgspec.Struct):
    """What became of one revision's requests, since the service last gained or lost a revision."""

    answers: int = 0
    errors: int = 0
    output_tokens: int = 0
    first_token: Histogram = {}
    total: Histogram = {}
    recent: int = 0
    recent_errors: int = 0


class RouterStats(msgspec.Struct):
    """One router's report on one revision of a service."""

    router: str
    """New at each start."""
    clock_s: float
    pools: dict[str, PoolStats]
    replicas: list[ReplicaStats]
    predictor: PredictorStats | None = None
    scheduled: int = 0
    """Requests, of any router, that this one's queue holds or has started."""
    revision: str = ""
    outcomes: Outcomes | None = None
    tenants: dict[str, tuple[float, float]] | None = None
    """How many of each tenant's requests have lately met their objective, and how many have missed it."""
