"""Whether a request met its objective, and each tenant's recent share that did."""

import math

from tailcut.core.endings import CUT_BY_THE_CLIENT, Ending
from tailcut.core.goal import Goal
from tailcut.core.timeline import Timeline

_FAILED_BY_THE_SERVICE = (
    Ending.QUEUE_FULL,
    Ending.SHED,
    Ending.UNAVAILABLE,
    Ending.WORKER_FAILED,
    Ending.INTERNAL,
)
_MEMORY_S = 300.0
_FORGOTTEN_BELOW = 0.05
"""In requests. A tenant with one request is then remembered for a quarter of an hour."""


def is_on_time(timeline: Timeline, ending: Ending, goal: Goal) -> bool | None:
    """None where the request says nothing of that: it was refused for a fault of its own, or its client left
    while it could still have been on time."""
    if ending is not Ending.COMPLETED and ending not in CUT_BY_THE_CLIENT:
        return False if ending in _FAILED_BY_THE_SERVICE else None
    times = timeline.timings_ms
    total_ms = (times["total"] or 0) - (times["send"] or 0)
    measured_ms = (times["queue"] or 0) + (times["engine_queue"] or 0)
    if goal.measure == "total":
        measured_ms = total_ms
    elif goal.measure == "first_token":
        # An unstreamed answer may show no first token, and its wait is then all that is known.
        measured_ms = times["first_token"] or measured_ms
    if measured_ms > 1000 * goal.within_s or total_ms > 1000 * goal.total_s:
        return False
    steps = (timeline.output_tokens or 0) // timeline.choices - 1
    if steps > 0 and (times["decode"] or 0) > 1000 * steps * goal.token_s:
        return False
    return True if ending is Ending.COMPLETED else None


class Punctuality:
    """Counts that fade over about five minutes, for a service's status."""

    def __init__(self) -> None:
        self.tenants: dict[str, tuple[float, float]] = {}
        """The requests that were on time, and those that were late."""

    def count(self, tenant: str, *, on_time: bool) -> None:
        met, missed = self.tenants.get(tenant, (0.0, 0.0))
        self.tenants[tenant] = met + on_time, missed + (not on_time)

    def fade(self, span_s: float) -> None:
        kept = math.exp(-span_s / _MEMORY_S)
        self.tenants = {
            tenant: (kept * met, kept * missed)
            for tenant, (met, missed) in self.tenants.items()
            if met + missed > _FORGOTTEN_BELOW
        }
