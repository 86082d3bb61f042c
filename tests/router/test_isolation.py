"""One router that is cut off, one heavy tenant or one bad file holds up nobody else."""

import asyncio
import json
import os
import re
import resource
import signal
import subprocess
import time
import tracemalloc
import urllib.request

import grpc
import psutil
import pytest
from commands import ANY_PORTS, serving
from scripted import answers
from stack import CHAT, SHORT, chat, message, ticket_of, until

from tailcut.core.endings import RequestError
from tailcut.core.http.client import ConnectError
from tailcut.router.admit import bodies, largebody
from tailcut.router.admit.access import Access
from tailcut.router.admit.body import admit
from tailcut.router.admit.routes import ROUTES
from tailcut.router.fleet.workers import Address
from tailcut.router.peers import view
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.queue.order import Queue
from tailcut.router.telemetry import linefile

KEYS = """
keys:
  - {key: secret-of-web, tenant: web}
  - {key: secret-of-jobs, tenant: jobs, highestPriority: 5}
"""


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return path


async def pair(stack, workers):
    routers = [await stack.router({"short": workers}, slots=4, peer=0) for _ in range(2)]
    for router in routers:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)
    await until(lambda: routers[1].parts.mesh.follower.leader)
    return routers


@pytest.mark.parametrize("blind", [0, 1], ids=["the leader", "a follower"])
async def test_a_router_that_cannot_reach_the_workers_stops_no_other(stack, blind):
    async def no_route():
        raise ConnectError("cannot connect: no route to host")

    routers = await pair(stack, [await stack.sim(4) for _ in range(2)])
    cut_off, healthy = routers.pop(blind), routers[0]
    for worker in cut_off.parts.workers.known.values():
        worker.origin.close()
        worker.origin._connect = no_route
    cut_at = time.monotonic()
    lost = asyncio.create_task(cut_off.post(chat(SHORT)))
    await until(lambda: not cut_off.parts.scheduler.replicas)
    async with asyncio.timeout(15):
        assert {(await healthy.post(chat(SHORT)))[0].status for _ in range(5)} == {200}
        await until(lambda: cut_off.parts.mesh.view.beat.is_cut_off)
    assert healthy.parts.workers.age_s(worker.address.url, time.monotonic()) > time.monotonic() - cut_at - 0.1
    assert len(healthy.parts.scheduler.replicas) == 2
    assert "tailcut_peers_cut_off 1" in await cut_off.admin("/metrics")
    lost.cancel()


async def test_a_router_sends_nothing_to_a_worker_that_it_has_dropped_and_says_that_peers_disagree(
    stack, caplog, monkeypatch
):
    monkeypatch.setattr(view, "_DISAGREE_AFTER_S", 0)
    dropped, kept = [await stack.scripted(answers({})) for _ in range(2)]
    leader, follower = await pair(stack, [dropped, kept])
    follower.parts.workers.update([Address(kept.url, "short")])
    assert {(await follower.post(chat(SHORT)))[0].status for _ in range(6)} == {200}
    assert (len(dropped.bodies), len(kept.bodies)) == (0, 6)
    await until(lambda: leader.parts.mesh.view.disagreeing)
    assert "tailcut_peers_disagreeing 1" in await leader.admin("/metrics")
    assert "was given other workers" in caplog.text


def test_a_round_looks_at_few_of_ten_thousand_tenants_and_still_finds_the_one_that_fits():
    queue, offered = Queue(), []
    for tenant in range(10_000):
        queue.push(Booking(ticket_of(tenant=str(tenant))), "lane")

    def take(booking):
        offered[-1] += 1
        return booking.ticket.tenant == "5000"

    for second in range(500):
        offered.append(0)
        queue.offer(take, lambda: True, second)
    assert (max(offered) < 100, len(queue)) == (True, 9999)


