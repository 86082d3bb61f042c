"""Simulated, on six replicas of 8 slots: load past capacity, and one tenant's flood."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.scenario import Scenario
from tailcut.core.files.spec import with_changes
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic.arrivals import poisson

DEADLINE_S = 30
RIVALS_QUEUES = (16, 64, 128, 256, 512, 1024)
"""Each of the rival's figures is its best over these limits on waiting requests."""


def _on_time(scenario: Scenario, policy: str, max_queue: int) -> tuple[float, float]:
    """Answers and tokens a second. Clients hang up at their deadline, which aborts the engine."""
    spec = with_changes(scenario.spec, {"router": {"policy": policy, "maxQueue": max_queue}})
    run = Simulation(spec, scenario.counts).run(scenario.stream, scenario.arrivals)
    on_time, span_s = run.total <= DEADLINE_S, scenario.arrivals[-1]
    return float(on_time.sum() / span_s), float(run.output_tokens[on_time].sum() / span_s)


def _goodput(requests: list[Request]) -> Iterator[list[object]]:
    for load in (0.8, 1.0, 1.2, 2.0):
        scenario = Scenario([replace(r, deadline_s=DEADLINE_S) for r in requests], load, 8)
        rivals = [_on_time(scenario, "least-loaded", max_queue) for max_queue in RIVALS_QUEUES]
        yield [f"{load:.0%}", *_on_time(scenario, "tailcut", 1024), *map(max, zip(*rivals, strict=True))]


def _neighbours(requests: list[Request]) -> Iterator[list[object]]:
    quiet = Scenario(requests, 0.3, 8, count=2000)
    spec = with_changes(quiet.spec, {"router": {"maxQueue": 1024}})
    for name, tenant, count in (
        ("alone", "", 0),
        ("beside a flood of 200% load", "flood", 13_333),
        ("the same, as one tenant", "", 13_333),
    ):
        arrivals = np.concatenate([quiet.arrivals, poisson(count, quiet.rate * 2 / 0.3, 1, bursts=False)])
        stream = quiet.stream + [
            replace(requests[at % len(requests)], tenant=tenant, prefix=[], blocks=[]) for at in range(count)
        ]
        order = np.argsort(arrivals)
        run = Simulation(spec, quiet.counts).run([stream[at] for at in order], arrivals[order])
        ours = order < len(quiet.stream)
        yield [
            name,
            *(
                float(np.quantile(times[ours], 0.95, method="nearest"))
                for times in (run.total, run.first_token)
            ),
        ]


def run(inputs: Inputs) -> None:
    rates = [
        f"{policy}: {unit} a second"
        for policy in ("tailcut", "fewest in flight")
        for unit in ("answers", "tokens")
    ]
    print_table([f"load; finished within {DEADLINE_S} s", *rates], _goodput(inputs.requests))
    print_table(["a tenant at 30% load", "p95 total, s", "p95 first token, s"], _neighbours(inputs.requests))
