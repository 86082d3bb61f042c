import asyncio

from stack import SHORT, chat, config_of, ticket_of, until

from tailcut.core.target import Target
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.ticket import Answer

TARGET = Target("m")


def busy_scheduler(**routing):
    """One slot, which is taken, and answers of 100 tokens that have been seen to take a second."""
    scheduler = Scheduler(config_of(router=routing))
    scheduler.roster.add(Replica("a", "short", 1, frozenset([TARGET])), 0)
    for second in range(-30, 1):
        booking = scheduler.submit(ticket_of(second, predicted=100), second)
        scheduler.dispatch(second)
        scheduler.prefilled(booking, second)
        if second:
            scheduler.finish(booking, second + 1, Answer(100))
    return scheduler


def arrive(scheduler, at=0.0, **fields):
    booking = scheduler.submit(ticket_of(at, predicted=100, **fields), at)
    return booking, scheduler.refusal_on_arrival(booking, at)


def test_what_cannot_start_in_time_is_refused_on_arrival_unless_its_priority_puts_it_first():
    scheduler = busy_scheduler()
    for _ in range(10):
        arrive(scheduler)
    assert arrive(scheduler, 0.1, deadline_s=5)[1][1] == Refusal.LATE
    assert arrive(scheduler, 0.1, deadline_s=5, priority=-1)[1] is None
    assert arrive(scheduler, 0.1, deadline_s=30)[1] is None


def test_a_request_leaves_the_queue_when_it_could_no_longer_finish():
    scheduler = busy_scheduler()
    ticket, _ = arrive(scheduler, deadline_s=3)
    assert (scheduler.expired(1.9), scheduler.expired(2.1)) == ([], [(ticket, Refusal.LATE)])


def test_a_full_queue_drops_the_lowest_priority_and_then_the_tenant_that_floods():
    scheduler = busy_scheduler(maxQueue=4)
    low, *flood = [arrive(scheduler, priority=priority, tenant="flood")[0] for priority in (9, 0, 0, 0)]
    assert arrive(scheduler, tenant="quiet")[1] == (low, Refusal.FULL)
    scheduler.finish(low, 0)
    assert arrive(scheduler, tenant="quiet")[1] == (flood[-1], Refusal.FULL)


def test_a_full_queue_refuses_nobody_for_a_request_that_is_being_retried():
    scheduler = busy_scheduler(maxQueue=1)
    arrive(scheduler)
    assert arrive(scheduler, requeued=True)[1] is None


def test_what_is_behind_more_prefill_than_its_deadline_allows_is_refused_though_slots_are_free():
    scheduler = busy_scheduler()
    scheduler.roster.add(Replica("a", "short", 1000, frozenset([TARGET])), 0)
    for _ in range(10):
        scheduler.submit(ticket_of(0, "short", 1, 100_000, priority=-1), 0)
    assert arrive(scheduler, deadline_s=5)[1] is None  # nothing but an estimate says so yet
    scheduler.roster.report("a", Report(waiting=1), 0.5)
    assert arrive(scheduler, 0.5, deadline_s=5)[1][1] == Refusal.LATE


def test_a_request_that_seems_late_waits_on_while_a_replica_may_be_underused():
    scheduler = busy_scheduler()
    scheduler.roster.add(Replica("a", "short", 2, frozenset([TARGET])), 0)
    ticket, _ = arrive(scheduler, deadline_s=3)
    assert scheduler.expired(2.1) == []
    scheduler.roster.report("a", Report(waiting=1), 2.2)
    assert scheduler.expired(2.4) == [(ticket, Refusal.LATE)]


def test_a_pause_is_forgotten_with_the_first_answer_at_the_usual_pace():
    scheduler = busy_scheduler()
    [running] = scheduler.running
    for ended_at in (200, 201):
        scheduler.finish(running, ended_at, Answer(100))
        running, _ = arrive(scheduler, ended_at)
        scheduler.dispatch(ended_at)
    for _ in range(10):
        arrive(scheduler, 201)
    assert arrive(scheduler, 201.1, deadline_s=15)[1] is None


async def test_a_tenants_request_passes_anothers_flood(stack):
    router = await stack.router({"short": await stack.sim(speed=100)})
    flood = {"x-tailcut-tenant": "flood"}
    held = [await router.hold(headers=flood) for _ in range(2)]
    waiting = [asyncio.create_task(router.hold(SHORT, headers=flood)) for _ in range(10)]
    await until(lambda: router.waiting == 10)
    quiet = asyncio.create_task(router.hold(headers={"x-tailcut-tenant": "quiet"}))
    await until(lambda: router.waiting == 11)
    held[0].close()
    held.append(await quiet)
    assert router.waiting == 10
    for reply in held:
        reply.close()
    await asyncio.gather(*waiting)


async def test_a_shed_request_is_told_to_retry_later(stack):
    router = await stack.router({"short": await stack.sim(1, speed=200)}, slots=1)
    for _ in range(20):
        await router.post(chat("Say 9 tokens."))
    held = await router.hold()
    reply, body = await router.post(chat("Write an essay."), headers={"x-tailcut-timeout": "2"})
    assert (reply.status, reply.headers["retry-after"], b"deadline" in body) == (429, "1", True)
    held.close()
