"""Requests with different objectives, from the key to the replica."""

import pytest
from fakefleet import GRANTED, SHORT, TARGET, Fleet, waits

from tailcut.core.endings import RequestError
from tailcut.core.errors import InputError
from tailcut.core.files.keys import Key, parse_keys
from tailcut.core.goal import NO_BOUND_S, Goal
from tailcut.core.spec.objective import Objective
from tailcut.router.admit.goals import FIRST_TOKEN_HEADER, TOKEN_HEADER, goal_for
from tailcut.router.schedule.refusal import Refusal

SERVICES = Goal("queue_wait", 0.25)
TIGHT, LOOSE = Goal("first_token", 1), Goal("first_token", 10)
CHAT = {"preset": "chat"}


@pytest.mark.parametrize(
    ("objective", "headers", "goal"),
    [
        (None, {FIRST_TOKEN_HEADER: "300", TOKEN_HEADER: "52.5"}, Goal("first_token", 0.3, 0.05)),
        (None, {FIRST_TOKEN_HEADER: "0"}, None),
        ({}, {}, None),
        ({}, {FIRST_TOKEN_HEADER: "300", TOKEN_HEADER: "50"}, None),
        (CHAT, {}, TIGHT),
        (CHAT, {FIRST_TOKEN_HEADER: "300"}, TIGHT),
        (CHAT, {FIRST_TOKEN_HEADER: "10000"}, LOOSE),
        ({"timePerOutputToken": "30ms"}, {TOKEN_HEADER: "20"}, Goal("queue_wait", 0.25, 0.03)),
        ({"timePerOutputToken": "30ms"}, {TOKEN_HEADER: "80"}, Goal("queue_wait", 0.25, 0.08, NO_BOUND_S)),
    ],
)
def test_a_header_loosens_a_keys_objective_and_tightens_only_where_there_is_no_key(objective, headers, goal):
    key = (
        None
        if objective is None
        else Key.model_validate({"key": "a" * 8, "tenant": "t", "objective": objective})
    )
    assert goal_for(key, headers, SERVICES) == goal


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf", ""])
def test_a_header_that_is_no_time_is_refused_by_name(value):
    with pytest.raises(RequestError, match=FIRST_TOKEN_HEADER):
        goal_for(None, {FIRST_TOKEN_HEADER: value}, SERVICES)


@pytest.mark.parametrize(
    ("objective", "said"),
    [
        ("{firstTokenP95: 10}", "firstTokenP95: it must be a duration"),
        ("{preset: chat, queueWaitP95: 1s}", "give preset or queueWaitP95, not both"),
        ("{ttft: 1s}", "an objective has the fields: preset"),
        ("chat", "an objective has the fields: preset"),
    ],
)
def test_a_mistake_in_a_keys_objective_is_named(objective, said):
    with pytest.raises(InputError, match=said):
        parse_keys(f"keys: [{{key: secret-of-a, tenant: a, objective: {objective}}}]", "keys.yaml")


def test_a_tighter_objective_passes_other_tenants_but_not_a_higher_priority():
    fleet = Fleet(SHORT)
    running = fleet.ask(5, goal=LOOSE)
    loose, usual = fleet.ask(5, goal=LOOSE, tenant="a"), fleet.ask(5, tenant="b")
    tight = [fleet.ask(50, goal=TIGHT, tenant="c") for _ in range(2)]
    urgent = fleet.ask(5, goal=LOOSE, priority=-1)
    assert fleet.order(running) == [urgent, *tight, usual, loose]


def test_a_flood_of_tight_requests_leaves_the_others_a_part():
    fleet = Fleet(SHORT)
    running, served = fleet.ask(5, goal=TIGHT), []
    for _ in range(200):
        for goal, tenant in ((TIGHT, "flood"), (TIGHT, "flood"), (LOOSE, "other")):
            fleet.ask(5, goal=goal, tenant=tenant)
        [running] = fleet.end(running, tokens=5)
        served.append(running.ticket.tenant)
    assert 10 < served.count("other") < 30


def test_a_full_queue_drops_a_loose_request_for_a_tight_one():
    fleet = Fleet(SHORT, router={"maxQueue": 1})
    fleet.ask(5, goal=LOOSE)
    loose, tight = fleet.ask(5, goal=LOOSE), fleet.ask(5, goal=TIGHT)
    assert fleet.scheduler.refusal_on_arrival(tight, 0) == (loose, Refusal.FULL)


@pytest.mark.parametrize(("tight_tokens", "sheds"), [(60, True), (1, False), (0, False)])
def test_loose_requests_are_shed_only_in_a_lasting_overload_that_tight_ones_have_a_part_in(
    tight_tokens, sheds
):
    fleet, refused = Fleet(SHORT), {}
    running = fleet.ask(60, goal=LOOSE)
    for second in range(1, 60):
        for _ in range(4):
            fleet.ask(60, goal=LOOSE)
        if tight_tokens:
            fleet.ask(tight_tokens, goal=TIGHT)
        for _ in range(2):
            [running] = fleet.end(running)
        fleet.wait(1)
        for booking, refusal in fleet.scheduler.expired(fleet.now):
            refused.setdefault((booking.ticket.goal, refusal), second)
            fleet.scheduler.finish(booking, fleet.now)
    assert refused == ({(LOOSE, Refusal.GAVE_WAY): pytest.approx(38, abs=5)} if sheds else {})


def busy_with_tight_requests(*pools, count=40, **settings):
    fleet = Fleet(*pools, **settings)
    fleet.end(fleet.ask(5, goal=LOOSE))
    for _ in range(count):
        fleet.end(fleet.ask(5, 10_000, goal=TIGHT))
    fleet.scheduler._urgency._models[TARGET].owed_s = -1
    return fleet


def test_long_loose_prompts_leave_a_replica_clear_for_tight_requests():
    fleet = busy_with_tight_requests(SHORT, SHORT, slots=64)
    fleet.prefills_last = True
    first, second = (fleet.ask(5, 100_000, goal=LOOSE) for _ in range(2))
    tight = fleet.ask(5, goal=TIGHT)
    assert (waits(second), GRANTED[tight] is GRANTED[first]) == (True, False)


def test_a_trickle_of_tight_requests_keeps_no_replica_idle():
    fleet = busy_with_tight_requests(SHORT, SHORT, count=1, slots=64)
    fleet.prefills_last = True
    assert not any(waits(fleet.ask(5, 100_000, goal=LOOSE)) for _ in range(2))


def test_a_key_keeps_the_services_pace_unless_it_is_looser():
    services = Goal("queue_wait", 0.25, 0.03, 20)
    tighter, looser = (Objective(preset=preset).goal(services) for preset in ("chat", "batch"))
    assert (tighter, looser) == (Goal("first_token", 1, 0.03, 20), Goal("queue_wait", 60))


def test_loose_requests_leave_slots_free_while_tight_ones_are_arriving():
    fleet = busy_with_tight_requests(SHORT, slots=10)
    assert sum(not waits(fleet.ask(5, goal=LOOSE)) for _ in range(10)) == 8
    assert not waits(fleet.ask(5, goal=TIGHT))
