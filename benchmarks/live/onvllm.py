"""Live, on two real vLLM servers of 4 slots on the CPU, at 95% of the rate that they carry when flooded.

The machine's speed drifts, so the routers take turns on the same requests, and each pair of runs gives a
ratio. Tailcut keeps what it has learned from one run to the next. Times are in seconds.

So small a model rambles whatever it is asked. Each answer is therefore held to an eighth of its row's
recorded length, by fields that the router does not read. Small requests make enough of them for a p90.
"""

import contextlib
import random
import statistics
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from benchmarks.support import processes
from benchmarks.support.inputs import Inputs, print_table
from tailcut.core import lifetime
from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic import load, report, senders
from tailcut.tools.traffic.arrivals import Floats, poisson

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS, LOAD, MOST_PROMPT_TOKENS, MAX_TOKENS = 4, 0.95, 200, 64
_END_OF_TURN = "2"
"""The id of the token that ends a turn of this model."""
_ENGINE = f"""--served-model-name {MODEL} --host 127.0.0.1 --dtype bfloat16 --enforce-eager
--max-model-len 2048 --max-num-seqs {SLOTS} --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1
--enable-per-request-metrics --enable-prompt-tokens-details"""


@contextlib.contextmanager
def _engines() -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        ports = [processes.free_port() for _ in range(2)]
        servers = [
            stack.enter_context(
                processes.started("vllm", "serve", MODEL, *_ENGINE.split(), "--port", p, port=p)
            )
            for p in ports
        ]
        yield [server.wait().url for server in servers]


def _length(row: Row) -> int:
    return min(MAX_TOKENS, 1 + (row.output_tokens or 0) // 8)


def _sent(url: str, rows: list[Row], arrivals: Floats, salt: str) -> report.Outcomes:
    """The salt keeps a run from finding an earlier one's prompts in the cache."""
    fields = {
        "max_tokens": MAX_TOKENS,
        "cache_salt": salt,
        "logit_bias": {_END_OF_TURN: 100},
        "temperature": 0,
    }
    held = [replace(r, request=r.request | fields | {"min_tokens": _length(r)}) for r in rows]

    async def drive() -> report.Outcomes:
        async with senders.connected(url, MODEL) as send:
            return await load.drive(send, held, arrivals, 300)

    run = lifetime.run(drive())
    assert not run.more["errors"], run.more
    return run


def _pairs(rows: list[Row], ours: str, theirs: str, pairs: int, span_s: float) -> Iterator[list[object]]:
    rng = random.Random(0)
    _sent(ours, rng.sample(rows, 2), np.zeros(2), "warm")
    flood = _sent(ours, rng.sample(rows, 100), np.zeros(100), "flood")
    # The slot time of a token, its share of prefill included, over all the slots.
    token_s = float((flood.total - flood.queue_wait).sum() / flood.output_tokens.sum()) / (2 * SLOTS)
    rate = LOAD / token_s / statistics.mean(_length(row) for row in rows)
    ratios = []
    for pair in range(pairs):
        sample = rng.sample(rows, round(rate * span_s))
        arrivals = poisson(len(sample), rate, pair, bursts=False)
        runs = {
            url: _sent(url, sample, arrivals, f"{pair}-{url == ours}")
            for url in [ours, theirs][:: (-1) ** pair]
        }
        short = report.thirds(runs[ours].unloaded + runs[theirs].unloaded) == 0
        p90 = [float(np.quantile(runs[url].total[short], 0.9)) for url in (ours, theirs)]
        every = [float(np.quantile(runs[url].total, 0.99)) for url in (ours, theirs)]
        ratios.append(p90[0] / p90[1])
        yield [len(sample), *p90, f"{ratios[-1]:.2f}x", *every]
    yield ["median", "", "", f"{statistics.median(ratios):.2f}x", "", ""]


def main(prompts: Path, pairs: int = 3, span_s: float = 50) -> None:
    rows = [
        row
        for row in Inputs(prompts, None).rows
        if (row.prompt_tokens or row.prompt.tokens) <= MOST_PROMPT_TOKENS
    ]
    fewest = "--balance-abs-threshold", 0, "--balance-rel-threshold", 1.0
    with (
        _engines() as urls,
        processes.tailcut(urls, ["short", "long"], SLOTS) as ours,
        processes.peer(urls, "cache_aware", *fewest) as theirs,
    ):
        heads = [
            "requests",
            "short p90: Tailcut",
            "vllm-router",
            "ratio",
            "p99 of all: Tailcut",
            "vllm-router",
        ]
        print_table(heads, _pairs(rows, ours.url, theirs.url, pairs, span_s))
        with urllib.request.urlopen(f"{ours.admin}/metrics") as reply:
            lines = reply.read().decode().splitlines()
    print(*(line for line in lines if line.startswith(("tailcut_costs", "tailcut_prompt_size"))), sep="\n")


if __name__ == "__main__":
    typer.run(main)
