"""Replicas of one pool that differ in speed."""

from collections import Counter

import pytest
from fakefleet import GRANTED, MEDIUM, Fleet

TOKENS = 100
TOKEN_S = 0.005


def serve(fleet, times_slower, requests):
    """One request at a time. Returns how many each replica was given."""
    given = Counter()
    for _ in range(requests):
        booking = fleet.ask(TOKENS)
        number = int(GRANTED[booking].name)
        given[number] += 1
        fleet.wait(TOKENS * TOKEN_S * times_slower[number])
        fleet.end(booking, TOKENS)
        fleet.scheduler.each_second(1, fleet.now)
    return [given[number] for number in range(len(times_slower))]


def keep_all_busy(fleet, times_slower, rounds):
    """Each round, every replica serves one request."""
    for _ in range(rounds):
        began = fleet.now
        bookings = [fleet.scheduler.resume(fleet.ticket(TOKENS), each.name, began) for each in fleet.replicas]
        for booking in bookings:
            booking.seen_from_start = True
            fleet.scheduler.prefilled(booking, began)
        for times, booking in sorted(zip(times_slower, bookings, strict=True), key=lambda pair: pair[0]):
            fleet.now = began + TOKENS * TOKEN_S * times
            fleet.end(booking, TOKENS)
        fleet.scheduler.each_second(1, fleet.now)


@pytest.mark.parametrize("times_slower", [(3, 1), (1, 3), (3, 3, 1), (2, 1)])
def test_at_light_load_the_fast_replica_gets_nearly_every_request(times_slower):
    fleet = Fleet(*[MEDIUM] * len(times_slower), slots=8)
    assert serve(fleet, times_slower, 45)[times_slower.index(1)] >= 38


def test_replicas_that_differ_a_little_are_treated_alike():
    fleet = Fleet(MEDIUM, MEDIUM, MEDIUM, slots=8)
    keep_all_busy(fleet, (1, 1.1, 1.2), 10)
    assert [replica.slowness for replica in fleet.replicas] == [1, 1, 1]


def test_a_pools_timing_is_that_of_its_average_replica_so_the_autoscaler_counts_it_right():
    fleet = Fleet(MEDIUM, MEDIUM, MEDIUM, slots=8)
    keep_all_busy(fleet, (1, 3, 3), 100)
    assert [replica.slowness for replica in fleet.replicas] == pytest.approx([0.56, 1.67, 1.67], abs=0.01)
    assert fleet.scheduler.costs.timings[MEDIUM].step_s(1, TOKENS) == pytest.approx(1.8 * TOKEN_S, rel=0.1)


def test_a_slow_replica_that_gets_no_work_is_tried_again_and_seen_to_have_recovered():
    fleet = Fleet(MEDIUM, MEDIUM, slots=8)
    serve(fleet, (3, 1), 20)
    assert serve(fleet, (1, 1), 20) == [0, 20]
    serve(fleet, (1, 1), 60)
    assert [replica.slowness for replica in fleet.replicas] == [1, 1]


def test_a_replica_that_is_ten_times_slower_gets_one_slot_until_it_keeps_pace_again():
    fleet = Fleet(MEDIUM, MEDIUM, MEDIUM, slots=8)
    keep_all_busy(fleet, (1, 1, 10), 4)
    assert [replica.limit for replica in fleet.replicas] == [8, 8, 1]
    keep_all_busy(fleet, (1, 1, 1), 1)
    assert [replica.limit for replica in fleet.replicas] == [8, 8, 8]
