"""Finds the smallest fleet for Tailcut, and in the same way for each rival policy.

1. **Search**, on the busiest stretch alone, which is at most half of the traffic: the GPU, the pools, the
   count.
2. **Check**, on all of it. The fleet must meet the objective in each quarter, and grows until it does.

Each search starts from the count that the last one found, so most take two runs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailcut.core.files.spec import parse_spec, with_changes
from tailcut.core.spec.service import Spec
from tailcut.tools.plan.gpus import Gpu
from tailcut.tools.plan.trial import Fleet, Traffic
from tailcut.tools.simulator import setup
from tailcut.workers.sim.profile import profiles

MOST_SEARCHED = 1500
MOST_CHECKED = 20_000
"""Requests."""
MOST_REPLICAS = 1000
PLAIN_BALANCER = "least-loaded"
RIVALS = ("lmetric", "llm-d-sticky", "llm-d-weighted", "dynamo")
STAGES = 3
_NAMES = {1: ["all"], 2: ["short", "long"], 3: ["short", "medium", "long"]}
_STILL_HELPING = 0.97
"""Twice the replicas must bring the overrun below this share of what it was."""
_CLOSE_ENOUGH = 0.04


@dataclass
class Plan:
    """Fleets on one kind of GPU, each checked on all of the traffic. Where `ours` misses, it is the
    nearest."""

    gpu: Gpu
    ours: Fleet
    autoscaled: Fleet
    """Ours, with lower minimums."""
    shared: Fleet
    """Behind a fewest-in-flight balancer."""
    rival: Fleet
    searched: int
    checked: int


def rank(fleet: Fleet) -> tuple[bool, float, float]:
    return not fleet.meets, fleet.cost_per_hour if fleet.meets else fleet.overrun, math.prod(fleet.tails)


def helps(ours: Fleet, other: Fleet) -> bool:
    """Whether it is cheaper, or at the same cost clearly quicker."""
    if ours.meets != other.meets or ours.cost_per_hour != other.cost_per_hour:
        return rank(ours) < rank(other)
    (short, every), (their_short, their_every) = ours.tails, other.tails
    return every < 0.9 * their_every or (short < 0.8 * their_short and every < 1.1 * their_every)


def _run(traffic: Traffic, spec: Spec, replicas: int) -> Fleet:
    return traffic.run(spec, setup.shared_out(replicas, setup.work_by_pool(spec, traffic.requests)))


def _grown(traffic: Traffic, spec: Spec, replicas: int, step: int) -> tuple[int, Fleet]:
    """From `replicas` up by ever larger steps, until the objective is met or more stop helping.

    Returns the largest count that missed, and the last fleet.
    """
    missed: list[Fleet] = []
    while not (fleet := _run(traffic, spec, replicas)).meets and replicas < MOST_REPLICAS:
        halves = [each for each in missed if 2 * each.replicas <= replicas]
        is_saturated = fleet.summary["all"]["queue_wait"]["p50"] > spec.objective.goal()[1]
        if halves and not is_saturated and fleet.overrun > _STILL_HELPING * halves[-1].overrun:
            return 0, halves[-1]
        missed.append(fleet)
        replicas, step = min(MOST_REPLICAS, replicas + step), 2 * step
    return missed[-1].replicas if missed else 0, fleet


def _smallest(traffic: Traffic, spec: Spec, replicas: int, step: int) -> Fleet:
    too_few, best = _grown(traffic, spec, replicas, step)
    while best.meets and best.replicas - too_few > max(1, _CLOSE_ENOUGH * best.replicas):
        tried = (too_few + best.replicas) // 2 if too_few else max(1, best.replicas - step)
        step *= 2
        if (fleet := _run(traffic, spec, tried)).meets:
            best = fleet
        else:
            too_few = tried
    return best


def _small_step(fleet: Fleet) -> int:
    return math.ceil(fleet.replicas / 12)


class Planner:
    """One search. Its methods run in other processes, so it holds nothing but data."""

    def __init__(self, model: str, objective: dict[str, str], gpus: Sequence[Gpu], traffic: Traffic) -> None:
        self._base = {"model": model, "objective": objective}
        parse_spec(self._base)
        self._gpus = gpus
        profile = profiles()[gpus[0].profile]
        self._all = traffic.busiest(MOST_CHECKED, profile)
        searched = min(MOST_SEARCHED, math.ceil(len(traffic.requests) / 2))
        self._peak = self._all.busiest(searched, profile).without_lulls()

    def _spec(self, gpu: Gpu, bounds: Sequence[int] = (), policy: str = "tailcut") -> Spec:
        pools = [
            {"name": name, "upToTokens": bound, "maxReplicas": MOST_REPLICAS}
            for name, bound in zip(_NAMES[len(bounds) + 1], [*bounds, None], strict=True)
        ]
        timing = gpu.timing and gpu.timing.model_dump(by_alias=True)
        fields = {
            "engine": {"sim": {"profile": gpu.profile, "timing": timing}},
            "scaling": {"gpuPricePerHour": gpu.price},
            "router": {"policy": policy},
            "pools": pools,
        }
        return parse_spec(self._base | fields)

    def _one_pool(self, gpu: Gpu) -> Fleet:
        spec, peak = self._spec(gpu), self._peak
        busy = setup.work_by_pool(spec, peak.requests)[0] * len(peak.requests) / max(30.0, peak.arrivals[-1])
        first = min(MOST_REPLICAS, math.ceil(1.5 * busy))
        return _smallest(peak, spec, first, math.ceil(first / 3))

    def _bounds(self) -> Iterator[list[int]]:
        yield [int(np.quantile([request.predicted for request in self._peak.requests], 0.4))]
        yield [64, 512]

    def _checked(self, fleet: Fleet) -> Fleet:
        if not fleet.meets:
            return self._all.run(fleet.spec, fleet.counts)
        return _grown(self._all, fleet.spec, fleet.replicas, _small_step(fleet))[1]

    def _ours(self, gpu: Gpu, single: Fleet) -> tuple[Fleet, Fleet]:
        """At a fixed size, and autoscaled. Pools must earn their place."""
        pooled = [_run(self._peak, self._spec(gpu, bounds), single.replicas) for bounds in self._bounds()]
        better = [fleet for fleet in pooled if single.replicas > 1 and fleet.meets and helps(fleet, single)]
        fixed = self._checked(min(better, key=rank, default=single))
        ranged = with_changes(fixed.spec, {"pools": pools_between(fixed, self._at_the_quietest(fixed))})
        return fixed, self._all.run(ranged, fixed.counts, autoscale=True)

    def _at_the_quietest(self, fleet: Fleet) -> list[int]:
        in_five_minutes = np.bincount((self._all.arrivals // 300).astype(int))[:-1]
        calm = in_five_minutes.min() / in_five_minutes.max() if len(in_five_minutes) > 1 else 1.0
        return setup.shared_out(max(1, math.ceil(calm * fleet.replicas)), [n + 1e-9 for n in fleet.counts])

    def _best_of(self, policies: Sequence[str], gpu: Gpu, ours: Fleet) -> Fleet:
        """A later policy is sized only if it can do with fewer replicas than the best so far."""
        first, *others = (self._spec(gpu, policy=policy) for policy in policies)
        if not ours.meets:
            return self._checked(_run(self._peak, first, ours.replicas))
        best = _smallest(self._peak, first, ours.replicas, _small_step(ours))
        for spec in others:
            fewer = best.replicas - best.meets * _small_step(best)
            if fewer and _run(self._peak, spec, fewer).meets:
                best = _smallest(self._peak, spec, fewer, _small_step(best))
        return self._checked(best)

    def search(self, processes: Executor, advance: Callable[[], object]) -> Plan:
        """`advance` is called after each of STAGES."""
        sized = zip(self._gpus, processes.map(self._one_pool, self._gpus), strict=True)
        gpu, single = min(sized, key=lambda pair: rank(pair[1]))
        advance()
        ours = processes.submit(self._ours, gpu, single)
        others = [processes.submit(self._best_of, each, gpu, single) for each in (RIVALS, [PLAIN_BALANCER])]
        fixed, autoscaled = ours.result()
        advance()
        rival, shared = (other.result() for other in others)
        advance()
        counts = len(self._peak.requests), len(self._all.requests)
        return Plan(gpu, fixed, autoscaled, shared, min(rival, shared, key=rank), *counts)


def pools_between(fleet: Fleet, least: Sequence[int]) -> list[dict[str, Any]]:
    """Its pools, each with room for half as many again as it has."""
    return [
        pool.model_dump(by_alias=True, exclude_none=True)
        | {"minReplicas": low, "maxReplicas": min(MOST_REPLICAS, max(low, math.ceil(1.5 * count), 1))}
        for pool, count, low in zip(fleet.spec.pools, fleet.counts, least, strict=True)
    ]
