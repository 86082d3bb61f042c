"""Adds the routers' counters up by tenant and model."""

from collections import Counter, defaultdict
from typing import NamedTuple

from tailcut.core.errors import InputError
from tailcut.tools.usage.prometheus import Prometheus, Series, rise

_METRICS = ("tokens", "requests", "gpu_seconds", "cost", "objective_requests")
_KINDS = ("kind", "ending", "outcome")
"""The labels that tell one metric's series apart, within an account."""
_OWN_LABELS = ("tenant", "model", "tier", *_KINDS)


class Row(NamedTuple):
    """What one tenant used of one model."""

    tenant: str
    model: str
    requests: int
    completed: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    gpu_hours: float
    cost: float | None
    """None where there is no price."""
    on_time: float | None
    """The share of its requests that met their objective."""


class Totals(NamedTuple):
    """The usage of one period."""

    rows: list[Row]
    unwatched: int
    """How many routers were running before Prometheus first saw them, which was within the period."""


def _row(tenant: str, model: str, sums: Counter[str], gpu_price: float | None) -> Row:
    gpu_hours, judged = sums["gpu_seconds"] / 3600, sums["objective_requests"]
    cost = (sums["cost"] or None) if gpu_price is None else gpu_price * gpu_hours
    counts = (round(sums[name]) for name in ("requests", "completed", "prompt", "cached", "output"))
    requests, completed, prompt, cached, output = counts
    on_time = sums["on_time"] / judged if judged else None
    return Row(tenant, model, requests, completed, prompt, cached, output, gpu_hours, cost, on_time)


async def _unwatched(prometheus: Prometheus, start: float, end: float) -> set[Series]:
    """Their first samples also hold what they had counted before the period."""
    selector = "tailcut_start_time_seconds"
    watched = await prometheus.last_before(selector, start)
    started = await prometheus.samples(selector, start, end)
    return {router for router, times in started.items() if times[0] < start and router not in watched}


async def totals(
    prometheus: Prometheus, match: str, start: float, end: float, gpu_price: float | None
) -> Totals:
    """`match` has label matchers in PromQL, or is empty. `gpu_price` replaces the services' own prices."""
    unwatched = await _unwatched(prometheus, start, end)
    affected: set[Series] = set()
    sums: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for metric in _METRICS:
        selector = f"tailcut_tenant_{metric}_total{{{match}}}"
        before = await prometheus.last_before(selector, start)
        for series, values in (await prometheus.samples(selector, start, end)).items():
            labels = dict(series)
            router = frozenset(pair for pair in series if pair[0] not in _OWN_LABELS)
            if router in unwatched:
                affected.add(router)
            amount = rise(before.get(series, [] if router in unwatched else [0.0]) + values)
            names = [metric, *(labels[kind] for kind in _KINDS if kind in labels)]
            sums[labels.get("tenant", ""), labels.get("model", "")].update(dict.fromkeys(names, amount))
    if not sums:
        narrowed = f" that match {match}" * bool(match)
        raise InputError(
            f"Prometheus has no tailcut_tenant_ metrics{narrowed} in that period: does it scrape /metrics on "
            "the routers' admin port?"
        )
    rows = [
        _row(*account, sums[account], gpu_price) for account in sorted(sums) if any(sums[account].values())
    ]
    return Totals(rows, len(affected))
