"""Several routers share the workers' slots exactly."""

import asyncio
import contextlib

import msgspec
import pytest
from msgspec.structs import asdict
from stack import SHORT, chat, until

from tailcut.router.peers.messages import Refused

HELLO = ["Hello", [9e9, "z"], "1 ['short', 'medium', 'long'] m", [1, 2]]
SUBMIT = {"kind": "submit", "number": 7, "age_s": 0, "weights": "m", "home": "short"}
SUBMIT |= {"predicted": 5, "p90": 9, "prompt_tokens": 10}


@pytest.fixture
async def trio(stack):
    worker = await stack.sim(4, speed=100)
    routers = [await stack.router({"short": worker}, slots=4, peer=0) for _ in range(3)]
    for router in routers:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)
    await until(
        lambda: [bool(router.parts.mesh.follower.leader) for router in routers] == [False, True, True]
    )
    return worker, routers


async def test_one_router_can_use_every_slot_and_the_others_then_wait_in_order(trio):
    worker, (first, second, third) = trio
    held = [await third.hold() for _ in range(4)]
    long = asyncio.create_task(first.hold())
    short = asyncio.create_task(second.post(chat(SHORT)))
    await until(lambda: first.waiting and second.waiting and len(first.parts.scheduler.queue) == 2)
    assert (worker.running, worker.engine.load().waiting) == (4, 0)
    assert [router.parts.overview.stats().replicas[0].in_flight for router in (first, third)] == [0, 4]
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
    scheduler = survivor.parts.scheduler
    assert (len(scheduler.running), len(scheduler.queue), worker.engine.load().waiting) == (4, 1, 0)
    held[-1].close()
    for reply in held + await asyncio.gather(*waiting):
        reply.close()
    await until(lambda: survivor.idle and other.idle)


async def test_a_new_leader_gives_out_no_slot_until_it_has_been_told_what_runs_and_has_its_first_token(trio):
    worker, (leader, successor, other) = trio
    held = [await other.hold() for _ in range(4)]
    waiting = asyncio.create_task(successor.hold())
    await until(lambda: successor.waiting)
    other.parts.mesh._follow_oldest, late = lambda: None, other.parts.mesh._follow_oldest
    leader.task.cancel()
    await until(lambda: successor.parts.mesh.follower.leader is None)
    successor.parts._dispatcher.dispatch()
    assert not successor.parts.scheduler.running
    await until(lambda: len(other.parts.mesh._links) == 2)
    late()
    replica = successor.parts.scheduler.replicas[worker.url]
    await until(lambda: replica.in_flight >= 4 and not replica.meter.prefills, 5)
    for reply in held:
        reply.close()
    (await waiting).close()


async def dial(port, hello):
    """A connection to a router's peer port, and a function that sends frames on it."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    def send(*frames):
        for data in map(msgspec.msgpack.encode, frames):
            writer.write(len(data).to_bytes(4) + data)

    send(hello)
    return reader, writer, send


async def test_a_router_that_is_not_listed_is_cut_off_and_claims_no_slot(stack):
    host = await stack.router({"short": await stack.sim()}, peer=0)
    reader, writer, send = await dial(host.ports.peer, HELLO)
    send(SUBMIT)
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        assert await reader.read() == b""
    assert not host.parts.scheduler.running


async def test_a_leader_ignores_a_later_versions_fields_and_messages(stack):
    worker = await stack.sim()
    leader = await stack.router({"short": worker}, peer=0)
    leader.parts.mesh.update([("127.0.0.1", leader.ports.peer)])
    await until(lambda: leader.parts.mesh.is_listed("127.0.0.1"))
    reader, writer, send = await dial(leader.ports.peer, [*HELLO[:3], [2, 3], "", None, "more"])
    send({"kind": "gossip", "about": 1}, SUBMIT | {"revision": "b"})
    heard = None
    with contextlib.closing(writer):
        while heard is None or isinstance(heard, list) or heard["kind"] == "beat":
            heard = msgspec.msgpack.decode(
                await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            )
    assert heard == {"kind": "granted", "number": 7, "url": worker.url, "pool": "short"}


async def test_a_refusal_that_a_follower_does_not_know_is_a_plain_503(trio):
    _, (leader, follower, _) = trio
    held = [await leader.hold() for _ in range(4)]
    asking = asyncio.create_task(follower.post(chat(SHORT)))
    await until(lambda: follower.waiting)
    follower.parts.mesh.follower.heard(Refused(0, "a reason of the future"))
    assert (await asking)[0].status == 503
    for reply in held:
        reply.close()


@pytest.mark.parametrize("difference", ["protocols", "pools and model"])
async def test_routers_that_cannot_share_a_queue_say_so(stack, caplog, difference):
    worker = await stack.sim()
    first = await stack.router({"short": worker}, peer=0)
    pools = {"pools": [{"name": "short"}]} if difference == "pools and model" else {}
    second = await stack.router({"short": worker}, peer=0, **pools)
    if difference == "protocols":
        second.parts.mesh.hello.protocols = (9,)
    for router in (first, second):
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in (first, second))
    await until(lambda: first.parts.mesh.apart and second.parts.mesh.apart)
    assert second.parts.mesh.follower.leader is None
    assert difference in caplog.text
    assert "tailcut_peers_apart 1" in await first.admin("/metrics")


async def test_a_leader_gets_every_fact_of_a_followers_ticket_with_its_own_clock(trio):
    _, (leader, follower, _) = trio
    held = await follower.hold(headers={"x-tailcut-tenant": "web", "x-tailcut-timeout": "99"})
    [lease], [booking] = follower.parts.mesh.follower._numbers, leader.parts.scheduler.running
    sent, got = asdict(lease.ticket), asdict(booking.ticket)
    assert got.pop("arrival") == pytest.approx(sent.pop("arrival"), abs=1)
    assert (got["tenant"], got["deadline_s"]) == ("web", pytest.approx(99, abs=1))
    assert sent == {name: got[name] for name in sent}
    held.close()


async def test_a_router_that_lists_no_protocol_gets_no_hello_and_so_cannot_follow(stack):
    leader = await stack.router({"short": await stack.sim()}, peer=0)
    leader.parts.mesh.update([("127.0.0.1", leader.ports.peer)])
    await until(lambda: leader.parts.mesh.is_listed("127.0.0.1"))
    reader, writer, _ = await dial(leader.ports.peer, HELLO[:3])
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        assert await reader.read() == b""
