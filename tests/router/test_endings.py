"""However a request ends, the worker stops and the slot comes back."""

import asyncio
import contextlib
import random

import aiohttp
import grpc
import pytest
from scripted import DONE, answers, event, hangs, streams
from stack import ENDLESS, LONG, SHORT, chat, message, until


async def cancelled(task):
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize("way", ["http stream", "http whole", "grpc stream", "grpc whole"])
async def test_a_cancelled_call_stops_generating(stack, way):
    worker = await stack.sim(speed=100)
    router = await stack.router({"short": worker})
    if way.startswith("http"):
        call = asyncio.create_task(router.post(chat(ENDLESS, stream=way.endswith("stream"))))
    else:
        call = (router.grpc.Generate if way.endswith("stream") else router.grpc.Complete)(message(ENDLESS))
    await until(lambda: worker.running)
    call.cancel()
    await until(lambda: not worker.running and router.idle)
    assert sum(n for (_, ending), n in router.endings.items() if ending == "cancelled") == 1


async def test_a_request_cancelled_in_the_queue_is_never_sent(stack):
    worker = await stack.scripted(hangs)
    router = await stack.router({"short": worker}, slots=1)
    first = asyncio.create_task(router.post(chat("first")))
    await until(lambda: worker.open)
    second = asyncio.create_task(router.post(chat("second")))
    await until(lambda: router.waiting)
    await cancelled(second)
    await until(lambda: not router.waiting)
    await cancelled(first)
    await until(lambda: router.idle and not worker.open)
    assert len(worker.bodies) == 1


async def test_a_deadline_frees_the_slot_on_both_apis(stack):
    worker = await stack.sim(speed=100)
    router = await stack.router({"short": worker})
    reply, body = await router.post(chat(ENDLESS), headers={"x-tailcut-timeout": "0.1"})
    assert (reply.status, b"deadline" in body) == (504, True)
    assert (
        await router.grpc.Complete(message(ENDLESS), timeout=0.1).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    )
    await until(lambda: not worker.running and router.idle)


async def test_a_full_queue_refuses_on_both_apis_and_keeps_those_that_wait(stack):
    router = await stack.router({"short": await stack.sim(1)}, slots=1, router={"maxQueue": 1})
    held = await router.hold()
    waiting = asyncio.create_task(router.post(chat(SHORT)))
    await until(lambda: router.waiting)
    reply, body = await router.post(chat(SHORT))
    assert (reply.status, reply.headers["retry-after"], b"queue is full" in body) == (429, "1", True)
    assert await router.grpc.Generate(message(SHORT)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    held.close()
    assert (await waiting)[0].status == 200


async def test_a_busy_pool_borrows_and_no_engine_is_given_more_than_its_slots(stack):
    workers = {pool: await stack.sim(1, speed=100) for pool in ("short", "medium", "long")}
    router = await stack.router(workers, slots=1)
    held = [await router.hold(LONG) for _ in range(3)]
    assert [reply.headers["x-tailcut-pool"] for reply in held] == ["long", "medium", "short"]
    fourth = asyncio.create_task(router.post(chat(SHORT)))
    await until(lambda: router.waiting)
    assert [worker.engine.load().waiting for worker in workers.values()] == [0, 0, 0]
    held[0].close()
    assert (await fourth)[0].headers["x-tailcut-pool"] == "long"


async def test_every_count_is_zero_after_a_thousand_cancels_timeouts_and_errors(stack):
    rng = random.Random(1)
    whole = streams(event("a", tokens=1), event("b", "stop", 2), DONE)
    scripts = [whole, hangs, answers({"error": "no"}, 400), answers({}, 500), streams(b"data: {\n\n")]
    workers = [await stack.scripted(lambda request: rng.choice(scripts)(request)) for _ in range(2)]
    router = await stack.router({"short": workers[0], "long": workers[1]}, slots=8)

    async def client():
        for _ in range(50):
            with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError, aiohttp.ClientError):
                async with asyncio.timeout(2 if rng.random() < 0.1 else rng.uniform(0.01, 0.1)):
                    if rng.random() < 0.5:
                        await router.post(chat(SHORT, stream=rng.random() < 0.7))
                    else:
                        [_ async for _ in router.grpc.Generate(message(LONG), timeout=rng.uniform(0.01, 0.1))]

    await asyncio.gather(*(client() for _ in range(20)))
    await until(lambda: router.idle and not any(worker.open for worker in workers))
    endings = {ending for _, ending in router.endings}
    assert {"cancelled", "completed", "invalid_request"} <= endings
    assert "internal_error" not in endings
