"""Where the cache sets a fleet's size: what host memory, wider replicas and more replicas would cost."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tailcut.tools.plan.search import OURS, Search
from tailcut.tools.plan.shapes import Candidate, Shape
from tailcut.tools.simulator.workload import sizes

_LEAST_REPEATED = 0.3
"""With a smaller share of repeated prompt tokens, a larger cache could save too little to try one."""
_TIMES_A_GPUS_MEMORY = 2
"""The host cache that is tried. Servers with H100s usually have about three times as much as their GPUs."""
_DEAREST = 3
"""A cure is not searched for beyond this many times the plan's cost."""


class Cures(NamedTuple):
    """The cheapest fleet of each kind that meets the objective on the hardest part of the traffic."""

    host_memory: Candidate | None
    """None if it would save nothing, and then the others are not searched for."""
    wider: Candidate | None = None
    more: Candidate | None = None


def _with_host_cache(shape: Shape) -> Shape:
    [build] = shape.builds
    gib_per_gpu = round(_TIMES_A_GPUS_MEMORY * build.layout.gpu.memory_gib)
    return replace(shape, builds=(build.with_host_cache(gib_per_gpu),))


def cures(search: Search, cheapest: Candidate, kin: Sequence[Shape]) -> Cures | None:
    """None if prompts repeat too little for a cache to matter, or if the plan has a host cache already."""
    traffic = search.workers.trials.traffic
    repeated = 1 - traffic.new_tokens.sum() / sizes(traffic.requests)[0].sum()
    if repeated < _LEAST_REPEATED or "hostCache" in cheapest.shape.builds[0].engine:
        return None
    apart = Search(search.workers, [*search.parts])
    narrowest, *wider = sorted((shape for shape in kin if not shape.has_roles), key=lambda shape: shape.unit)
    tried = [shape for shape in (narrowest, *wider) if shape.unit < cheapest.gpus]
    with_memory = apart.cheapest_of([(_with_host_cache(s), OURS) for s in tried], cheapest.cost_per_hour)
    if not with_memory:
        return Cures(None)

    def cheapest_among(shapes: Sequence[Shape]) -> Candidate | None:
        if cheapest.shape in shapes:
            return cheapest
        return apart.cheapest_of([(shape, OURS) for shape in shapes], _DEAREST * cheapest.cost_per_hour)

    return Cures(with_memory, cheapest_among(wider), cheapest_among([narrowest]))
