"""The same traffic on the same eight GPUs, as like replicas and as pools that differ.

The real scheduler runs in the simulator, on a virtual clock. So every machine gives the same figures, however
busy it is.
"""

import random
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from tailcut.core.files.spec import parse_spec
from tailcut.core.stats import in_words
from tailcut.tools.simulator import workload
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic import report
from tailcut.tools.traffic.arrivals import poisson

_RATE = 30
_KINDS = {
    "questions": (0.60, (20, 300), (2, 60)),
    "essays": (0.25, (100, 2000), (200, 1200)),
    "documents": (0.15, (4000, 32_000), (40, 300)),
}
"""The share of each, and the least and most tokens of its prompts and of its answers."""
_FIGURES = {
    "p99 of all requests": ("all", "total", "p99"),
    "median of all": ("all", "total", "p50"),
    "p99 of short ones": ("short", "total", "p99"),
    "first token, p95": ("all", "first_token", "p95"),
}


class _Fleet(NamedTuple):
    pools: list[dict[str, Any]]
    replicas: list[int]


_LIKE = _Fleet([{"name": "all"}], [8])
_DIFFERING = _Fleet(
    [
        {"name": "narrow", "role": "prefill"},
        {"name": "wide", "role": "decode", "engine": {"tensorParallel": 4}},
    ],
    [4, 1],
)
_RUNS = {
    "8 x 1 GPU, LMetric's rule": (_LIKE, "lmetric"),
    "8 x 1 GPU, Tailcut": (_LIKE, "tailcut"),
    "4 x 1 + 1 x 4, llm-d's rule": (_DIFFERING, "llm-d-pd"),
    "4 x 1 + 1 x 4, Tailcut": (_DIFFERING, "tailcut"),
}


def _traffic(count: int) -> list[workload.Request]:
    rng = random.Random(0)
    kinds = rng.choices(list(_KINDS.values()), [share for share, *_ in _KINDS.values()], k=count)
    sizes = ((rng.randint(*prompt), rng.randint(*answer)) for _, prompt, answer in kinds)
    requests = [workload.Request(prompt, answer, 0, 0, [], []) for prompt, answer in sizes]
    return workload.with_errors(requests, workload.DEFAULT_TAU, 0)


def _table(summaries: dict[str, report.Summary]) -> Table:
    table = Table("Simulated GPUs", box=None)
    for name in summaries:
        table.add_column(name.replace(", ", "\n"), justify="right")
    for label, (among, measure, quantile) in _FIGURES.items():
        table.add_row(label, *(in_words(each[among][measure][quantile]) for each in summaries.values()))
    return table


def race(seconds: float, plot: Path) -> None:
    """`seconds` is the length of the simulated traffic."""
    console = Console()
    console.print(
        f"1. Eight simulated H100s get {_RATE} questions, essays and long documents a second, for "
        f"{seconds:g} simulated seconds. They run as eight like replicas, and then as four narrow replicas "
        "for prompts that hand off to a wide one for answers."
    )
    requests = _traffic(round(_RATE * seconds))
    arrivals, runs = poisson(len(requests), _RATE, 0, bursts=True), {}
    for name, (fleet, policy) in _RUNS.items():
        engine = {"slots": 256, "sim": {"profile": "h100-8b"}}
        spec = parse_spec(
            {"model": "m", "engine": engine, "pools": fleet.pools, "router": {"policy": policy}}
        )
        with console.status(name):
            runs[name] = Simulation(spec, fleet.replicas).run(requests, arrivals)
    summaries = {name: report.summarise(run) for name, run in runs.items()}
    report.plot(runs, "Simulated GPUs", plot)
    _, like_s, _, differing_s = (each["all"]["total"]["p99"] for each in summaries.values())
    console.print("", _table(summaries))
    console.print(
        f"\nWith pools that differ, Tailcut's p99 is {differing_s / like_s:.0%} of what it is on like "
        "replicas. The rivals have their default settings here, and docs/performance.md tunes them. "
        f"The plot is in {plot}.\n"
    )
