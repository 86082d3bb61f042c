import pytest

from tailcut.router.request.retry import Budget, Failure, Verdict, decide

UNREACHABLE, BUSY, LEAVING, ERROR, BROKEN, BAD_REQUEST = Failure
ALL_WELL = {"can_restart": True, "has_other_worker": True, "in_budget": True}


@pytest.mark.parametrize(
    ("failures", "facts", "verdict"),
    [
        ([ERROR], {}, Verdict.RETRY),
        ([BAD_REQUEST], {"can_restart": False}, Verdict.GIVE_UP),
        ([BROKEN], {"can_restart": False}, Verdict.CANNOT_CONTINUE),
        ([BROKEN, ERROR], {}, Verdict.HARMFUL),
        ([BROKEN, BUSY, LEAVING, UNREACHABLE, BUSY, BUSY], {}, Verdict.RETRY),
        ([LEAVING] * 6, {}, Verdict.GIVE_UP),
        ([BUSY], {"has_other_worker": False}, Verdict.GIVE_UP),
        ([BROKEN], {"has_other_worker": False}, Verdict.RETRY),
        ([BROKEN], {"in_budget": False}, Verdict.GIVE_UP),
    ],
)
def test_what_follows_a_failure(failures, facts, verdict):
    assert decide(failures, **ALL_WELL | facts) is verdict


def test_errors_share_a_budget_that_refills_from_requests_only():
    budget = Budget(slots_per_replica=8)
    for _ in range(10):
        budget.spend(ERROR)
    assert [budget.allows(failure) for failure in (BUSY, BROKEN, UNREACHABLE)] == [False, True, True]
    for _ in range(11):
        budget.earn()
    assert budget.allows(ERROR)
