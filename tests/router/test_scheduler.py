"""The scheduler on a fake clock."""

import random

import pytest
from fakefleet import GRANTED, LONG, MEDIUM, SERVES, SHORT, TARGET, Fleet, waits
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from stack import chat

from tailcut.core.prompt import read_prompt
from tailcut.core.target import Target
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.replica import RAMP_S, Replica


def test_priority_goes_first_and_then_the_shorter_answer():
    fleet = Fleet(LONG)
    running, long, short, urgent = fleet.ask(5), fleet.ask(900), fleet.ask(5), fleet.ask(900, priority=-1)
    assert fleet.order(running) == [urgent, short, long]


@pytest.mark.parametrize(("later_s", "passes"), [(1.8, True), (2.1, False)])
def test_a_small_request_passes_a_large_one_only_if_it_came_within_max_delay(later_s, passes):
    fleet = Fleet(LONG, router={"maxDelay": "2s"})
    running, large = fleet.ask(5), fleet.ask(5000, 100_000)
    fleet.wait(later_s)
    small = fleet.ask(1)
    assert fleet.end(running) == [small if passes else large]


def test_another_tenants_request_passes_whatever_max_delay_is():
    fleet = Fleet(LONG, router={"maxDelay": "2s"})
    running, _ = fleet.ask(900, tenant="flood"), fleet.ask(900, tenant="flood")
    fleet.wait(5)
    other = fleet.ask(900, tenant="quiet")
    assert fleet.end(running) == [other]


@given(
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(1, 5000), st.integers(1, 20_000), st.booleans()), max_size=60
    )
)
def test_no_request_is_passed_by_one_that_came_more_than_max_delay_later(steps):
    fleet, bookings = Fleet(SHORT, LONG, slots=4, router={"maxDelay": "2s"}, kv_tokens=30_000), []
    for pause, predicted, prompt_tokens, one_ends in steps:
        fleet.wait(pause)
        bookings.append(fleet.ask(predicted, prompt_tokens))
        if one_ends and fleet.scheduler.running:
            fleet.end(next(iter(fleet.scheduler.running)))
        started = [booking.ticket.arrival for booking in bookings if not waits(booking)]
        assert all(max(started) - booking.ticket.arrival <= 2 for booking in fleet.scheduler.queue)


def test_a_predictor_that_knows_nothing_gives_first_come_first_served():
    fleet, rng = Fleet(LONG), random.Random(0)
    for _ in range(600):
        booking = fleet.ask(rng.choice([5, 900]))
        fleet.wait(1)
        fleet.end(booking, tokens=rng.choice([5, 900]))
    running, long = fleet.ask(5), fleet.ask(900)
    fleet.wait(0.05)
    short = fleet.ask(5)
    assert fleet.order(running) == [long, short]


def test_the_reserve_is_kept_only_while_short_requests_arrive():
    fleet = Fleet(SHORT, LONG, slots=4)
    fleet.end(fleet.ask(20))
    longs = [fleet.ask(900) for _ in range(8)]
    assert [waits(booking) for booking in longs].count(True) == 1
    short = fleet.ask(20)
    assert GRANTED[short].pool == SHORT
    fleet.end(short)
    assert fleet.wait(3) == longs[-1:]
    quiet = Fleet(SHORT, LONG, slots=4)
    assert not any(waits(quiet.ask(900)) for _ in range(8))


def test_placement_counts_tokens_and_not_requests():
    fleet = Fleet(MEDIUM, MEDIUM, slots=8)
    heavy = GRANTED[fleet.ask(100, prompt_tokens=5000)]
    assert heavy not in [GRANTED[fleet.ask(100)] for _ in range(4)]


def test_a_request_waits_for_kv_room_and_a_smaller_one_need_not():
    fleet = Fleet(MEDIUM, slots=8, kv_tokens=10_000)
    first, second, small = fleet.ask(100, 6000), fleet.ask(100, 6000), fleet.ask(100)
    assert (waits(second), waits(small)) == (True, False)
    assert fleet.end(first) == [second]


def test_an_engine_with_a_queue_of_its_own_gets_no_more_until_it_clears():
    fleet = Fleet(MEDIUM, slots=8)
    for _ in range(4):
        fleet.ask(100)
    fleet.scheduler.roster.report("0", Report(2), 0.5)
    assert not waits(fleet.ask(100))  # one report may be a passing prefill
    fleet.scheduler.roster.report("0", Report(3), 1)
    held = fleet.ask(100)
    assert waits(held)
    for second in (2, 3):
        fleet.scheduler.roster.report("0", Report(0), second)
    assert fleet.wait(3) == [held]


