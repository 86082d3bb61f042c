"""Live: three minutes of Mooncake on eight simulated GPUs, as like replicas and as pools that hand KV over.

Each cell is short p99 in seconds / percent late / p99 of all in seconds. The traffic is made as for `real`.
"""

import contextlib
import functools
from collections.abc import Iterator

from benchmarks.live.real import Live
from benchmarks.support import processes
from benchmarks.support.fleets import PROFILES, SPLIT_LOADS
from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import Figures, Race, source_of
from tailcut.tools.traffic.report import Outcomes

_POOLS = ["prefill"] * 4 + ["decode"]
_ROLES = "--role=prefill=prefill", "--role=decode=decode"


def _row(shape: str, run: Outcomes) -> list[object]:
    figures = Figures.of(run)
    return [shape, figures, figures.first_token_p90, sum(run.more["errors"].values())]


def _rows(live: Live) -> Iterator[list[object]]:
    like = functools.partial(processes.tailcut, pools=live.pools, slots=256)
    yield _row("8x1", live.through(like))

    def split(urls: list[str]) -> contextlib.AbstractContextManager[processes.Server]:
        return processes.tailcut(urls, _POOLS, 256, *_ROLES)

    yield _row("4x1+1x4", live.through(split, [1, 1, 1, 1, 4], "--kv-transfer-config", "{}"))


def run(inputs: Inputs) -> None:
    if source := source_of(inputs, "Mooncake"):
        live = Live(Race(source, SPLIT_LOADS["Mooncake"], profile=PROFILES[0]))
        print_table(["fleet", "short p99 / late / p99", "first token p90", "failed"], _rows(live))
