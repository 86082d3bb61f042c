"""Simulated: three pools tuned apart, against one shared pool, all under Tailcut's scheduler.

Each cell is short p99 in seconds / percent late / p99 of all in seconds. A pool is written as its tokens a
step, and after a colon the most of one prompt in a step. All have 256 slots.
"""

from typing import Any

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import LOADS, Race, source_of

LAYOUTS = [
    "2048",
    "2048 2048 2048",
    "1024 2048:1024 512",
    "1024",
]


def _pools(layout: str) -> list[dict[str, Any]]:
    sizes = [[int(tokens) for tokens in pool.split(":")] for pool in layout.split()]
    engines = [dict(zip(("batchTokens", "prefillChunkTokens"), pool, strict=False)) for pool in sizes]
    ranges = [("short", 64), ("medium", 512), ("long", None)][-len(engines) :]
    return [
        {"name": n, "upToTokens": up_to, "engine": e} for (n, up_to), e in zip(ranges, engines, strict=True)
    ]


def run(inputs: Inputs) -> None:
    races = {name: Race(source, load) for name, load in LOADS.items() if (source := source_of(inputs, name))}
    rows = (
        [layout, *(race.run("tailcut", pools=_pools(layout)) for race in races.values())]
        for layout in LAYOUTS
    )
    print_table(["pools", *races], rows)
