"""Workers are judged by what they do, and not by what their requests do."""

import asyncio
import itertools
import json
import time

import numpy as np
import pytest
from scripted import DONE, answers, event, hangs, streams
from stack import SHORT, chat, chunks_of, config_of, text_of, until

from tailcut.core.files.spec import parse_spec
from tailcut.core.http import client as http
from tailcut.tools.simulator import fleet
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic.arrivals import poisson
from tailcut.workers.sim.profile import profile_of

WHOLE = streams(event("fine", "stop", 1), DONE)
QUICK = {"stallTimeout": "0.3s"}


def serves(router, worker):
    return worker.url in router.parts.scheduler.replicas


@pytest.mark.parametrize(
    "bad", [answers({"error": "busy"}, 429), answers({"error": "boom"})], ids=["429", "200"]
)
@pytest.mark.parametrize("passes_probes", [False, True])
async def test_one_worker_of_six_that_fails_at_once_fails_next_to_nothing(stack, caplog, bad, passes_probes):
    failing = await stack.scripted(bad)
    failing.own_script = failing.own_script if passes_probes else bad
    router = await stack.router({"short": [failing, *[await stack.sim(8) for _ in range(5)]]}, slots=8)

    async def client():
        return [(await router.post(chat("Say 20 tokens.")))[0].status for _ in range(10)]

    statuses = list(itertools.chain(*await asyncio.gather(*(client() for _ in range(30)))))
    assert statuses.count(200) > 0.98 * len(statuses)
    assert f"worker {failing.url} gets no requests" in caplog.text


@pytest.mark.parametrize(
    "bad",
    [
        answers({"error": "no such model"}, 404),
        answers({"object": "error", "code": 400}),
        answers({"detail": "down"}),
    ],
    ids=["404", "400 under 200", "detail"],
)
async def test_so_is_one_that_passes_its_failure_off_as_the_requests(stack, bad):
    failing = await stack.scripted(bad)
    failing.own_script = bad
    router = await stack.router({"short": failing, "long": await stack.sim()})
    statuses = [(await router.post(chat(SHORT)))[0].status for _ in range(25)]
    assert (statuses[-10:], serves(router, failing)) == ([200] * 10, False)


async def test_a_failure_that_follows_the_request_ejects_no_worker(stack, caplog):
    workers = [await stack.scripted(answers({"error": "cannot fetch the image"}, 500)) for _ in range(2)]
    router = await stack.router({"short": workers})
    assert {(await router.post(chat(SHORT)))[0].status for _ in range(12)} == {500}
    assert "gets no requests" not in caplog.text


async def test_workers_that_all_have_no_chat_route_stay_through_their_clients_mistakes(stack, caplog):
    workers = [await stack.scripted(answers({"error": "too long"}, 400)) for _ in range(2)]
    for worker in workers:
        worker.own_script = answers({"detail": "Not Found"}, 404)
    router = await stack.router({"short": workers})
    for _ in range(12):
        await router.post({"input": SHORT}, "/v1/embeddings")
    assert (all(worker.warm_ups for worker in workers), "gets no requests" in caplog.text) == (True, False)


async def test_a_worker_whose_queue_is_full_stays_while_it_works(stack, caplog):
    full = await stack.scripted(answers({"error": "Please try again later or on a different instance."}, 503))
    full.own_script, full.metrics = full.script, "vllm:generation_tokens_total 1\n"
    router = await stack.router({"short": full, "long": await stack.scripted(answers({}))})
    full.metrics = "vllm:generation_tokens_total 2\n"
    await until(lambda: router.parts.workers.known[full.url].progress_at)
    assert {(await router.post(chat(SHORT)))[0].status for _ in range(20)} == {200}
    assert (len(full.bodies), "gets no requests" in caplog.text) == (20, False)


def test_a_replica_that_is_25_times_slower_is_avoided(monkeypatch):
    spec = parse_spec({"model": "m", "pools": [{"name": "all"}], "engine": {"sim": {"tokensPerSecond": 100}}})
    slow = profile_of(parse_spec({"model": "m", "engine": {"sim": {"tokensPerSecond": 4}}}).engine)
    engine, slow_first = fleet.Continuous, iter([slow])
    monkeypatch.setattr(
        fleet, "Continuous", lambda world, p, *rest: engine(world, next(slow_first, p), *rest)
    )
    run = Simulation(spec, [6]).run(
        [Request(50, 50, 50, 50, [], [])] * 3000, poisson(3000, 30, 0, bursts=False)
    )
    assert np.mean(run.total > 2) < 0.015


