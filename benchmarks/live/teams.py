"""Live, with three routers and simulated workers: how well limits hold, and what they cost in CPU."""

import asyncio
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp

from benchmarks.support import processes
from benchmarks.support.inputs import Inputs, print_table
from tailcut.core import lifetime

_SPLIT = (0.1, 0.2, 0.7)
"""Of the traffic. The first router keeps the books."""
_SECONDS = 40
_LIMITS = {
    "requests-30": "requestsPerMinute: 30",
    "requests-1200": "requestsPerMinute: 1200",
    "tokens-60000": "tokensPerMinute: 60000",
    "no-limits": "highestPriority: 0",
    "large-rates": "requestsPerMinute: 9999999, tokensPerMinute: 999999999, objective: {preset: chat}",
    "small-concurrency": "maxConcurrent: 20",
}


async def _ask(http: aiohttp.ClientSession, url: str, tenant: str, tokens: int) -> int:
    """Returns the tokens that it used, or 0 if it was refused."""
    body = {"prompt": f"Say {tokens} tokens.", "max_tokens": 32_000 if tokens > 1 else 1}
    async with http.post(
        f"{url}/v1/completions", json=body, headers={"x-api-key": f"key-of-{tenant}"}
    ) as reply:
        said = await reply.json()
    assert reply.status in (200, 429), said
    return int(said["usage"]["total_tokens"]) if reply.status == 200 else 0


async def _share_of_limit(urls: Sequence[str], tenant: str) -> float:
    """What got in at 100 requests a second, over a minute's worth and the refill."""
    rng, asked, began_at = random.Random(0), [], time.monotonic()
    async with aiohttp.ClientSession() as http:
        while time.monotonic() - began_at < _SECONDS:
            for url in rng.choices(urls, _SPLIT, k=10):
                asked.append(asyncio.ensure_future(_ask(http, url, tenant, rng.randint(2, 100))))
            await asyncio.sleep(0.1)
        used = await asyncio.gather(*asked)
    unit, limit = tenant.split("-")
    return (sum(used) if unit == "tokens" else sum(map(bool, used))) / (int(limit) * (1 + _SECONDS / 60))


async def _cpu_s(routers: Sequence[processes.Server], entry: processes.Server, tenant: str) -> float:
    """Of all routers together, for 300 answers of one token."""
    async with aiohttp.ClientSession() as http:
        before = sum(router.cpu_s() for router in routers)
        for _ in range(100):
            await asyncio.gather(*(_ask(http, entry.url, tenant, 1) for _ in range(3)))
        return sum(router.cpu_s() for router in routers) - before


def _rows(routers: Sequence[processes.Server]) -> Iterator[list[object]]:
    urls, tenants = [router.url for router in routers], list(_LIMITS)
    for tenant in tenants[:3]:
        yield [f"admitted over {_LIMITS[tenant]}", f"{lifetime.run(_share_of_limit(urls, tenant)):.3f}"]
    for where, entry in (("the keeper", routers[0]), ("another router", routers[2])):
        rounds = [[lifetime.run(_cpu_s(routers, entry, each)) for each in tenants[3:]] for _ in range(21)]
        for place, tenant in enumerate(tenants[4:], 1):
            ratio = statistics.median(each[place] / each[0] for each in rounds)
            yield [f"CPU through {where}, {tenant} over no-limits", f"{ratio:.3f}"]


def run(_: Inputs) -> None:
    with contextlib.ExitStack() as stack:
        keys = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys.yaml")
        entries = (f"  - {{key: key-of-{name}, tenant: {name}, {limit}}}" for name, limit in _LIMITS.items())
        keys.write_text("\n".join(["keys:", *entries]))
        urls = stack.enter_context(processes.workers(1, 256, 2000))
        ports = [processes.free_port() for _ in _SPLIT]
        flags = ["--api-keys", keys, *(f"--peer=127.0.0.1:{port}" for port in ports)]
        routers = [
            stack.enter_context(processes.tailcut(urls, ["all"], 256, *flags, "--peer-port", port))
            for port in ports
        ]
        for router in routers:
            router.with_children = False  # a trainer runs when it will
        print_table(["measure", "ratio"], _rows(routers))
