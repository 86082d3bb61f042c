"""Simulated: engines that run out of slots or KV, against fewest-in-flight, on six H100s."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.scenario import Scenario, totals
from tailcut.tools.simulator import workload


def _most_on_time(scenario: Scenario, policy: str) -> float:
    """The highest rate at which 95% are on time."""
    low, high = 0.4, 1.04
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if replace(scenario, load=middle).run(policy)["on_time"] >= 0.95 else (low, middle)
        )
    return replace(scenario, load=low).rate


def _capacity(inputs: Inputs) -> Iterator[list[object]]:
    for name, scenario in {
        "8 slots": Scenario(inputs.requests, slots=8),
        "32 slots": Scenario(inputs.requests),
        "KV of 40,000 tokens": Scenario(inputs.requests, slots=256, sim={"kvTokens": 40_000}),
    }.items():
        for burst_s in (2, 5):
            bursty = replace(scenario, burst_s=burst_s, count=20_000)
            ours, theirs = (_most_on_time(bursty, policy) for policy in ("tailcut", "least-loaded"))
            yield [name, f"{burst_s} s in {6 * burst_s}", ours, theirs, f"{ours / theirs - 1:+.0%}"]


def _flipped(requests: list[workload.Request]) -> Scenario:
    """Pools sized for the shorter half of the answers; then the longer half comes, at the same load."""
    ranked = sorted(requests, key=lambda request: request.predicted)
    before, after = Scenario(ranked[: len(ranked) // 2], 0.8), Scenario(ranked[len(ranked) // 2 :], 0.8)
    before.stream += after.stream
    before.arrivals = np.concatenate([before.arrivals, before.arrivals[-1] + after.arrivals])
    return before


def _scenarios(inputs: Inputs) -> Iterator[tuple[str, Scenario]]:
    requests = inputs.requests
    yield "8 slots, 90% load", Scenario(requests, slots=8)
    yield "32 slots, 90% load", Scenario(requests)
    for load in (0.7, 0.9):
        yield f"KV of 40,000 tokens, {load:.0%} load", Scenario(requests, load, 256, {"kvTokens": 40_000})
    yield "30% load", Scenario(requests, 0.3)
    yield "random predictor, 8 slots", Scenario(workload.at_random(requests, 0), slots=8)
    yield "the mix flips from short to long", _flipped(requests)


def _harm(inputs: Inputs) -> Iterator[list[object]]:
    for name, scenario in _scenarios(inputs):
        ours, theirs = scenario.run(), scenario.run("least-loaded")
        ratios = [f"{a / b:.2f}x" for a, b in zip(totals(ours), totals(theirs), strict=True)]
        yield [name, *ratios, f"{ours['on_time']:.1%} / {theirs['on_time']:.1%}"]


def _speed(inputs: Inputs) -> Iterator[list[object]]:
    for count in (10_000, 100_000):
        scenario, before = Scenario(inputs.requests, count=count, replicas=100), time.monotonic()
        scenario.run()
        yield [count, time.monotonic() - before]


def run(inputs: Inputs) -> None:
    print_table(["limit", "bursts", "requests/s with 95% on time", "baseline", "gain"], _capacity(inputs))
    print_table(["case", "short p99", "p50", "p99", "on time / baseline"], _harm(inputs))
    print_table(["requests on 100 replicas", "seconds to simulate"], _speed(inputs))
