"""The most delayed hundredth of requests beside the median.

Percentiles of stages do not add up, so entire requests are compared.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tailcut.core.stats import in_words
from tailcut.core.tiers import FLEX
from tailcut.core.timeline import STAGES, Timeline
from tailcut.router.explain import patterns
from tailcut.router.explain.causes import Cause, causes_of, of_unanswered, ranked
from tailcut.router.explain.delays import Delayed, Delays
from tailcut.router.explain.evictions import Evictions
from tailcut.router.explain.table import Floats, Table

MIN_REQUESTS = 100
_MOST_TRACED = 200
_LOST_TO = {
    "decode": "fuller or slower steps",
    "router-queue": "the router's queue",
    "engine-queue": "queues inside engines",
    "prefill": "other requests' prefills",
    "transfer": "hand-offs between workers",
    "cache-miss": "cache misses",
    "client": "their clients",
}


@dataclass
class Stage:
    """One stage's time in usual requests and in the slowest."""

    name: str
    median_s: float | None
    """The mean over the middle tenth of requests. None when no engine reported it."""
    slowest_s: float | None


@dataclass
class Diagnosis:
    """What `tailcut explain` says."""

    requests: int
    summary: str
    other_endings: dict[str, int]
    p50_s: float | None = None
    p99_s: float | None = None
    shape: str | None = None
    stages: list[Stage] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    late: float | None = None
    """The share that took over 0.5 s plus three times their unloaded time."""
    most_delayed: list[Delayed] = field(default_factory=list)


def _mean(values: Floats) -> float | None:
    return None if np.isnan(values).all() else round(float(np.nan_to_num(values).mean()), 6)


def _shape(table: Table, delays: Delays, causes: list[Cause]) -> str:
    if causes and causes[0].id in ("variable-cost", "misprediction"):
        return "tied to size"
    if causes and causes[0].seconds and patterns.period_s(table, delays.delay > causes[0].seconds / 3):
        return "periodic"
    return "two clusters" if patterns.has_two_clusters(table.total) else "smooth tail"


def diagnose(timelines: Sequence[Timeline]) -> tuple[Diagnosis, Table | None]:
    """Flex work is left out: it is meant to wait."""
    timelines = [t for t in timelines if t.tier != FLEX]
    answers = sorted(
        (t for t in timelines if t.ending == "completed" and t.timings_ms.get("total")),
        key=lambda t: t.timestamp,
    )
    unanswered = [t for t in timelines if t.ending != "completed"]
    others = Counter(t.ending for t in unanswered)
    if len(answers) < MIN_REQUESTS:
        summary = (
            f"Too few requests to say: {len(answers)} whole answers, and a "
            f"tail needs at least {MIN_REQUESTS}."
        )
        causes = ranked(of_unanswered(unanswered), len(timelines))
        return Diagnosis(len(answers), summary, dict(others), causes=causes), None
    table = Table(answers)
    delays = Delays(answers, table)
    slowest = table.slowest = table.worst(delays.lateness)
    low, high, p99 = np.quantile(table.total, [0.45, 0.55, 0.99], method="nearest")
    middle = (table.total >= low) & (table.total <= high)
    stages = [
        Stage(name, _mean(table.stages[name][middle]), _mean(table.stages[name][slowest]))
        for name in STAGES
        if name != "transfer" or any(answer.hand_off for answer in answers)
    ]
    causes = causes_of(table, delays, Evictions(answers, table, delays), unanswered)
    late = round(float(delays.is_late.mean()), 4)
    lost = dict.fromkeys(_LOST_TO, 0.0)
    for row in np.flatnonzero(slowest)[:_MOST_TRACED].tolist():
        for loss in delays.losses(row):
            lost[loss.cause] += loss.seconds
    most = max(lost, key=lost.__getitem__)
    delay, alone = (in_words(column[slowest].mean()) for column in (delays.delay, delays.unloaded))
    summary = (
        f"Of {len(answers):,} whole answers, the median takes {in_words(table.median)} and p99 "
        f"{in_words(p99)}; {late:.1%} are late. The most delayed 1% would take {alone} alone, and lose "
        f"{delay}: {lost[most] / max(1e-9, sum(lost.values())):.0%} of that to {_LOST_TO[most]}."
    ) + " No cause stands out." * (not causes)
    shape = _shape(table, delays, causes)
    found = Diagnosis(
        len(answers), summary, dict(others), table.median, float(p99), shape, stages, causes, late
    )
    found.most_delayed = delays.worst()
    return found, table
