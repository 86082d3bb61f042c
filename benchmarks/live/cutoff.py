"""The rate of a healthy router while the other, which keeps getting requests, cannot reach any worker."""

import asyncio
import contextlib
import tempfile
from typing import IO

import aiohttp

from benchmarks.support import calls, pair, processes
from benchmarks.support.impostors import Gate
from benchmarks.support.inputs import Inputs, print_table
from tailcut.core import lifetime

_CLIENTS = 20
"""Each router has this many clients. Together they fill most of the slots."""
_SPAN_S = 20
_ASKED = {"messages": [{"role": "user", "content": "Say 100 tokens."}], "stream": True}


async def _rates(cut_off: int, log: IO[bytes]) -> tuple[float, float]:
    """Answers a second on the healthy router, before the other is cut off and from that moment on."""
    workers = pair.workers(log)
    gates = [Gate(processes.free_port(), worker.port) for worker in workers]
    routers, between = pair.routers([gate.port for gate in gates], log)
    answers = [0, 0]

    async def keep_asking(number: int) -> None:
        while True:
            with contextlib.suppress(calls.CutError):
                await calls.openai(http, routers[number].server.url, _ASKED)
                answers[number] += 1

    async def rate() -> float:
        before = answers[1 - cut_off]
        await asyncio.sleep(_SPAN_S)
        return (answers[1 - cut_off] - before) / _SPAN_S

    async with contextlib.AsyncExitStack() as stack:
        for gate in gates + between:
            await stack.enter_async_context(gate)
        for member in workers + routers:
            stack.callback(member.exits.close)
            await member.start()
        http = await stack.enter_async_context(aiohttp.ClientSession())
        async with lifetime.background(*(keep_asking(n % 2) for n in range(2 * _CLIENTS))):
            await asyncio.sleep(3)
            usual = await rate()
            for gate in gates:
                stack.enter_context(gate.losing(routers[cut_off].key))
            return usual, await rate()


def run(_: Inputs) -> None:
    rows: list[list[object]] = []
    with tempfile.TemporaryFile("ab+") as log:
        for number, name in enumerate(("the leader", "a follower")):
            usual, then = lifetime.run(_rates(number, log))
            rows.append([name, f"{usual:.1f}", f"{then:.1f}", f"{then / usual:.0%}"])
    print_table(["cut off", "the other's answers/s before", f"in the next {_SPAN_S} s", "kept"], rows)
