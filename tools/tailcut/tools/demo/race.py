"""The same mixed traffic through the best rival policy and through Tailcut's, both at once.

The routers, the sockets and the clock are real. The workers have the timing of an 8B model on an H100.
"""

import asyncio
import contextlib
import functools
import random
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from tailcut.core.files.spec import Manifest, parse_spec
from tailcut.core.prompt import read_prompt
from tailcut.core.stats import in_words
from tailcut.router.wiring.router import Files
from tailcut.router.wiring.serving import Ports
from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic import load, report, senders
from tailcut.tools.traffic.arrivals import poisson
from tailcut.tools.up import running

POLICIES = {"LMetric": "lmetric", "Tailcut": "tailcut"}
"""LMetric does best of the rivals in docs/performance.md."""
REPLICAS = 4
RATE = 14
KINDS = {
    "questions": (0.75, (20, 300), "Answer yes or no."),
    "essays": (0.08, (20, 300), "Write a detailed essay of 300 words on this."),
    "documents": (0.17, (4000, 32_000), "Summarise this in 40 words."),
}
"""The share of each, its prompt's least and most words, and how that ends."""
_WORDS = "sea rock lamp ship tide fog keel mast gull reef dawn bell oil cape gale port".split()


def _traffic(count: int) -> tuple[list[str], list[Row]]:
    rng = random.Random(0)
    kinds, rows = rng.choices(list(KINDS), [share for share, *_ in KINDS.values()], k=count), []
    for kind in kinds:
        _, words, ending = KINDS[kind]
        text = " ".join(rng.choices(_WORDS, k=rng.randint(*words)))
        request = {"messages": [{"role": "user", "content": f"{text}. {ending}"}]}
        rows.append(Row(0, request, read_prompt(request, chat=True), None, None, kind))
    return kinds, rows


def _service(policy: str) -> Manifest:
    engine = {"type": "sim", "slots": 256, "sim": {"profile": "h100-8b-served"}}
    pools = [{"name": "all", "minReplicas": REPLICAS, "maxReplicas": REPLICAS}]
    spec = {"model": "simulated", "engine": engine, "pools": pools, "router": {"policy": policy}}
    return Manifest({"demo": parse_spec(spec)}, None)


def _table(kinds: list[str], runs: dict[str, report.Outcomes]) -> Table:
    table = Table("time to the whole answer", *runs, title="Simulated GPUs", box=None)
    for kind in KINDS:
        is_of_kind = np.array(kinds) == kind
        for percent in (50, 95) if is_of_kind.any() else ():
            times = (
                float(np.percentile(run.total[is_of_kind], percent, method="higher")) for run in runs.values()
            )
            table.add_row(f"{is_of_kind.sum()} {kind}, p{percent}", *map(in_words, times))
    return table


async def race(seconds: float, plot: Path) -> None:
    console = Console()
    console.print(
        f"1. Simulated GPUs: {REPLICAS} H100s behind each of two real routers, which get the same "
        f"{RATE} requests a second for {seconds:g} s."
    )
    kinds, rows = _traffic(round(RATE * seconds))
    times = poisson(len(rows), RATE, 0, bursts=True)
    async with contextlib.AsyncExitStack() as stack:
        sends = []
        for policy in POLICIES.values():
            ports = await stack.enter_async_context(
                running(_service(policy), Ports("127.0.0.1", 0, 0), Files(), console)
            )
            sends.append(await stack.enter_async_context(senders.connected(f"http://127.0.0.1:{ports.http}")))
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
            steps = [functools.partial(bar.advance, bar.add_task(name, total=len(rows))) for name in POLICIES]
            drives = (
                load.drive(send, rows, times, 120, step) for send, step in zip(sends, steps, strict=True)
            )
            runs = dict(zip(POLICIES, await asyncio.gather(*drives), strict=True))
    report.plot(runs, "Simulated GPUs", plot)
    console.print("", _table(kinds, runs), f"\nThe plot is in {plot}. A busy machine adds to both columns.\n")