def test_a_long_list_of_token_ids_is_counted_in_about_its_own_size():
    body = json.dumps({"input": [list(range(1000, 2000))] * 1000}).encode()
    tracemalloc.start()
    asked, _ = admit(body, ROUTES[b"/v1/embeddings"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (asked.prompt.token_ids, peak < 3 * len(body)) == (1_000_000, True)


async def test_tenants_take_turns_at_having_large_bodies_read():
    admitter, order = largebody.Admitter(), []

    async def read(tenant):
        await admitter.admit([json.dumps(chat("word " * 60_000)).encode()], CHAT, tenant)
        order.append(tenant)

    await asyncio.gather(*map(read, ["heavy"] * 6 + ["light"]))
    await admitter.close()
    assert order.index("light") == 1


async def test_a_low_priority_key_cannot_use_up_the_room_for_bodies_on_either_api(stack, keys, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BYTES", 500_000)
    router = await stack.router({"short": await stack.sim(1, speed=50)}, slots=1, files={"keys": keys})
    web, jobs = ({"x-api-key": f"secret-of-{name}"} for name in ("web", "jobs"))
    large, held = "word " * 20_000, await router.hold(headers=web)
    calls = [
        router.grpc.Complete(message(large, max_tokens=1), metadata=tuple(jobs.items())) for _ in range(3)
    ]
    await until(lambda: router.waiting == 3)
    with pytest.raises(grpc.aio.AioRpcError, match="bodies in progress"):
        await router.grpc.Complete(message(large), metadata=tuple(jobs.items()))
    assert (await router.post(chat(large), headers=jobs))[0].status == 429
    urgent = asyncio.create_task(router.post(chat(large, max_tokens=1), headers=web))
    await until(lambda: router.waiting == 4)
    held.close()
    assert (await urgent)[0].status == 200
    await asyncio.gather(*calls)
    await until(lambda: router.whole.path.bodies.total == 0)


async def test_a_large_grpc_message_is_parsed_only_with_a_key_and_not_in_the_router(stack, keys, monkeypatch):
    monkeypatch.setattr(largebody, "admit_message", None)
    worker = await stack.scripted(answers({}))
    router = await stack.router({"short": worker}, files={"keys": keys})
    asked = message(SHORT, extra={"allowed_token_ids": list(range(20_000))})
    assert (await router.grpc.Complete(asked).code()).name == "UNAUTHENTICATED"
    await router.grpc.Complete(asked, metadata=[("x-api-key", "secret-of-web")])
    assert worker.bodies[0]["allowed_token_ids"] == list(range(20_000))


async def test_a_long_error_outside_ascii_keeps_its_grpc_code(stack):
    router = await stack.router({"short": await stack.scripted(answers({"error": "🙂" * 5000}, 400))})
    codes = {(await router.grpc.Complete(message(SHORT)).code()).name for _ in range(10)}
    assert codes == {"INVALID_ARGUMENT"}


@pytest.mark.parametrize(
    ("added", "why"),
    [
        ("  - {key: another-secret, tenant: 2026-13-45}", "put it in quotes"),
        ("  - {key: another-secret, tenant: 2026-01-01}", "keys.2.tenant reads as a number or a date"),
        ("keys:\n  - {key: another-secret, tenant: new}", "keys is given a second time at line 5"),
    ],
)
def test_a_bad_entry_locks_nobody_out_and_is_named(keys, caplog, added, why):
    access = Access([keys])
    keys.write_text(KEYS + added)
    access.reload()
    access.reload()
    assert (access.authenticate({"x-api-key": "secret-of-web"}).key.tenant, why in caplog.text) == (
        "web",
        True,
    )
    with pytest.raises(RequestError):
        access.authenticate({"x-api-key": "another-secret"})


async def test_a_reader_of_the_log_that_pauses_holds_up_nothing_and_is_told_what_it_missed(
    caplog, monkeypatch
):
    monkeypatch.setattr(linefile, "_MOST_WAITING_LINES", 10)
    reading, writing = os.pipe()
    file = linefile.LineFile(f"/dev/fd/{writing}")
    for _ in range(1000):
        file.write(b"x" * 20_000 + b"\n")
    os.close(writing)
    with open(reading, "rb") as pipe:
        read, _ = await asyncio.gather(asyncio.to_thread(pipe.readlines), asyncio.to_thread(file.close))
    assert (
        sum(map(int, re.findall(r"(\d+) lines of the request log were", caplog.text)))
        == 1000 - len(read)
        > 900
    )


async def test_sighup_reopens_the_log_and_a_lack_of_descriptors_is_logged(stack, tmp_path):
    log, worker = tmp_path / "log", await stack.sim()

    def run():
        flags = "--worker", f"all={worker.url}", "--slots", 2, "--request-log", log, *ANY_PORTS
        with serving("route", *flags, stderr=subprocess.PIPE) as router:
            log.rename(tmp_path / "log.1")
            router.send_signal(signal.SIGHUP)
            while not (log.exists() and log.stat().st_size):
                url = f"http://127.0.0.1:{router.ports[0]}{CHAT}"
                urllib.request.urlopen(url, json.dumps(chat(SHORT)).encode()).close()
            process = psutil.Process(router.pid)
            limits = process.rlimit(resource.RLIMIT_NOFILE)
            process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds(), limits[1]))
            said = next(line for line in router.stderr if "error" in line)
            process.rlimit(resource.RLIMIT_NOFILE, limits)
        return said

    assert "out of file descriptors" in await asyncio.to_thread(run)
