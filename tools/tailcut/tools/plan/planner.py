"""Makes a plan: the cheapest fleet, and those that its reader will want to see beside it."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tailcut.tools.plan.cures import Cures, cures
from tailcut.tools.plan.search import Search
from tailcut.tools.plan.shapes import MOST_REPLICAS, Candidate, Shape
from tailcut.tools.plan.trial import Fleet, Trials
from tailcut.tools.plan.workers import Workers

PLAIN_BALANCER = "least-loaded"
RIVALS = "lmetric", "llm-d-sticky", "llm-d-weighted", "dynamo"
RIVALS_WITH_ROLES = "llm-d-pd", "dynamo-pd"
_MORE_GPUS = 1.5, 2.0
_SHAPES_TRIED_FOR_SPEED = 3
_DEAREST_RIVAL = 4
"""A rival that misses the objective at this many times our cost is shown at our size, as missing it."""
CLEARLY_QUICKER = 0.9
"""Two pools are more to run than one, so at the same cost they must bring the p99 below this share."""


@dataclass
class Plan:
    """Fleets, and how each fared. Where none meets the objective, `ours` is the nearest."""

    is_met: bool
    ours: Fleet
    autoscaled: Fleet
    """Ours, with lower minimums."""
    one_pool: Fleet | None
    """The cheapest of one pool, where ours has roles and there is such a fleet."""
    shared: Fleet
    """One pool behind a fewest-in-flight balancer."""
    rival: Fleet
    larger: list[Fleet]
    cures: Cures | None = None


def _quickest(
    search: Search, shapes: Sequence[Shape], gpus: int, also: Candidate | None = None
) -> Candidate | None:
    """The fleet of about so many GPUs with the shortest p99 on the hardest part, of those that meet there.

    Wide replicas give the shortest answers, but one alone has nowhere to send a long prompt. So the widest
    shapes with more than one replica are tried, and of those that are as wide, the narrowest for prompts.
    """
    trials = search.workers.trials
    every = [Candidate(shape, counts) for shape in shapes for counts in trials.splits(shape, gpus)[:1]]
    fitting = [each for each in every if each.gpus > 0.75 * gpus and max(each.counts) <= MOST_REPLICAS]
    fitting.sort(
        key=lambda c: (sum(c.counts) == 1, -c.shape.builds[-1].gpus, c.shape.has_roles, c.shape.unit)
    )
    candidates = list(dict.fromkeys(filter(None, (also, *fitting[:_SHAPES_TRIED_FOR_SPEED]))))
    found = search.workers.each(Trials.p99_s_if_met, [(each, search.parts[0]) for each in candidates])
    scores = [
        p99_s / CLEARLY_QUICKER**each.shape.has_roles for each, p99_s in zip(candidates, found, strict=True)
    ]
    return candidates[int(np.argmin(scores))] if min(scores, default=math.inf) < math.inf else None


def _ours(search: Search, cheapest: Candidate, kin: Sequence[Shape]) -> Candidate:
    """Another shape of the same cost may be quicker."""
    quickest = _quickest(search, kin, cheapest.gpus, also=cheapest) or cheapest
    if quickest == cheapest or search.parts_missed_by(quickest, tried=1):
        return cheapest
    return quickest if search.meets_as_shown(quickest) else cheapest


def _rivals(search: Search, cheapest: Candidate, kin: Sequence[Shape]) -> tuple[Candidate, Candidate]:
    """The plain balancer's fleet at its best width, and the cheapest under any rival policy."""
    one_pool = search.one_pool or cheapest
    too_dear = _DEAREST_RIVAL * cheapest.cost_per_hour
    ways = [(one_pool.shape, policy) for policy in RIVALS]
    ways += [(cheapest.shape, policy) for policy in RIVALS_WITH_ROLES if cheapest.shape.has_roles]
    with ThreadPoolExecutor() as side_by_side:
        by_rival = side_by_side.submit(search.cheapest_of, ways, too_dear)
        shared = search.cheapest_of([(s, PLAIN_BALANCER) for s in kin if not s.has_roles], too_dear)
    missing = one_pool._replace(policy=PLAIN_BALANCER)
    found = filter(None, (by_rival.result(), shared))
    return shared or missing, min(found, key=lambda each: each.cost_per_hour, default=missing)


def _larger(search: Search, cheapest: Candidate, kin: Sequence[Shape]) -> list[Candidate]:
    unit = cheapest.shape.unit
    sizes = sorted({math.ceil(times * cheapest.gpus / unit) * unit for times in _MORE_GPUS})
    found = filter(None, (_quickest(search, kin, gpus) for gpus in sizes))
    return list(dict.fromkeys(each for each in found if each.gpus > cheapest.gpus))


def _at_the_quietest(trials: Trials, candidate: Candidate) -> list[int]:
    in_five_minutes = np.bincount((trials.traffic.arrivals // 300).astype(int))[:-1]
    calm = in_five_minutes.min() / in_five_minutes.max() if len(in_five_minutes) > 1 else 1.0
    return [max(1, math.ceil(calm * count)) for count in candidate.counts]


def _nearest_miss(workers: Workers, shapes: Sequence[Shape]) -> Plan:
    trials = workers.trials
    shape = min((shape for shape in shapes if not shape.has_roles), key=trials.overrun_alone)
    busy = max(trials.busy_gpus(shape, part) for part in range(len(trials.parts))) / shape.unit
    count = math.ceil(min(MOST_REPLICAS, trials.most_useful_replicas(shape), 8 * busy))
    fleet = trials.run_slowed(Candidate(shape, (count,)))
    return Plan(False, fleet, fleet, None, fleet, fleet, [])


def plan(workers: Workers, shapes: Sequence[Shape]) -> Plan:
    """What is shown beside the plan has the same GPU and weights."""
    search = Search(workers)
    if (cheapest := search.cheapest(shapes)) is None:
        return _nearest_miss(workers, shapes)
    kin = [shape for shape in shapes if shape.builds[0].is_kin_of(cheapest.shape.builds[0])]
    with ThreadPoolExecutor() as side_by_side:  # so that no worker waits for another
        rivals = side_by_side.submit(_rivals, search, cheapest, kin)
        larger = side_by_side.submit(_larger, search, cheapest, kin)
        for_the_cache = side_by_side.submit(cures, search, cheapest, kin)
        ours = _ours(search, cheapest, kin)
        autoscaled = workers.start(Trials.run_autoscaled, ours, _at_the_quietest(workers.trials, ours))
    one_pool = search.one_pool if ours.shape.has_roles else None
    shared, rival = rivals.result()
    wanted = list(dict.fromkeys(filter(None, (ours, one_pool, shared, rival, *larger.result()))))
    runs = workers.each(Trials.run, [(each, search.parts[0]) for each in wanted])
    fleets = dict(zip(wanted, runs, strict=True))
    return Plan(
        True,
        fleets[ours],
        autoscaled.result(),
        fleets[one_pool] if one_pool else None,
        fleets[shared],
        fleets[rival],
        [fleets[each] for each in larger.result()],
        for_the_cache.result(),
    )
