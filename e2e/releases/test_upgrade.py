"""During an upgrade, a release and today's code run side by side."""

import asyncio
import contextlib
import json

import aiohttp
import msgspec
import pytest
from benchmarks.support.processes import free_port
from commands import ANY_PORTS
from stack import CHAT, ENDLESS, SHORT, chat

from tailcut.core.files.spec import load_spec
from tailcut.core.spec.lineup import engine_hash
from tailcut.core.stats import RouterStats

ENGINE_HASHES = """
import json, sys
from pathlib import Path
from tailcut.core.specfile import load_spec
from tailcut.operator import manifests
from tailcut.operator.policy import Policy
for path in sys.argv[1:]:
    made = manifests.children(manifests.Owner("a", "b", "c"), load_spec(Path(path)), Policy("a", "b", "c"))
    print(json.dumps([c.body["metadata"]["annotations"][manifests.ENGINE_HASH] for c in made if c.pool]))
"""


def test_every_spec_keeps_its_engine_hashes_so_no_engine_restarts(release):
    paths = [*release.root.glob("examples/*.yaml"), *release.root.glob("tests/fixtures/service-*.yaml")]
    then = [json.loads(line) for line in release.python("-c", ENGINE_HASHES, *paths).splitlines()]
    assert [[engine_hash(spec, pool) for pool in spec.pools] for spec in map(load_spec, paths)] == then


async def stats_when(http, router, holds):
    async with asyncio.timeout(30):
        while True:
            async with http.get(f"http://127.0.0.1:{router.ports[2]}/stats") as reply:
                stats = msgspec.json.decode(await reply.read(), type=RouterStats)
            if holds(stats):
                return stats
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("leads", ["the release", "today"])
async def test_routers_of_both_versions_share_one_queue(release, today, leads):
    versions = [release, today] if leads == "the release" else [today, release]
    ports = [free_port(), free_port()]
    async with contextlib.AsyncExitStack() as stack:
        worker = stack.enter_context(today.serving("worker", "sim", "m", "--port", 0, "--max-num-seqs", 8))
        flags = [f"--worker=long=127.0.0.1:{worker.ports[0]}", "--slots=2", "--max-queue=1", "--admin-port=0"]
        flags += [*ANY_PORTS, *(f"--peer=127.0.0.1:{port}" for port in ports)]
        leader, follower = [
            stack.enter_context(version.serving("route", *flags, "--peer-port", port))
            for version, port in zip(versions, ports, strict=True)
        ]
        http = await stack.enter_async_context(aiohttp.ClientSession())

        async def post(router, text):
            return await http.post(f"http://127.0.0.1:{router.ports[0]}{CHAT}", json=chat(text, stream=True))

        held = [await post(follower, ENDLESS)]
        await stats_when(http, leader, lambda stats: stats.scheduled == 1)
        held.append(await post(leader, ENDLESS))
        waiting = asyncio.create_task(post(follower, SHORT))
        await stats_when(http, leader, lambda stats: stats.scheduled == 3)
        refused = await post(follower, SHORT)
        assert (await refused.json())["error"]["code"] == "queue_full"
        assert not waiting.done()

        held.pop().close()
        served = await waiting
        assert served.headers["x-tailcut-pool"] == "long"
        assert (await served.read()).endswith(b"[DONE]\n\n")
        held.pop().close()
        await stats_when(http, leader, lambda stats: stats.scheduled == 0)
        for router in (leader, follower):  # today's operator reads the demand of both
            await stats_when(http, router, lambda stats: sum(p.slot_seconds for p in stats.pools.values()))