def test_a_queue_in_an_engine_that_is_prefilling_lowers_no_limit():
    fleet = Fleet(MEDIUM, slots=8)
    fleet.prefills_last = True
    fleet.ask(100, 100_000)
    for second in range(3):
        fleet.scheduler.roster.report("0", Report(1), second)
    assert fleet.replicas[0].limit == 8


def test_requests_wait_in_the_router_behind_a_prefill_and_the_smaller_then_goes_first():
    fleet = Fleet(MEDIUM, slots=8)
    fleet.prefills_last = True
    first, large, small = fleet.ask(100, 30_000), fleet.ask(100, 30_000), fleet.ask(100)
    assert fleet.wait(0.3) == []
    fleet.scheduler.prefilled(first, fleet.now)
    assert fleet.wait(0) == [small, large]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_first_token_that_does_not_show_holds_nobody_back_for_longer_than_its_prefill(streamed):
    fleet = Fleet(MEDIUM, slots=8)
    fleet.prefills_last = True
    fleet.ask(100, 30_000, streamed=streamed)
    small = fleet.ask(100)
    assert fleet.wait(5) == [small]


@pytest.mark.parametrize(("priority", "is_held"), [(0, True), (-1, False)])
def test_a_large_prompt_waits_for_a_while_beside_many_small_requests_unless_it_outranks_them(
    priority, is_held
):
    fleet = Fleet(MEDIUM, slots=64)
    for _ in range(20):
        fleet.ask(70)
    large = fleet.ask(100, 20_000, priority=priority)
    assert waits(large) == is_held
    assert not waits(fleet.ask(70))
    fleet.wait(6)
    assert not waits(large)


def test_a_large_prompt_is_not_held_past_an_objective_for_first_tokens():
    fleet = Fleet(MEDIUM, slots=64, objective={"preset": "chat"})
    for _ in range(30):
        fleet.ask(70)
    large = fleet.ask(100, 12_000)
    assert waits(large)
    fleet.wait(0.5)
    assert not waits(large)


def test_a_large_prompt_goes_beside_long_answers_and_not_beside_fewer_short_ones():
    fleet = Fleet(MEDIUM, MEDIUM, slots=8)
    for url, predicted, count in (("0", 3000, 4), ("1", 70, 2)):
        for _ in range(count):
            fleet.ask(predicted, avoid=tuple({"0", "1"} - {url}))
    assert GRANTED[fleet.ask(100, 20_000)].name == "0"


def test_where_more_answers_cost_nothing_the_fewest_in_flight_wins():
    fleet = Fleet(MEDIUM, MEDIUM, MEDIUM, slots=8)
    fleet.scheduler.costs.timings[MEDIUM] = Timing(0.01, 0, 0, 0, 0, 0)
    for predicted in (70, 400, 100) * 3:
        fleet.ask(predicted)
    assert [replica.in_flight for replica in fleet.replicas] == [3, 3, 3]


def test_tenants_share_gpu_time_and_not_requests():
    fleet = Fleet(MEDIUM)
    running = fleet.ask(100)
    for _ in range(30):
        fleet.ask(100, 60_000, tenant="heavy")
        fleet.ask(100, 10, tenant="light")
    served = [booking.ticket.tenant for booking in fleet.order(running, 20)]
    assert 1 <= served[:12].count("heavy") <= 4


def test_a_light_tenant_goes_ahead_of_a_flood_even_just_after_a_large_request():
    fleet = Fleet(MEDIUM)
    running, *_ = [fleet.ask(100, tenant="flood") for _ in range(60)]
    for _ in range(30):
        fleet.wait(1)
        [running] = fleet.end(running)
    for predicted in (500, 100, 100):
        light = fleet.ask(predicted, tenant="light")
        fleet.wait(5)
        [running] = fleet.end(running)
        assert running is light


def test_a_higher_prioritys_traffic_does_not_upset_the_shares_below_it():
    fleet, served = Fleet(MEDIUM), []
    running = fleet.ask(100)
    for _ in range(20):
        fleet.ask(100, 60_000, tenant="heavy", priority=1)
        fleet.ask(100, 10, tenant="light", priority=1)
    for _ in range(12):
        fleet.ask(100, 100_000, tenant="top")
        for _ in range(2):
            fleet.wait(20)
            [running] = fleet.end(running)
        served.append(running.ticket.tenant)
    assert 1 <= served.count("heavy") <= 4


def test_a_tenant_does_not_pay_for_a_huge_prompt_that_the_engine_refused_at_once():
    fleet = Fleet(MEDIUM)
    refused = fleet.ask(100, 1_000_000, tenant="unlucky")
    for tenant in ["unlucky", "other"] * 5:
        fleet.ask(100, tenant=tenant)
    served = fleet.end(refused)
    served += fleet.order(served[0], 20)
    assert [booking.ticket.tenant for booking in served[:4]].count("unlucky") == 2


