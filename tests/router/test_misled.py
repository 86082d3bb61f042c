"""The router against least-loaded, while events make what it has learned untrue."""

import pytest
from benchmarks.simulated.misled import counts_of


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("event", "engine"),
    [
        slow("tokens come 50 at a time", "prompts in parallel"),
        ("a direct caller fills the KV", "roofline, padded"),
        ("one of two pauses for 18 s; then 80 with a deadline", "prompts in parallel"),
        slow("the same, as one unstreamed reply", "additive"),
        slow("255 of a request's 256 prompts end at once", "additive, no metrics"),
        slow("unstreamed; GPUs 3 times as fast, answers longer", "additive"),
        slow("GPUs 3 times as fast, prompts 60 times as long", "prompts in parallel"),
        slow("one of two is 10 times slower for 40 s", "prompts in parallel"),
        slow("the same, each in a pool of its own", "prompts in parallel"),
    ],
)
def test_it_soon_answers_as_many_as_least_loaded_and_refuses_none(event, engine):
    ours, theirs = (counts_of(event, engine, policy) for policy in ("tailcut", "least-loaded"))
    assert ours.then >= 0.95 * theirs.then > 0
    assert ours.refused == 0
