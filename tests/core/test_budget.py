from hypothesis import given
from hypothesis import strategies as st

from tailcut.core.scaling.budget import Claim, shares


def having(gpus, need, priority=0, least=0):
    return Claim(priority, least, need, gpus, gpus)


def test_an_idle_service_gives_up_only_what_another_needs_and_the_other_waits_until_it_is_free():
    assert shares(8, {"idle": having(5, 0), "busy": having(3, 6)}) == {"idle": 2, "busy": 3}
    assert shares(8, {"idle": having(2, 0), "busy": having(3, 6)}) == {"idle": 2, "busy": 6}


def test_priority_goes_first_but_a_minimum_and_a_first_replica_go_before_it():
    claims = {"top": having(8, 9, priority=-1), "kept": having(2, 2, least=2), "woken": having(0, 3)}
    assert shares(10, claims) == {"top": 7, "kept": 2, "woken": 0}
    assert shares(10, claims | {"top": having(7, 9, priority=-1)}) == {"top": 7, "kept": 2, "woken": 1}


def test_like_needs_move_nothing():
    assert shares(9, {"a": having(5, 6), "b": having(4, 7)}) == {"a": 5, "b": 4}


def test_a_service_near_saturation_goes_before_one_whose_need_is_mostly_headroom():
    steady = Claim(0, 0, need=6, wanted=4, held=4, demand=4)
    bursty = Claim(0, 0, need=9, wanted=6, held=6, demand=1)
    assert shares(10, {"steady": steady, "bursty": bursty}) == {"steady": 4, "bursty": 5}


counts = st.integers(0, 9)


@given(st.integers(1, 20), st.lists(st.builds(having, counts, counts, st.integers(-1, 1)), max_size=4))
def test_shares_never_exceed_the_budget(budget, claims):
    assert sum(shares(budget, dict(enumerate(claims))).values()) <= budget
