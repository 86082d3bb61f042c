"""When the scheduler hands a request off, and what it learns of a link."""

import pytest
from fakefleet import GRANTED, Fleet

from tailcut.router.schedule.booking import Leg
from tailcut.router.schedule.costs.link import Link, Planned, Transfer
from tailcut.router.schedule.costs.timing import PRIOR
from tailcut.router.schedule.ticket import FirstLeg

POOLS = [{"name": "prefill", "role": "prefill"}, {"name": "decode", "role": "decode"}]


def fleet_of(**settings):
    """Its decode replica makes tokens three times as fast, and already runs some answers."""
    fleet = Fleet("prefill", "decode", slots=64, spec={"pools": POOLS}, **settings)
    fleet.scheduler.costs.timings["decode"] = PRIOR._replace(step=PRIOR.step / 3)
    running = [fleet.ask(300) for _ in range(8)]
    assert {GRANTED[each].pool for each in running} == {"decode"}
    fleet.prefills_last = True
    return fleet


def taught(link, s_per_token, now=0.0, transfers=8):
    for key in range(transfers):
        link.send(key, Transfer(10_000, "a", 0, is_seen=True), now)
        link.first_token(key, now := now + 10_000 * s_per_token)
    return now


def test_a_long_prompt_with_a_long_answer_is_computed_narrow_and_answered_wide():
    fleet = fleet_of()
    booking = fleet.ask(800, 8000, may_hand_off=True)
    assert (GRANTED[booking].pool, booking.leg) == ("prefill", Leg.FIRST)
    assert fleet.scheduler.hand_off(booking, FirstLeg(), fleet.now).pool == "decode"
    assert [replica.in_flight for replica in fleet.replicas] == [0, 9]
    assert not fleet.replicas[1].link.planned


@pytest.mark.parametrize(("predicted", "may_hand_off"), [(2, True), (800, False)])
def test_an_answer_too_short_to_gain_or_a_request_that_cannot_be_split_runs_whole(predicted, may_hand_off):
    assert fleet_of().ask(predicted, 8000, may_hand_off=may_hand_off).leg is Leg.WHOLE


def test_nothing_is_handed_over_a_link_that_has_proved_slow_until_that_has_faded():
    fleet = fleet_of()
    fleet.now = taught(fleet.replicas[1].link, 1e-3)
    slow = fleet.ask(800, 8000, may_hand_off=True)
    fleet.end(slow)
    fleet.wait(900)
    assert (slow.leg, fleet.ask(800, 8000, may_hand_off=True).leg) == (Leg.WHOLE, Leg.FIRST)


def test_a_hand_off_does_not_make_a_first_token_miss_its_objective():
    def leg_within(seconds):
        fleet = fleet_of(objective={"firstTokenP95": f"{seconds:.3f}s"})
        return fleet.ask(800, 8000, may_hand_off=True).leg

    alone_s = PRIOR.prefill_s(8000)
    assert (leg_within(alone_s + 0.01), leg_within(alone_s + 1)) == (Leg.WHOLE, Leg.FIRST)


def test_an_answer_stays_when_its_decode_replica_has_gone_or_no_kv_was_kept():
    fleet = fleet_of()
    booking = fleet.ask(800, 8000, may_hand_off=True)
    assert fleet.scheduler.hand_off(booking, FirstLeg(has_kv=False), 0).pool == "prefill"
    fleet.end(booking)
    booking = fleet.ask(800, 8000, may_hand_off=True)
    fleet.scheduler.roster.remove(fleet.replicas[1].name)
    assert (booking.leg, fleet.scheduler.hand_off(booking, FirstLeg(), 0).pool) == (Leg.FIRST, "prefill")


def test_a_first_leg_that_ends_early_is_no_longer_planned_for_the_link():
    fleet = fleet_of()
    booking = fleet.ask(800, 8000, may_hand_off=True)
    assert booking in fleet.replicas[1].link.planned
    fleet.end(booking)
    assert not fleet.replicas[1].link.planned


def test_a_links_speed_is_learned_but_not_from_a_pairs_handshake():
    link = Link()
    now = taught(link, 1.0, transfers=1)
    assert link.s_per_token(now) < 1e-5
    now = taught(link, 1e-4, now)
    assert link.s_per_token(now) == pytest.approx(1e-4, rel=0.1)


def test_an_overdue_transfer_shows_a_slow_link_before_it_has_ended():
    link = Link()
    link.send("stuck", Transfer(10_000, "a", 0, is_seen=True), 0)
    assert link.queue_s(0.01) < 0.1 < 2 < link.queue_s(3)
    assert (link.stalled(20, 19), link.stalled(20, 21)) == ([], ["stuck"])


def test_only_the_planned_transfers_that_are_ready_sooner_are_a_queue():
    link = Link()
    now = taught(link, 1e-4)
    link.planned = {"soon": Planned(now + 1, 10_000), "late": Planned(now + 9, 90_000)}
    assert link.queue_later_s(now + 1.5, now) == pytest.approx(0.5, abs=0.1)


def test_an_unstreamed_transfer_has_arrived_once_the_engine_no_longer_waits_for_it():
    link = Link()
    link.send("quiet", Transfer(1000, "a", 0, is_seen=False), 0)
    link.take_report(1, 25)
    assert link.stalled(20, 25) == ["quiet"]
    link.take_report(0, 26)
    assert link.stalled(20, 26) == []


def test_a_stream_that_is_silent_after_its_kv_has_arrived_does_not_make_the_link_look_slow():
    link = Link()
    now = taught(link, 1e-6)
    link.send("a tool call", Transfer(1000, "a", 0, is_seen=True), now)
    link.take_report(0, now + 2)
    link.first_token("a tool call", now + 30)
    assert link.s_per_token(now + 30) < 1e-5
