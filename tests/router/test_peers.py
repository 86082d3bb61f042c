"""Several routers share the workers' slots exactly."""

import asyncio

import pytest
from stack import SHORT, chat, until


@pytest.fixture
async def trio(stack):
    worker = await stack.sim(4, speed=100)
    routers = [await stack.router({"short": worker}, slots=4, peer=0) for _ in range(3)]
    for router in routers:
        router.service.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)
    await until(lambda: [bool(router.service.queue.leader) for router in routers] == [False, True, True])
    return worker, routers


async def test_one_router_can_use_every_slot_and_the_others_then_wait_in_order(trio):
    worker, (first, second, third) = trio
    held = [await third.hold() for _ in range(4)]
    long = asyncio.create_task(first.hold())
    short = asyncio.create_task(second.post(chat(SHORT)))
    await until(lambda: first.waiting and second.waiting and len(first.service.scheduler.queue) == 2)
    assert (worker.running, worker.engine.load().waiting) == (4, 0)
    assert [router.service.stats().replicas[0].in_flight for router in (first, third)] == [0, 4]
    held.pop().close()
    assert (await short)[0].status == 200
    for reply in [await long, *held]:
        reply.close()
    await until(lambda: first.idle and second.idle and third.idle)


@pytest.mark.parametrize("dying", [0, 1], ids=["the leader", "a follower"])
async def test_when_a_router_dies_the_others_take_its_slots_and_no_more(trio, dying):
    worker, routers = trio
    victim, survivor, other = routers.pop(dying), *routers
    held = [await victim.hold(), await victim.hold(), await survivor.hold(), await other.hold()]
    waiting = [asyncio.create_task(router.hold()) for router in (survivor, other, other)]
    await until(lambda: survivor.waiting + other.waiting == 3)
    victim.task.cancel()
    await until(lambda: sum(task.done() for task in waiting) == 2)
    scheduler = survivor.service.scheduler
    assert (len(scheduler.running), len(scheduler.queue), worker.engine.load().waiting) == (4, 1, 0)
    held[-1].close()
    for reply in held + await asyncio.gather(*waiting):
        reply.close()
    await until(lambda: survivor.idle and other.idle)


async def test_a_router_that_is_not_listed_claims_no_slot(stack):
    worker = await stack.sim()
    host, stranger = [await stack.router({"short": worker}, peer=0) for _ in range(2)]
    stranger.service.mesh.update([("127.0.0.1", host.ports.peer)])
    reply = await stranger.hold()
    assert not host.service.scheduler.running
    reply.close()
