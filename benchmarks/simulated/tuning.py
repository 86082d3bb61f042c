"""Simulated: what shortens p99 of all requests, at a rate that loads six plain H100s of 32 slots to 90%."""

from collections.abc import Iterator
from typing import Any

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.scenario import Scenario, totals

SPECULATION = {"speculative": {"tokens": 3}}


def _pools(long: dict[str, Any]) -> list[dict[str, Any]]:
    shorter: list[dict[str, Any]] = [
        {"name": "short", "upToTokens": 64},
        {"name": "medium", "upToTokens": 512},
    ]
    return [*shorter, {"name": "long", "engine": long}]


def _table(scenario: Scenario) -> Iterator[list[object]]:
    short, medium, long = scenario.counts
    more, double = [short, medium, long + 3], [short, medium, long + 6]
    options: dict[str, dict[str, Any]] = {
        "round robin": {"policy": "round-robin"},
        "like pools": {},
        "three more long replicas": {"counts": more},
        "six more long replicas": {"counts": double},
        "three more, and 16 slots in the long pool": {"counts": more, "pools": _pools({"slots": 16})},
        "FP8 in the long pool": {"pools": _pools({"sim": {"profile": "h100-8b-fp8"}})},
        "speculation in the long pool": {"pools": _pools(SPECULATION)},
        "speculation in the long pool, three more": {"counts": more, "pools": _pools(SPECULATION)},
        "round robin, speculation everywhere": {"policy": "round-robin", "engine": SPECULATION},
    }
    baseline = 0.0
    for name, option in options.items():
        figures = totals(scenario.run(**option))
        baseline = baseline or figures[2]
        yield [
            name,
            sum(option.get("counts", scenario.counts)),
            *figures,
            f"{figures[2] / baseline - 1:+.0%}",
        ]


def run(inputs: Inputs) -> None:
    print_table(
        ["setting", "GPUs", "short p99", "p50", "p99", "p99 against round robin"],
        _table(Scenario(inputs.requests)),
    )
