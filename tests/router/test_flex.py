"""Flex work through real routers and simulated workers."""

import asyncio
import json

import grpc
import pytest
from stack import (
    CHAT,
    ENDLESS,
    SHORT,
    chat,
    chunks_of,
    config_of,
    is_whole,
    message,
    text_of,
    ticket_of,
    until,
)
from virtualtime import in_virtual_time

from tailcut.router.fleet.workers import Address
from tailcut.router.schedule.dispatcher import Dispatcher
from tailcut.router.schedule.lease import Lease
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.stats.ledger import Ledger

TOKENS = 300


def flex(**fields):
    return chat(ENDLESS, service_tier="flex", max_tokens=TOKENS, **fields)


def flex_of(router):
    return router.parts.scheduler.flex


@pytest.mark.parametrize(
    "fields",
    [{}, {"stream": True}, {"stream": True, "logprobs": True}],
    ids=["unstreamed", "continued", "cannot be continued"],
)
async def test_it_gives_up_its_slot_at_once_and_its_caller_still_gets_one_whole_answer(stack, fields):
    worker = await stack.sim(1, speed=300)
    router = await stack.router({"short": worker}, slots=1)
    offline = asyncio.create_task(router.post(flex(**fields)))
    await until(lambda: worker.generated > 5)
    question, _ = await router.post(chat(SHORT))
    assert (question.status, offline.done()) == (200, False)
    reply, body = await offline
    text = text_of(chunks_of(body)) if fields else json.loads(body)["choices"][0]["message"]["content"]
    assert is_whole(text, TOKENS)
    assert (reply.headers["x-tailcut-tier"], flex_of(router).recalls) == ("flex", 1)


async def test_over_grpc_too(stack):
    worker = await stack.sim(1, speed=300)
    router = await stack.router({"short": worker}, slots=1)
    offline = router.grpc.Complete(message(ENDLESS, service_tier="flex", max_tokens=TOKENS))
    await until(lambda: worker.generated > 5)
    await router.grpc.Complete(message(SHORT))
    assert is_whole((await offline).text, TOKENS)
    assert flex_of(router).recalls == 1


async def test_it_has_its_own_queue_limit_and_timeout(stack):
    settings = {"maxQueue": 5, "flex": {"maxQueue": 1, "queueTimeout": "500ms"}}
    router = await stack.router({"short": await stack.sim(1, speed=50)}, slots=1, router=settings)
    held = await router.hold()
    standard = asyncio.create_task(router.post(chat(SHORT)))
    replies = await asyncio.gather(router.post(flex()), router.post(flex()))
    assert {reply.status: json.loads(body)["error"]["message"] for reply, body in replies} == {
        429: "the flex queue is full (1 waiting)",
        503: "there was no spare time within 500ms",
    }
    held.close()
    assert (await standard)[0].status == 200


async def test_it_is_not_demand_and_is_left_out_of_the_p95(stack):
    router = await stack.router({"short": await stack.sim(speed=5000)})
    await asyncio.gather(*(router.post(flex()) for _ in range(4)))
    for pool in router.parts.overview.stats().pools.values():
        assert (pool.requests, pool.offered.seconds, pool.slot_seconds, pool.queue_wait) == (0, 0, 0, {})
    metrics = await router.admin("/metrics")
    assert 'tailcut_flex_requests_total{ending="completed"} 4' in metrics
    assert "tailcut_queue_wait_seconds_count" not in metrics


async def test_a_key_can_be_limited_to_it(stack, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(
        "keys: [{key: secret-of-jobs, tenant: jobs, serviceTier: flex}]"
    )
    router = await stack.router({"short": await stack.sim()}, files={"keys": keys})
    key = {"authorization": "Bearer secret-of-jobs"}
    plain, _ = await router.post(chat(SHORT), headers=key)
    assert (plain.status, plain.headers["x-tailcut-tier"]) == (200, "flex")
    assert (await router.post(chat(SHORT, service_tier="default"), headers=key))[0].status == 403
    with pytest.raises(grpc.aio.AioRpcError, match="limited to service_tier flex"):
        await router.grpc.Complete(message(SHORT, service_tier="priority"), metadata=tuple(key.items()))


async def test_it_holds_no_replica_that_is_leaving(stack):
    workers = [await stack.sim(1, speed=200) for _ in range(2)]
    router = await stack.router({"short": workers}, slots=1)
    offline = asyncio.create_task(router.post(flex(stream=True)))
    await until(lambda: any(worker.generated > 5 for worker in workers))
    leaving, staying = sorted(workers, key=lambda worker: -worker.running)
    router.parts.workers.update([Address(staying.url, "short")])
    await until(lambda: staying.running)
    assert (leaving.running, is_whole(text_of(chunks_of((await offline)[1])), TOKENS)) == (0, True)


async def test_a_request_at_another_router_recalls_it(stack):
    worker = await stack.sim(1, speed=300)
    routers = leader, follower = [await stack.router({"short": worker}, slots=1, peer=0) for _ in range(2)]
    for router in routers:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)
    await until(lambda: follower.parts.mesh.follower.leader)
    offline = asyncio.create_task(follower.post(flex(stream=True)))
    await until(lambda: worker.generated > 5)
    assert ((await leader.post(chat(SHORT)))[0].status, offline.done()) == (200, False)
    assert is_whole(text_of(chunks_of((await offline)[1])), TOKENS)


