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

ENGINE_HASHES = {
    "de348c0": """
from tailcut.core.specfile import load_spec
from tailcut.operator import manifests
from tailcut.operator.policy import Policy
def hashes(spec):
    made = manifests.children(manifests.Owner("a", "b", "c"), spec, Policy("a", "b", "c"))
    return [child.body["metadata"]["annotations"][manifests.ENGINE_HASH] for child in made if child.pool]
""",
    "0b528fe": """
from tailcut.core.files.spec import load_spec
from tailcut.core.spec.lineup import engine_hash
def hashes(spec):
    return [engine_hash(spec, pool) for pool in spec.pools]
""",
}
PRINT_THEM = """
import json, pathlib, sys
for path in sys.argv[1:]:
    print(json.dumps(hashes(load_spec(pathlib.Path(path)))))
"""
SPEAKS_ANOTHER_PROTOCOL = ["de348c0"]


def test_every_spec_keeps_its_engine_hashes_so_no_engine_restarts(release):
    paths = [*release.root.glob("examples/*.yaml"), *release.root.glob("tests/fixtures/service-*.yaml")]
    printed = release.python("-c", ENGINE_HASHES[release.name] + PRINT_THEM, *paths)
    then = [json.loads(line) for line in printed.splitlines()]
    assert [[engine_hash(spec, pool) for pool in spec.pools] for spec in map(load_spec, paths)] == then


async def scheduled(http, router, count):
    async with asyncio.timeout(30):
        while True:
            async with http.get(f"http://127.0.0.1:{router.ports[2]}/stats") as reply:
                stats = await reply.json()
            if stats["scheduled"] == count:
                return stats
            await asyncio.sleep(0.02)


async def post(http, router, text):
    return await http.post(f"http://127.0.0.1:{router.ports[0]}{CHAT}", json=chat(text, stream=True))


async def share_one_queue(http, leader, follower):
    held = [await post(http, follower, ENDLESS)]
    await scheduled(http, leader, 1)
    held.append(await post(http, leader, ENDLESS))
    waiting = asyncio.create_task(post(http, follower, SHORT))
    await scheduled(http, leader, 3)
    refused = await post(http, follower, SHORT)
    assert (await refused.json())["error"]["code"] == "queue_full"
    assert not waiting.done()

    held.pop().close()
    served = await waiting
    assert served.headers["x-tailcut-pool"] == "long"
    assert (await served.read()).endswith(b"[DONE]\n\n")
    held.pop().close()
    for router in (leader, follower):  # today's operator reads the demand of both
        stats = msgspec.convert(await scheduled(http, router, 0), RouterStats, str_keys=True)
        assert sum(pool.slot_seconds for pool in stats.pools.values())


async def schedule_apart(http, *routers):
    async with asyncio.timeout(10):
        held = [await post(http, router, ENDLESS) for router in routers]
        for router in routers:
            await scheduled(http, router, 1)
            assert (await (await post(http, router, SHORT)).read()).endswith(b"[DONE]\n\n")
    for reply in held:
        reply.close()


@pytest.mark.parametrize("older", ["the release", "today"])
async def test_routers_of_both_versions_serve_side_by_side(release, today, older):
    versions = [release, today] if older == "the release" else [today, release]
    ports = [free_port(), free_port()]
    async with contextlib.AsyncExitStack() as stack:
        worker = stack.enter_context(today.serving("worker", "sim", "m", "--port", 0, "--max-num-seqs", 8))
        flags = [f"--worker=long=127.0.0.1:{worker.ports[0]}", "--slots=2", "--max-queue=1", "--admin-port=0"]
        flags += [*ANY_PORTS, *(f"--peer=127.0.0.1:{port}" for port in ports)]
        routers = [
            stack.enter_context(version.serving("route", *flags, "--peer-port", port))
            for version, port in zip(versions, ports, strict=True)
        ]
        http = await stack.enter_async_context(aiohttp.ClientSession())
        they = schedule_apart if release.name in SPEAKS_ANOTHER_PROTOCOL else share_one_queue
        await they(http, *routers)
