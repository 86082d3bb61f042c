"""Live, on eight simulated workers of real size: three minutes each of Mooncake and of the blend.

Each cell is short p99 in seconds / percent late / p99 of all in seconds. The traces have no text, so each
prompt is made up from its blocks, and Tailcut is told a length of Kendall tau 0.3 by header. Every router
gets fresh workers, and Tailcut starts with nothing learned.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.support import processes
from benchmarks.support.inputs import RESULTS, Inputs, print_table
from benchmarks.support.traffics import LOADS, Figures, Race, source_of
from tailcut.core import lifetime
from tailcut.core.parts import BYTES_PER_TOKEN
from tailcut.core.prompt import read_prompt
from tailcut.tools.readers.prompts import Row
from tailcut.tools.simulator import setup, workload
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic import load, report, senders
from tailcut.tools.traffic.arrivals import Floats

Start = Callable[[list[str]], contextlib.AbstractContextManager[processes.Server]]
"""Starts a router in front of some workers."""

SPAN_S = 180
_FEWEST = "--balance-abs-threshold", 0, "--balance-rel-threshold", 1.0
_NEARLY_FEWEST = "--balance-abs-threshold", 4, "--balance-rel-threshold", 1.25, "--cache-threshold", 0.5
PEERS = {
    "vllm-router, cache_aware": ("vllm-router", "cache_aware", *_NEARLY_FEWEST),
    "vllm-router, fewest in flight": ("vllm-router", "cache_aware", *_FEWEST),
    "smg, cache_aware": ("smg", "cache_aware", *_NEARLY_FEWEST),
    "smg, least_load": ("smg", "least_load", "--load-monitor-interval", 1),
}
_LETTERS = bytes((b"etaoinshrdlu   "[byte % 15]) for byte in range(256))
_ENDING = " Answer yes or no."
"""A sim engine then gives a few tokens, or `min_tokens` if that is more."""


def _text(seed: int, tokens: int) -> str:
    return random.Random(seed).randbytes(tokens * BYTES_PER_TOKEN).translate(_LETTERS).decode()


def _row(number: int, request: workload.Request) -> Row:
    pieces, start = [], 0
    for key, end in [*request.blocks, (1 << 70 | number, request.prompt_tokens)]:
        pieces.append(_text(key, end - start))
        start = end
    asked = {"prompt": "".join(pieces) + _ENDING, "min_tokens": request.output_tokens, "seed": number}
    return Row(
        number, asked, read_prompt(asked, chat=False), request.output_tokens, request.prompt_tokens, ""
    )


class Live:
    """The middle of a race, at the race's load, and what it takes to send it."""

    def __init__(self, race: Race) -> None:
        self._race = race
        requests, arrivals = race.traffic()
        start, stop = np.searchsorted(arrivals, arrivals[-1] / 2 + np.array([-SPAN_S, SPAN_S]) / 2)
        self._requests = requests[start:stop]
        self._arrivals: Floats = arrivals[start:stop] - arrivals[start]
        self._rows = [_row(*each) for each in enumerate(self._requests)]
        spec = race.spec("tailcut")
        self._counts = setup.shared_out(race.replicas, setup.work_by_pool(spec, race.source.requests))
        self.pools = [pool.name for pool, n in zip(spec.pools, self._counts, strict=True) for _ in range(n)]

    def simulated(self, policy: str) -> report.Outcomes:
        return Simulation(self._race.spec(policy), self._counts).run(self._requests, self._arrivals)

    def _hint(self, request: dict[str, Any]) -> bytes:
        return b"x-tailcut-expected-tokens: %d\r\n" % self._requests[request["seed"]].predicted

    async def _drive(self, url: str) -> report.Outcomes:
        async with senders.connected(url, "simulated", more_headers=self._hint) as send:
            return await load.drive(send, self._rows, self._arrivals, 300)

    def through(self, router: Start, widths: Sequence[int] = (), *flags: object) -> report.Outcomes:
        """`widths` has each worker's GPUs, if they are not the race's own fleet."""
        engine = "--profile", self._race.profile, "--max-num-batched-tokens", 2048, *flags
        with contextlib.ExitStack() as exits:
            workers = [
                exits.enter_context(processes.worker(256, None, *engine, "--tensor-parallel-size", width))
                for width in widths or [1] * self._race.replicas
            ]
            server = exits.enter_context(router([worker.wait().url for worker in workers]))
            run = lifetime.run(self._drive(server.url))
        return replace(run, unloaded=self.simulated("round-robin").unloaded)


def _table(name: str, live: Live) -> Iterator[list[object]]:
    log = RESULTS / f"real-{name}.jsonl"
    log.unlink(missing_ok=True)
    routers: dict[str, Start] = {
        "Tailcut": lambda urls: processes.tailcut(urls, live.pools, 256, "--request-log", log)
    }
    for label, (program, policy, *flags) in PEERS.items():
        routers[label] = functools.partial(_peer, program, policy, flags)
    runs = {}
    for label, router in routers.items():
        run = runs[label] = live.through(router)
        yield [label, Figures.of(run), sum(run.more["errors"].values()), run.more["send_delay_p99_ms"]]
    ours, *theirs = map(Figures.of, runs.values())
    ratios = [ours[at] / max(1e-9, min(figures[at] for figures in theirs)) for at in range(3)]
    yield ["Tailcut over the best peer in each", " / ".join(f"{ratio:.2f}x" for ratio in ratios), "", ""]
    for policy in ("tailcut", "least-loaded", "lmetric"):
        yield [f"simulated: {policy}", Figures.of(live.simulated(policy)), "", ""]
    report.plot(runs, f"{name}: live routers, simulated workers of 256 slots", RESULTS / f"real-{name}.png")


def _peer(
    program: object, policy: object, flags: list[Any], urls: list[str]
) -> contextlib.AbstractContextManager[processes.Server]:
    return processes.peer(urls, str(policy), *flags, name=str(program))


def run(inputs: Inputs) -> None:
    for name in ("Mooncake", "blend"):
        if source := source_of(inputs, name):
            heads = [name, "short p99 / late / p99", "failed", "sender's delay p99, ms"]
            print_table(heads, _table(name, Live(Race(source, LOADS[name]))))
