"""The scheduler on a fake clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from stack import chat, config_of

from tailcut.core.prompt import read_prompt
from tailcut.core.target import Target
from tailcut.router.schedule.rebalance import Rebalancer
from tailcut.router.schedule.replica import RAMP_S, Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.ticket import Ticket

SHORT, MEDIUM, LONG = "short", "medium", "long"
TARGET = Target("m")
SERVES = frozenset([TARGET])


def waits(ticket):
    return ticket.replica is None


class Fleet:
    def __init__(self, *pools, slots=1, router=None, **replica):
        self.config, self.now = config_of(slots, router=router or {}), 0.0
        self.scheduler = Scheduler(self.config)
        self.replicas = [Replica(str(n), pool, slots, SERVES, **replica) for n, pool in enumerate(pools)]
        for each in self.replicas:
            self.scheduler.add_replica(each, 0)

    def ask(self, predicted, prompt_tokens=10, **fields):
        ticket = Ticket(
            self.now, TARGET, self.config.home(predicted).name, predicted, predicted, prompt_tokens, **fields
        )
        self.scheduler.submit(ticket, self.now)
        self.scheduler.dispatch(self.now)
        return ticket

    def end(self, ticket, tokens=0):
        self.scheduler.finish(ticket, self.now, tokens)
        return self.scheduler.dispatch(self.now)

    def wait(self, seconds):
        self.now += seconds
        return self.scheduler.dispatch(self.now)

    def order(self, running):
        served = []
        while started := self.end(running):
            served += started
            running = started[0]
        return served


def test_priority_goes_first_and_then_the_shorter_answer():
    fleet = Fleet(LONG)
    running, long, short, urgent = fleet.ask(5), fleet.ask(900), fleet.ask(5), fleet.ask(900, priority=-1)
    assert fleet.order(running) == [urgent, short, long]


@given(
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(1, 5000), st.integers(1, 20_000), st.booleans()), max_size=60
    )
)
def test_no_request_is_passed_by_one_that_came_more_than_max_delay_later(steps):
    fleet, tickets = Fleet(SHORT, LONG, slots=4, router={"maxDelay": "2s"}, kv_tokens=30_000), []
    for pause, predicted, prompt_tokens, one_ends in steps:
        fleet.wait(pause)
        tickets.append(fleet.ask(predicted, prompt_tokens))
        if one_ends and fleet.scheduler.running:
            fleet.end(next(iter(fleet.scheduler.running)))
        started = [ticket.arrival for ticket in tickets if not waits(ticket)]
        assert all(max(started) - ticket.arrival <= 2 for ticket in fleet.scheduler.queue)


def test_a_predictor_that_knows_nothing_gives_first_come_first_served():
    fleet, rng = Fleet(LONG), random.Random(0)
    for _ in range(600):
        ticket = fleet.ask(rng.choice([5, 900]))
        fleet.wait(1)
        fleet.end(ticket, tokens=rng.choice([5, 900]))
    running, long = fleet.ask(5), fleet.ask(900)
    fleet.wait(0.05)
    short = fleet.ask(5)
    assert fleet.order(running) == [long, short]


def test_the_reserve_is_kept_only_while_short_requests_arrive():
    fleet = Fleet(SHORT, LONG, slots=4)
    fleet.end(fleet.ask(20))
    longs = [fleet.ask(900) for _ in range(8)]
    assert [waits(ticket) for ticket in longs].count(True) == 1
    short = fleet.ask(20)
    assert short.replica.pool == SHORT
    fleet.end(short)
    assert fleet.wait(3) == longs[-1:]
    quiet = Fleet(SHORT, LONG, slots=4)
    assert not any(waits(quiet.ask(900)) for _ in range(8))


def test_placement_counts_tokens_and_not_requests():
    fleet = Fleet(MEDIUM, MEDIUM, slots=8)
    heavy = fleet.ask(100, prompt_tokens=5000).replica
    assert heavy not in [fleet.ask(100).replica for _ in range(4)]


def test_a_request_waits_for_kv_room_and_a_smaller_one_need_not():
    fleet = Fleet(MEDIUM, slots=8, kv_tokens=10_000)
    first, second, small = fleet.ask(100, 6000), fleet.ask(100, 6000), fleet.ask(100)
    assert (waits(second), waits(small)) == (True, False)
    assert fleet.end(first) == [second]


def test_an_engine_with_a_queue_of_its_own_gets_no_more_until_it_clears():
    fleet = Fleet(MEDIUM, slots=8)
    for _ in range(4):
        fleet.ask(100)
    fleet.scheduler.report("0", 2, None, 0)
    assert not waits(fleet.ask(100))  # one report may be a passing prefill
    fleet.scheduler.report("0", 3, None, 1)
    held = fleet.ask(100)
    assert waits(held)
    for second in (2, 3):
        fleet.scheduler.report("0", 0, None, second)
    assert fleet.wait(3) == [held]


def test_a_prefill_backlog_holds_requests_back_only_from_an_engine_that_would_queue_them():
    fleet = Fleet(MEDIUM, slots=8)
    large = fleet.ask(100, 9000)
    assert not waits(fleet.ask(100))
    fleet.scheduler.report("0", 1, None, 0)
    held = fleet.ask(100)
    fleet.scheduler.prefilled(large)
    assert fleet.wait(0) == [held]


def prefix(*turns):
    return read_prompt(chat("".join(turns)), chat=True).prefix


def test_a_conversation_finds_its_cache_in_another_pool():
    fleet, opening = Fleet(SHORT, MEDIUM, LONG, slots=8), "earlier turns " * 500
    first = fleet.ask(900, 1750, prefix=prefix(opening))
    fleet.end(first)
    assert fleet.ask(5, 1800, prefix=prefix(opening, "and a short question")).replica is first.replica
    assert fleet.ask(5, 1800, prefix=prefix("another ", opening)).replica.pool == SHORT


def test_a_shared_system_prompt_spills_over_before_its_replica_is_full():
    fleet = Fleet(MEDIUM, MEDIUM, slots=256)
    used = [fleet.ask(100, 1000, prefix=prefix("rules " * 650, str(n))).replica for n in range(60)]
    assert len(set(used[:10])) == 1
    assert min(map(used.count, fleet.replicas)) > 15


def test_a_very_long_prompt_stays_off_the_short_pool_while_another_can_take_it():
    fleet = Fleet(SHORT, LONG)
    assert [fleet.ask(5, 20_000).replica.pool for _ in range(2)] == [LONG, SHORT]


def test_a_pool_with_a_small_context_takes_only_what_fits():
    fleet = Fleet(SHORT, context_tokens=1000)
    fleet.scheduler.add_replica(Replica("big", LONG, 1, SERVES), 0)
    assert fleet.ask(5, 2000).replica.pool == LONG
    assert waits(fleet.ask(5, 2000))


def test_a_new_replica_is_given_its_slots_gradually():
    fleet = Fleet(LONG, slots=8, ramp_from=0)
    assert sum(not waits(fleet.ask(900)) for _ in range(8)) == 1
    assert [len(fleet.wait(RAMP_S / 2)) for _ in range(2)] == [3, 4]


def test_a_worker_in_the_routers_zone_is_preferred_but_not_waited_for():
    fleet = Fleet(LONG, zone="far")
    fleet.scheduler.add_replica(Replica("near", LONG, 2, SERVES, "here"), 0)
    assert [fleet.ask(900, zone="here").replica.zone for _ in range(3)] == ["here", "here", "far"]


def test_only_an_answer_that_has_outrun_its_prediction_is_moved_and_only_for_a_short_request():
    fleet = Fleet(SHORT, LONG, router={"rebalance": True})
    outrunning, _ = fleet.ask(10, continuable=True), fleet.ask(900)
    rebalancer = Rebalancer(fleet.config, fleet.scheduler)
    assert rebalancer.to_move(60) == []
    fleet.ask(10)
    assert (rebalancer.to_move(0.1), rebalancer.to_move(60)) == ([], [outrunning])
    assert rebalancer.to_move(61) == []


@pytest.mark.parametrize(("policy", "counts"), [("round-robin", [1, 3]), ("least-loaded", [2, 2])])
def test_the_plain_policies_ignore_pools_and_hold_nothing_back(policy, counts):
    fleet = Fleet(SHORT, LONG, router={"policy": policy})
    tickets = [fleet.ask(5) for _ in range(4)]
    for ticket in [ticket for ticket in tickets if ticket.replica.pool == SHORT]:
        fleet.end(ticket)
    fleet.ask(5), fleet.ask(5)
    assert [replica.in_flight for replica in fleet.replicas] == counts


class Anything(RuleBasedStateMachine):
    """Arrivals, endings, cancels and fleet changes in any order."""

    def __init__(self):
        super().__init__()
        self.fleet, self.open = Fleet(SHORT, LONG, slots=3), []
        self.scheduler = self.fleet.scheduler

    @rule(
        predicted=st.sampled_from([3, 200, 900]),
        prompt=st.sampled_from([9, 9000]),
        priority=st.integers(0, 1),
    )
    def arrive(self, predicted, prompt, priority):
        self.open.append(self.fleet.ask(predicted, prompt, priority=priority, prefix=[(predicted, 128)]))

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 99), tokens=st.integers(0, 50))
    def end_or_cancel(self, which, tokens):
        self.fleet.end(self.open.pop(which % len(self.open)), tokens)

    @precondition(lambda self: self.scheduler.running)
    @rule()
    def first_token(self):
        self.scheduler.prefilled(next(iter(self.scheduler.running)))

    @rule(url=st.sampled_from("012"), joins=st.booleans())
    def change_fleet(self, url, joins):
        if joins:
            self.scheduler.add_replica(
                Replica(url, (SHORT, LONG, MEDIUM)[int(url)], 3, SERVES), self.fleet.now
            )
        else:
            self.scheduler.remove_replica(url)
        self.fleet.wait(0)

    @rule(seconds=st.sampled_from([0.1, 3, 11]))
    def time_passes(self, seconds):
        self.fleet.wait(seconds)

    @invariant()
    def each_request_is_in_one_place_and_the_counts_agree(self):
        assert sorted(map(id, [*self.scheduler.queue, *self.scheduler.running])) == sorted(map(id, self.open))
        for replica in self.scheduler.replicas.values():
            here = [ticket for ticket in self.scheduler.running if ticket.replica is replica]
            assert replica.in_flight == len(here) <= replica.slots
            assert replica.kv_charged == sum(ticket.kv_tokens for ticket in here)
            assert replica.prefill_tokens == sum(ticket.prefill_tokens for ticket in here)

    @invariant()
    def only_the_short_pool_ever_stands_idle_and_never_before_an_overdue_request(self):
        overdue = any(self.fleet.now - ticket.arrival >= 10 for ticket in self.scheduler.queue)
        for replica in self.scheduler.replicas.values() if self.scheduler.queue else ():
            assert replica.in_flight == replica.slots or (replica.pool == SHORT and not overdue)


TestAnything = Anything.TestCase
TestAnything.settings = settings(max_examples=60, stateful_step_count=80)
