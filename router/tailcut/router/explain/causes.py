"""Ranks the causes by the requests that each made late, and says what to change."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.core.endings import Ending
from tailcut.core.stats import in_words
from tailcut.core.timeline import Timeline
from tailcut.router.explain import patterns
from tailcut.router.explain.blame import Blame
from tailcut.router.explain.delays import Delays
from tailcut.router.explain.evictions import Evictions
from tailcut.router.explain.table import Table
from tailcut.router.schedule.costs.fits import GRACE_S

_CHANGES = {
    "headroom": "Raise pools[].minReplicas. If status says that maxReplicas or scaling.gpuBudget is reached, "
    "raise that instead. A tighter objective.queueWaitP95 also keeps more replicas spare.",
    "quota": "If those tenants should get more, raise requestsPerMinute, tokensPerMinute or maxConcurrent in "
    "their keys. More replicas would not help.",
    "batching-window": "The engine waits to fill a batch. Shorten that window in engine.args, or use "
    "continuous batching.",
    "cold-start": "New replicas are slow at first. Keep more of them with pools[].minReplicas and "
    "scaling.scaleDownAfter, and keep weights, adapters and compiled kernels in pod.cacheClaim.",
    "variable-cost": "The slowest requests are the largest, which no order of the queue shortens. Give long "
    "answers wider replicas with pools[].role, use engine.speculative, or have clients send max_tokens.",
    "contention": "Something else uses the GPU or its host. Look for neighbours, throttling and periodic "
    "jobs there, and reserve the pod's share with pod.cpu, pod.memory and pod.nodeSelector.",
    "network": "The time is lost between those clients and the router. Look at their link, at proxies that "
    "buffer, and at how fast they read. router.clientTimeout bounds what they can hold.",
    "slow-hand-off": "Check that KV moves between the pools over RDMA or NVLink, and not over TCP. If there "
    "is no faster link, remove pools[].role.",
    "prefill-stall": "Prompts take the time that running answers need. Add replicas, or lower "
    "engine.batchTokens or engine.prefillChunkTokens so that a prefill takes smaller steps.",
    "misprediction": "Leave predictor.learn on, or train a predictor on the request log and give it in "
    "predictor.configMap. Clients that know the length can send x-tailcut-expected-tokens.",
}
_OF_LOAD = "headroom", "prefill-stall", "cache-evicted"
"""Every busy fleet has some of these, so they count only where they more than double a request's time."""
_TURNED_AWAY = Ending.QUEUE_FULL.label, Ending.SHED.label
_GIVEN_UP = Ending.CANCELLED.label, Ending.DEADLINE.label
_LEAST_HIT = 3
_LEAST_SHARE_HIT = 0.005
"""A cause must hit this many requests, and this share of all. Fewer could not move the p99."""


@dataclass
class Cause:
    """One reason for the tail, its evidence, and what to change."""

    id: str
    evidence: str
    change: str
    seconds: float = 0.0
    """What it adds to the median of the requests that it delayed."""
    late: int = 0
    """The late requests that lost more to it than to any other cause, and those that it had refused."""
    delayed: int = 0
    """The requests that it delayed noticeably, late or not."""

    @property
    def in_words(self) -> str:
        if not self.delayed:
            return "delayed no request"
        if not self.seconds:
            return f"left {self.late:,} requests unanswered"
        made_late = f"made {self.late:,} of them late" if self.late else "made none of them late"
        return f"delayed {self.delayed:,} requests by about {in_words(self.seconds)}, and {made_late}"


def _of_delays(delays: Delays, blame: Blame, evictions: Evictions) -> Iterator[Cause]:
    most_s = np.max(list(blame.lost.values()), axis=0)
    for name, lost_s in blame.lost.items():
        made_late = delays.is_late & (lost_s == most_s) & (lost_s > delays.delay / 4)
        least_s = (
            GRACE_S / 2 + delays.unloaded if name in _OF_LOAD else blame.noticeable_s + delays.unloaded / 10
        )
        if (hit := made_late | (lost_s > least_s)).any():
            change = evictions.cure() if name == "cache-evicted" else _CHANGES[name]
            seconds = round(float(np.median(lost_s[hit])), 3)
            yield Cause(name, blame.evidence(name), change, seconds, int(made_late.sum()), int(hit.sum()))


def _found_no_room(request: Timeline) -> bool:
    """Whether the queue turned it away, or its client gave up on it there."""
    wait_ms, total_ms = (request.timings_ms.get(name) or 0 for name in ("queue", "total"))
    gave_up = request.ending in _GIVEN_UP and wait_ms > max(1000 * GRACE_S, total_ms) / 2
    return gave_up or request.ending in _TURNED_AWAY


def of_unanswered(unanswered: Sequence[Timeline]) -> Iterator[Cause]:
    """A request that got no answer counts as late."""
    if count := sum(map(_found_no_room, unanswered)):
        evidence = f"{count:,} requests were refused by the queue, or given up while they waited in it"
        yield Cause("headroom", evidence, _CHANGES["headroom"], 0, count, count)
    tenants = Counter(each.tenant for each in unanswered if each.ending == Ending.RATE_LIMITED.label)
    if count := tenants.total():
        tenant, most = tenants.most_common(1)[0]
        whose = f", {most:,} of them from tenant {tenant}" if tenant else ""
        evidence = f"{count:,} requests were refused as over their key's limit{whose}"
        yield Cause("quota", evidence, _CHANGES["quota"], 0, count, count)


def ranked(causes: Iterable[Cause], requests: int) -> list[Cause]:
    """Adds up those of one kind, and leaves out those that hit too few."""
    joined: dict[str, Cause] = {}
    for cause in causes:
        if (first := joined.setdefault(cause.id, cause)) is not cause:
            first.late += cause.late
            first.delayed += cause.delayed
    least = max(_LEAST_HIT, _LEAST_SHARE_HIT * requests)
    kept = (each for each in joined.values() if each.delayed >= least)
    return sorted(kept, key=lambda each: (-each.late, -each.delayed))


def _of_size(table: Table, delays: Delays) -> Iterator[Cause]:
    """A long answer is not a delayed one, but it may be what the p99 is made of."""
    slowest, usual_s = table.worst(table.total), float(np.median(delays.unloaded))
    if (seconds := round(float(delays.unloaded[slowest].mean()) - usual_s, 3)) <= max(0.1, 2 * usual_s):
        return
    if (wrong := patterns.mispredicted(table))[slowest].mean() >= 0.5:
        evidence = (
            f"{wrong.sum()} answers in the short pool were predicted at about "
            f"{np.median(table.predicted[wrong]):.0f} tokens, and gave {np.median(table.output[wrong]):,.0f}"
        )
        yield Cause("misprediction", evidence, _CHANGES["misprediction"], seconds)
    large, usual = (
        f"{np.median(table.prompt[rows]):,.0f} tokens in and {np.median(table.output[rows]):,.0f} out"
        for rows in (slowest, slice(None))
    )
    evidence = f"the slowest have {large}, against {usual} at the median"
    yield Cause("variable-cost", evidence, _CHANGES["variable-cost"], seconds)


def causes_of(
    table: Table, delays: Delays, evictions: Evictions, unanswered: Sequence[Timeline]
) -> list[Cause]:
    """The one that made the most requests late comes first. Those of size alone come last."""
    of_delays = _of_delays(delays, Blame(table, delays, evictions), evictions)
    found = ranked([*of_delays, *of_unanswered(unanswered)], len(table.total) + len(unanswered))
    named = {each.id for each in found}
    return found + [each for each in _of_size(table, delays) if each.id not in named]
