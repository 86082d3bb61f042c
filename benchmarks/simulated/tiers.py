"""Simulated, on the blend: a third of the requests want a first token in 1 s, and the rest in 10 s.

The loose requests belong to five tenants, so fair shares alone would not protect the tight ones. Capacity is
the rate that the fleet serves when requests always wait, with its cache hits.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from benchmarks.support.day import FIRST_REPLICAS, STARTUP_S, TRAFFIC, Day, spec_for
from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import source_of
from tailcut.core.files.spec import with_changes
from tailcut.core.spec.objective import Objective
from tailcut.tools.simulator import attainment, sources, workload
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic.arrivals import replayed
from tailcut.tools.traffic.report import Outcomes
from tailcut.workers.sim.profile import profile_of

TIGHT = Objective.model_validate({"preset": "chat"})
LOOSE = Objective.model_validate({"firstTokenP95": "10s"})
SPEC = with_changes(spec_for(TRAFFIC["blend"][1], pools=True), {"objective": {"preset": "chat"}})
FIXED_FLEET = [2, 3, 3]
_OVERLOADED_FOR_S = 1200


def in_tiers(requests: Sequence[Request], *, apart: bool) -> list[Request]:
    """Unless they are `apart`, the same tenants all have the service's tight objective."""
    draws, goal = np.random.default_rng(0).integers(15, size=len(requests)), LOOSE.goal() if apart else None
    return [
        replace(request, tenant="paid")
        if draw < 5
        else replace(request, tenant=f"free {draw % 5}", goal=goal)
        for request, draw in zip(requests, draws.tolist(), strict=True)
    ]


def _figures(requests: Sequence[Request], run: Outcomes) -> list[object]:
    is_paid = np.array([request.tenant == "paid" for request in requests])
    figures: list[object] = []
    for objective, chosen in ((TIGHT, np.flatnonzero(is_paid)), (LOOSE, np.flatnonzero(~is_paid))):
        minutes = np.mean(attainment.minutes_within(objective, run, chosen))
        on_time = np.mean(run.first_token[chosen] <= objective.goal().within_s)
        figures += [f"{minutes:.1%}", f"{on_time:.1%}"]
    work_s = profile_of(SPEC.engine).work_s(*workload.sizes(requests))
    is_lost = ~is_paid & (run.first_token > LOOSE.goal().within_s)
    return [*figures, f"{is_lost.mean():.1%}", f"{work_s[is_lost].sum() / work_s.sum():.1%}"]


def autoscaled(source: sources.Source, apart: bool) -> list[object]:
    day = Day.of(source, *TRAFFIC["blend"])
    requests = in_tiers(day.requests, apart=apart)
    run = Simulation(SPEC, FIRST_REPLICAS, scaling=Scaling.of(SPEC, STARTUP_S)).run(requests, day.arrivals)
    return [run.more["gpu_hours"], *_figures(requests, run)]


def capacity(source: sources.Source) -> float:
    """Requests a second, over the middle of a run in which the queue never empties."""
    spec = with_changes(SPEC, {"router": {"maxQueue": 10**6, "queueTimeout": "10h"}})
    requests = source.stream(30_000, 0)
    run = Simulation(spec, FIXED_FLEET).run(requests, np.arange(len(requests)) / 80)
    ends = np.sort(run.arrival + run.total)
    return float(24_000 / (ends[27_000] - ends[3000]))


def overloaded(source: sources.Source, apart: bool, load: float = 1.3) -> list[object]:
    assert source.times is not None
    rate = load * capacity(source)
    requests = in_tiers(source.stream(round(rate * _OVERLOADED_FOR_S), 0), apart=apart)
    run = Simulation(SPEC, FIXED_FLEET).run(requests, replayed(source.times, len(requests), rate))
    return [run.more["gpu_hours"], *_figures(requests, run)]


def _rows(source: sources.Source) -> Iterator[list[object]]:
    with ProcessPoolExecutor(2) as pool:
        for name, scene in (("autoscaled", autoscaled), ("8 replicas at 130%", overloaded)):
            together, apart = pool.map(scene, [source] * 2, [False, True])
            yield [f"{name}, all tight", *together]
            yield [f"{name}, two objectives", *apart]
    yield ["8 replicas at 50%, two objectives", *overloaded(source, True, 0.5)]


def run(inputs: Inputs) -> None:
    if source := source_of(inputs, "blend"):
        held = [f"{tier}: {what}" for tier in ("1 s", "10 s") for what in ("minutes held", "on time")]
        print_table(
            ["", "GPU-hours", *held, "loose and late or refused: of all requests", "of all work"],
            _rows(source),
        )
