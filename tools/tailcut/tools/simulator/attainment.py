"""Whether a run met its objective: over any part of it, or minute by minute."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailcut.core.spec.objective import Objective
from tailcut.tools.traffic.report import Outcomes


class Figure(NamedTuple):
    """One thing that an objective bounds."""

    name: str
    seconds: float
    bound_s: float

    @property
    def overrun(self) -> float:
        return self.seconds / self.bound_s


def figures(objective: Objective, run: Outcomes, chosen: NDArray[np.int64] | None = None) -> Iterator[Figure]:
    """For the requests with the `chosen` indexes, or for all. The p95 comes first."""
    chosen = np.arange(len(run.total)) if chosen is None else chosen
    measure, bound_s, *_ = objective.goal()
    p95_s = np.quantile(getattr(run, measure)[chosen], 0.95, method="inverted_cdf")
    yield Figure(f"{measure.replace('_', '-')} p95", float(p95_s), bound_s)
    if objective.total_p99:
        p99_s = np.quantile(run.total[chosen], 0.99, method="inverted_cdf")
        yield Figure("total-time p99", float(p99_s), objective.total_s)
    if objective.time_per_output_token:
        done = chosen[np.isfinite(run.total[chosen])]
        answering_s = (run.total[done] - run.first_token[done]).sum()
        token_s = answering_s / max(1, (run.output_tokens[done] - 1).sum())
        yield Figure("mean time per token", float(token_s), objective.token_s)


def minutes_within(
    objective: Objective, run: Outcomes, chosen: NDArray[np.int64] | None = None
) -> list[bool]:
    """For each minute in which any of the `chosen` requests arrived, whether those met the objective."""
    chosen = np.arange(len(run.total)) if chosen is None else chosen
    order = chosen[np.argsort(run.arrival[chosen], kind="stable")]
    minutes = np.split(order, np.flatnonzero(np.diff(run.arrival[order] // 60)) + 1)
    return [all(figure.overrun <= 1 for figure in figures(objective, run, minute)) for minute in minutes]