def test_many_tenants_whose_requests_can_run_nowhere_hide_nobody():
    fleet = Fleet(SHORT)
    for tenant in range(100):
        fleet.ask(5, tenant=str(tenant)).target = Target("gone") if tenant else TARGET
    fleet.end(next(iter(fleet.scheduler.running)))
    small = fleet.ask(5, tenant="last")
    fleet.wait(0.2)
    assert not waits(small)


def test_an_overdue_request_is_not_hidden_behind_a_later_one_of_its_size():
    fleet = Fleet(MEDIUM, slots=8, kv_tokens=21_000)
    fleet.ask(100, 12_000)
    overdue = fleet.ask(500, 12_000)
    fleet.wait(3)
    later = fleet.ask(65, 12_000)
    assert later.due < overdue.due
    assert not waits(fleet.ask(100))  # small requests may take the KV until one is overdue
    assert fleet.wait(7.5) == [later]
    assert waits(fleet.ask(100))


def test_one_wild_hint_and_a_replica_that_came_back_teach_nothing_false():
    fleet = Fleet(LONG, slots=8)
    for predicted in [600] * 20 + [1_000_000]:
        booking = fleet.ask(predicted)
        fleet.wait(6)
        fleet.end(booking, 600)
    carried = [fleet.ask(600) for _ in range(8)]
    fleet.wait(5.9)
    fleet.scheduler.roster.add(Replica("0", LONG, 8, SERVES), fleet.now)
    fleet.wait(0.1)
    for booking in carried:
        fleet.end(booking, 600)
    assert fleet.scheduler.costs.expected_tokens(600) > 400
    assert fleet.scheduler.costs.timings[LONG].step_s(8, 2500) == pytest.approx(0.01, rel=0.1)


def test_a_request_runs_only_where_its_target_is_served():
    fleet = Fleet(LONG)
    fleet.scheduler.roster.add(Replica("other", SHORT, 1, frozenset([Target("other")])), 0)
    assert GRANTED[fleet.ask(5)].name == "0"
    assert waits(fleet.ask(5))


def test_a_large_fleet_still_finds_a_cache_and_spreads_its_load():
    fleet, opening = Fleet(*[MEDIUM] * 100, slots=8), "earlier turns " * 5000
    first = fleet.ask(100, 17_500, prefix=prefix(opening))
    fleet.end(first)
    for _ in range(300):
        fleet.ask(100)
    assert max(replica.in_flight for replica in fleet.replicas) <= 4
    assert GRANTED[fleet.ask(100, 17_600, prefix=prefix(opening, "more"))] is GRANTED[first]


def test_a_session_stays_with_its_cache_until_the_engine_says_that_it_caches_nothing():
    fleet, opening = Fleet(MEDIUM, MEDIUM, slots=64), "earlier turns " * 5000
    first = fleet.ask(100, 17_500, prefix=prefix(opening))
    fleet.end(first)
    for _ in range(6):
        fleet.ask(400, 5000, avoid=tuple({"0", "1"} - {GRANTED[first].name}))
    used = []
    for _ in range(60):
        used.append(turn := fleet.ask(100, 17_500, prefix=prefix(opening)))
        fleet.wait(10)
        fleet.scheduler.finish(turn, fleet.now)
        GRANTED[turn].take_cache_report(turn, 0.0)
    assert GRANTED[used[0]] is GRANTED[first]
    assert GRANTED[used[-1]] is not GRANTED[first]


def prefix(*turns):
    return read_prompt(chat("".join(turns)), chat=True).prefix


def test_a_conversation_finds_its_cache_in_another_pool():
    fleet, opening = Fleet(SHORT, MEDIUM, LONG, slots=8), "earlier turns " * 500
    first = fleet.ask(900, 1750, prefix=prefix(opening))
    fleet.end(first)
    assert GRANTED[fleet.ask(5, 1800, prefix=prefix(opening, "and a short question"))] is GRANTED[first]
    assert GRANTED[fleet.ask(5, 1800, prefix=prefix("another ", opening))].pool == SHORT


def test_a_shared_system_prompt_spills_over_before_its_replica_is_full():
    fleet = Fleet(MEDIUM, MEDIUM, slots=256)
    fleet.end(fleet.ask(100, 15_100, prefix=prefix("rules " * 10_000)))
    fleet.wait(30)
    used = [GRANTED[fleet.ask(100, 15_100, prefix=prefix("rules " * 10_000, str(n)))] for n in range(60)]
    assert len(set(used[:3])) == 1
    assert min(map(used.count, fleet.replicas)) > 15