async def counting(worker, running):
    for tokens in itertools.count():
        worker.metrics = f"vllm:generation_tokens_total {tokens}\nvllm:num_requests_running {running}\n"
        await asyncio.sleep(0.02)


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr("tailcut.router.fleet.workers.PROBE_EVERY_S", 0.03)
    monkeypatch.setattr("tailcut.router.fleet.watchdog._ON_ITS_WAY_S", 0.1)


@pytest.mark.usefixtures("quick_probes")
async def test_a_stream_may_be_silent_for_long_while_the_engine_holds_back_a_tool_call(stack):
    async def holds_back(request):
        if len(worker.bodies) > 1:  # its image is still being fetched, so the engine does not count it
            await asyncio.Future()
        reply = await streams(event("Let me see."))(request)
        await asyncio.sleep(2.6)
        await reply.write(event(finish="tool_calls") + DONE)
        return reply

    worker = await stack.scripted(holds_back)
    counts = asyncio.create_task(counting(worker, running=1))
    router = await stack.router({"short": worker}, router=QUICK)
    answer = asyncio.create_task(router.post(chat(SHORT, stream=True, tools=[{}])))
    await asyncio.sleep(1.5)
    beside = asyncio.create_task(router.post(chat(SHORT)))
    assert (await answer)[1].endswith(DONE)
    beside.cancel()
    counts.cancel()


@pytest.mark.usefixtures("quick_probes")
@pytest.mark.parametrize("has_metrics", [False, True])
async def test_a_request_that_a_live_worker_loses_before_its_first_token_goes_elsewhere(stack, has_metrics):
    loses = await stack.scripted(hangs)
    counts = asyncio.create_task(counting(loses, running=0) if has_metrics else asyncio.sleep(0))
    router = await stack.router({"short": loses, "long": await stack.scripted(WHOLE)}, router=QUICK)
    async with asyncio.timeout(15):
        assert text_of(chunks_of((await router.post(chat(SHORT, stream=True)))[1])) == "fine"
    assert serves(router, loses)
    counts.cancel()


async def test_keep_alive_comments_do_not_hide_a_frozen_engine(stack):
    async def frozen(request):
        reply = await streams(event("All "))(request)
        while True:
            await reply.write(b": keep-alive\n\n")
            await asyncio.sleep(0.02)

    first = await stack.scripted(frozen)
    router = await stack.router({"short": first, "long": await stack.scripted(WHOLE)}, router=QUICK)
    first.generating.clear()
    async with asyncio.timeout(15):
        assert text_of(chunks_of((await router.post(chat(SHORT, stream=True)))[1])) == "All fine"
    assert not serves(router, first)


async def test_with_fixed_workers_that_are_all_dead_health_says_so(stack):
    worker, config = await stack.scripted(), config_of()
    config.outage_s = 1
    router = await stack.router({"short": worker}, config)
    assert (await router.http.get("/health")).status == 200
    await worker.stop()
    await until(lambda: not serves(router, worker))
    reply = await router.http.get("/health")
    assert (reply.status, json.loads(await reply.read())["error"]["message"]) == (503, "no worker is serving")


async def test_a_stall_of_the_routers_own_is_blamed_on_no_worker(stack, monkeypatch):
    monkeypatch.setattr(http, "CONNECT_TIMEOUT_S", 0.8)
    origin = http.Origin((await stack.sim()).url)
    asyncio.get_running_loop().call_soon(time.sleep, 1)  # as when thousands of requests come at once
    assert (await origin.fetch(b"/health", timeout_s=0.8)).status == 200
    origin.close()


async def test_a_worker_that_never_replies_still_times_out():
    accepted = []
    async with await asyncio.start_server(lambda _, writer: accepted.append(writer), "127.0.0.1") as server:
        origin = http.Origin(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(http.TransportError, match=r"no reply within 0\.1 s"):
            await origin.fetch(b"/health", timeout_s=0.1)
        for writer in accepted:
            writer.close()
