"""What the operator accepts of a router's statistics."""

import msgspec
import pytest

from tailcut.core.stats import PoolStats


@pytest.mark.parametrize("figure", ["requests", "slot_seconds", "waiting_ages", "refused", "offered"])
def test_a_report_that_lacks_a_figure_is_refused_rather_than_read_as_zero(figure):
    report = msgspec.to_builtins(PoolStats.at_start())
    del report[figure]
    with pytest.raises(msgspec.ValidationError, match=figure):
        msgspec.convert(report, PoolStats)