def test_a_very_long_prompt_prefers_any_pool_to_the_short_one():
    fleet = Fleet(SHORT, LONG)
    assert [GRANTED[fleet.ask(5, 20_000)].pool for _ in range(2)] == [LONG, SHORT]


def test_a_pool_with_a_small_context_takes_only_what_fits():
    fleet = Fleet(SHORT, context_tokens=1000)
    fleet.scheduler.roster.add(Replica("big", LONG, 1, SERVES), 0)
    assert GRANTED[fleet.ask(5, 2000)].pool == LONG
    assert waits(fleet.ask(5, 2000))


def test_a_new_replica_is_given_its_slots_gradually():
    fleet = Fleet(LONG, slots=8, ramp_from=0)
    assert sum(not waits(fleet.ask(900)) for _ in range(8)) == 1
    assert [len(fleet.wait(RAMP_S / 2)) for _ in range(2)] == [3, 4]


def test_a_worker_in_the_routers_zone_is_preferred_but_not_waited_for():
    fleet = Fleet(LONG, zone="far")
    fleet.scheduler.roster.add(Replica("near", LONG, 2, SERVES, "here"), 0)
    assert [GRANTED[fleet.ask(900, zone="here")].zone for _ in range(3)] == ["here", "here", "far"]


@pytest.mark.parametrize(("policy", "counts"), [("round-robin", [1, 3]), ("least-loaded", [2, 2])])
def test_the_plain_policies_ignore_pools_and_hold_nothing_back(policy, counts):
    fleet = Fleet(SHORT, LONG, router={"policy": policy})
    bookings = [fleet.ask(5) for _ in range(4)]
    for booking in [booking for booking in bookings if GRANTED[booking].pool == SHORT]:
        fleet.end(booking)
    fleet.ask(5), fleet.ask(5)
    assert [replica.in_flight for replica in fleet.replicas] == counts


class Anything(RuleBasedStateMachine):
    """Arrivals, endings, cancels and fleet changes in any order."""

    def __init__(self):
        super().__init__()
        self.fleet, self.open = Fleet(SHORT, LONG, slots=3), []
        self.scheduler = self.fleet.scheduler
        self.fleet.prefills_last = True

    @rule(
        predicted=st.sampled_from([3, 200, 900]),
        prompt=st.sampled_from([9, 9000]),
        priority=st.integers(0, 1),
    )
    def arrive(self, predicted, prompt, priority):
        self.open.append(self.fleet.ask(predicted, prompt, priority=priority, prefix=[(predicted, 8)]))

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 99), tokens=st.integers(0, 50))
    def end_or_cancel(self, which, tokens):
        self.fleet.end(self.open.pop(which % len(self.open)), tokens)

    @precondition(lambda self: self.scheduler.running)
    @rule()
    def first_token(self):
        self.scheduler.prefilled(next(iter(self.scheduler.running)), self.fleet.now)

    @rule(url=st.sampled_from("012"), joins=st.booleans())
    def change_fleet(self, url, joins):
        if joins:
            self.scheduler.roster.add(
                Replica(url, (SHORT, LONG, MEDIUM)[int(url)], 3, SERVES), self.fleet.now
            )
        else:
            self.scheduler.roster.remove(url)
        self.fleet.wait(0)

    @rule(seconds=st.sampled_from([0.1, 3, 11]))
    def time_passes(self, seconds):
        self.fleet.wait(seconds)

    @invariant()
    def each_request_is_in_one_place_and_the_counts_agree(self):
        assert sorted(map(id, [*self.scheduler.queue, *self.scheduler.running])) == sorted(map(id, self.open))
        for replica in self.scheduler.replicas.values():
            here = [booking for booking, at in self.scheduler.running.items() if at is replica]
            assert replica.in_flight == len(here) <= replica.slots
            assert replica.kv_charged == sum(t.kv_tokens - 8 for t in here) + 8 * len(
                {t.ticket.predicted for t in here}
            )
            assert replica.weight == pytest.approx(sum(booking.weight for booking in here))
            assert replica.meter.prefills.keys() <= set(here)

    @invariant()
    def no_slot_stands_idle_before_an_overdue_request_unless_prefills_are_running(self):
        self.fleet.wait(0)
        if any(self.fleet.now - booking.ticket.arrival >= 10 for booking in self.scheduler.queue):
            for replica in self.scheduler.replicas.values():
                assert replica.in_flight == replica.slots or replica.meter.prefill_until > self.fleet.now


TestAnything = Anything.TestCase
TestAnything.settings = settings(max_examples=60, stateful_step_count=80)