async def test_a_client_that_hangs_up_leaves_nothing_behind(stack):
    worker = await stack.sim(1, speed=50)
    router = await stack.router({"short": worker}, slots=1)
    calls = [asyncio.ensure_future(router.http.post(CHAT, json=flex())) for _ in range(3)]
    await until(lambda: worker.running and len(flex_of(router).queue) == 2)
    for call in calls:
        call.cancel()
    await until(lambda: not (worker.running or flex_of(router).is_active))


async def test_a_router_that_is_leaving_finishes_a_paused_stream_and_turns_away_what_has_not_begun(stack):
    worker = await stack.sim(1, speed=300)
    router = await stack.router({"short": worker}, slots=1)
    paused = asyncio.create_task(router.post(flex(stream=True)))
    await until(lambda: worker.generated > 5)
    unbegun = asyncio.create_task(router.post(flex()))
    held = await router.hold()
    await until(lambda: len(flex_of(router).queue) == 2)
    router.parts.mesh.follower.turn_away_flex()
    assert (await unbegun)[0].status == 503
    held.close()
    assert is_whole(text_of(chunks_of((await paused)[1])), TOKENS)


async def beside_questions(router, body):
    """Sends `body` while a question comes every 5 s. Returns its status, and how long each question took."""
    offline, took_s = asyncio.create_task(router.post(body)), []
    clock = asyncio.get_running_loop().time
    while not offline.done() and len(took_s) < 14:
        await asyncio.sleep(5)
        asked_at = clock()
        await router.post(chat(SHORT))
        took_s.append(clock() - asked_at)
    return offline.done() and offline.result()[0].status, took_s


def test_a_request_that_outlasts_every_gap_in_standard_work_still_ends():
    async def scenario(stack):
        router = await stack.router({"short": await stack.sim(256, speed=10)}, slots=256)
        status, took_s = await beside_questions(router, flex(n=100) | {"max_tokens": 100})
        assert (status, flex_of(router).recalls, max(took_s) < 1) == (200, 2, True)

    in_virtual_time(scenario, None)


def test_one_whose_slot_is_always_needed_is_seldom_started_and_times_out():
    async def scenario(stack):
        settings = {"flex": {"queueTimeout": "50s"}}
        router = await stack.router({"short": await stack.sim(1, speed=30)}, slots=1, router=settings)
        status, took_s = await beside_questions(router, flex())
        assert (status, flex_of(router).recalls <= 5, max(took_s) < 1) == (503, True, True)

    in_virtual_time(scenario, None)


async def test_its_bodies_leave_room_for_standard_requests(stack, monkeypatch):
    monkeypatch.setattr("tailcut.router.admit.bodies.MAX_BYTES", 1_000_000)
    router = await stack.router({"short": await stack.sim(1, speed=50)}, slots=1)
    held, padding, offline = await router.hold(), {"user": "x" * 100_000}, []
    for count in range(1, 10):
        offline.append(asyncio.create_task(router.post(flex() | padding)))
        await until(lambda n=count: len(flex_of(router).queue) + sum(each.done() for each in offline) == n)
    standard = asyncio.create_task(router.post(chat(SHORT) | {"user": "x" * 200_000}))
    await until(lambda: router.waiting or standard.done())
    held.close()
    assert (await standard)[0].status == 200
    assert [each.result()[0].status for each in offline[2:]] == [429] * 7
    for each in offline:
        each.cancel()


def test_one_that_was_queued_twice_as_after_a_change_of_leader_times_out_once():
    config, now, timers = config_of(router={"flex": {"queueTimeout": "1s"}}), 0, []
    scheduler = Scheduler(config)
    dispatcher = Dispatcher(scheduler, lambda: now, lambda _, action: timers.append(action))
    ticket = ticket_of(flex=True)
    lease = Lease(ticket, dispatcher, Ledger(config, scheduler.costs), lambda: now, lambda _: None)
    lease.open()
    dispatcher.withdraw([lease])
    dispatcher.submit(lease)
    now = 2
    timers.pop()()
    assert lease.refusal is Refusal.TIMED_OUT
