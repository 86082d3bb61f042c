"""Live, on the fleet and traffic of `latency`: several routers in front of the same workers. Seconds."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterator, Sequence

from benchmarks.live.latency import Setting, figures
from benchmarks.support import processes
from benchmarks.support.inputs import Inputs, print_table
from tailcut.core import lifetime
from tailcut.tools.traffic import load, senders
from tailcut.tools.traffic.report import Outcomes


@contextlib.contextmanager
def _routers(count: int, urls: list[str], pools: list[str]) -> Iterator[list[processes.Server]]:
    ports = [processes.free_port() for _ in range(count)]
    peers = [f"--peer=127.0.0.1:{port}" for port in ports]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(processes.tailcut(urls, pools, 8, "--peer-port", port, *peers))
            for port in ports
        ]


async def _split(setting: Setting, routers: list[processes.Server], shares: Sequence[float]) -> Outcomes:
    rng = random.Random(0)
    async with contextlib.AsyncExitStack() as stack:
        sends = [await stack.enter_async_context(senders.connected(router.url)) for router in routers]
        return await load.drive(
            lambda *call: rng.choices(sends, shares)[0](*call), setting.sent, setting.arrivals, 300
        )


async def _takeover_s(leader: processes.Server, other: processes.Server) -> float:
    """The leader's requests hold all 48 slots. How long until another router's do?"""
    endless, answers, calls = {"prompt": "Say 90000 tokens."}, [senders.Answer() for _ in range(96)], []
    async with senders.connected(leader.url) as first, senders.connected(other.url) as second:
        for send, batch in ((first, answers[:48]), (second, answers[48:])):
            calls += [asyncio.ensure_future(send(endless, answer)) for answer in batch]
            await asyncio.sleep(2)
        assert sum(bool(answer.reads) for answer in answers) == 48
        leader.process.kill()
        died_at = time.monotonic()
        async with asyncio.timeout(30):
            while not all(answer.reads for answer in answers[48:]):
                await asyncio.sleep(0.01)
        for call in calls:
            call.cancel()
    return time.monotonic() - died_at


def run(inputs: Inputs) -> None:
    setting = Setting(inputs)

    def table(urls: list[str]) -> Iterator[list[object]]:
        for shares in ([1], [1, 1, 1], [1, 18, 1]):
            with _routers(len(shares), urls, setting.pools) as routers:
                yield [":".join(map(str, shares)), *figures(lifetime.run(_split(setting, routers, shares)))]

    with setting.workers() as urls:
        print_table(["traffic by router, the leader first", "short p99", "p50", "p99"], table(urls))
        with _routers(2, urls, setting.pools) as (leader, other):
            print(
                "\nWith the leader killed, another router had every slot after "
                f"{lifetime.run(_takeover_s(leader, other)):.1f} s."
            )
