"""A new operator reads old routers' statistics."""

import json

import msgspec
import pytest
from commands import FIXTURES

from tailcut.core.stats import PoolStats, RouterStats

RELEASED = (FIXTURES / "stats-v1.json").read_bytes()
RELEASED_FIGURES = json.loads(RELEASED)["pools"]["short"].keys()


def test_a_released_routers_report_is_read_and_figures_added_since_are_unknown():
    pool = msgspec.json.decode(RELEASED, type=RouterStats).pools["short"]
    added = set(PoolStats.__struct_fields__) - RELEASED_FIGURES
    assert pool.requests == 3
    assert {name: getattr(pool, name) for name in added} == dict.fromkeys(added)


@pytest.mark.parametrize("figure", RELEASED_FIGURES)
def test_a_report_that_lacks_a_figure_is_refused_rather_than_read_as_zero(figure):
    report = json.loads(RELEASED)
    del report["pools"]["short"][figure]
    with pytest.raises(msgspec.ValidationError, match=figure):
        msgspec.json.decode(json.dumps(report), type=RouterStats)
