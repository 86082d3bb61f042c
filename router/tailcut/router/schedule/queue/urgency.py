"""How requests with different objectives share one queue.

Objectives fall into classes by how soon they want a first token. Within a priority, a tighter class goes
first, whichever tenants the requests belong to. Where all requests have one objective, nothing here has any
effect.

A flood of tight requests must not starve the others. So looser ones are owed a part of the GPU time, and
while they have had less, a new one joins the tightest class.
"""

import math

from tailcut.core.goal import Goal
from tailcut.router.schedule.booking import Booking

_IN_USE_FOR_S = 60.0
"""An objective counts as in use for this long after a request had it."""
_OWED_SHARE = 0.1
"""Of the GPU time that the tightest class gets. It is small, so that class keeps nearly all the fleet."""
_MOST_OWED_S = 2.0
"""No more is saved up, or a burst of looser requests could pass all at once."""


def _class_of(patience_s: float) -> int:
    """Each class spans a factor of 1.4."""
    return round(2 * math.log2(patience_s))


class Urgency:
    """Follows which objectives are in use."""

    def __init__(self, services_goal: Goal) -> None:
        self._services_patience_s = services_goal.patience_s
        self._last_used_at: dict[float, float] = {}
        """By patience."""
        self._owed_s = 0.0

    def _tightest_s(self, now: float) -> float:
        self._last_used_at = {each: at for each, at in self._last_used_at.items() if at > now - _IN_USE_FOR_S}
        return min(self._last_used_at)

    def arrived(self, booking: Booking, now: float) -> None:
        """Ranks a booking that has been priced. A delay hurts it less if it has time to spare."""
        goal = booking.ticket.goal
        patience_s = goal.patience_s if goal else self._services_patience_s
        self._last_used_at[patience_s] = now
        tightest_s = self._tightest_s(now)
        booking.urgency = _class_of(patience_s)
        if _class_of(max(self._last_used_at)) == _class_of(tightest_s):
            return
        booking.tightest_s = tightest_s
        if booking.urgency == _class_of(tightest_s):
            return
        if self._owed_s > 0:
            self._owed_s -= booking.work_s
            booking.urgency = _class_of(tightest_s)
        else:
            booking.spare_s = patience_s - tightest_s
            booking.weight = 1 / (1 / booking.weight + booking.spare_s)

    def started(self, booking: Booking) -> None:
        if booking.spare_s:
            self._owed_s = max(-_MOST_OWED_S, self._owed_s - booking.work_s)
        elif booking.tightest_s:
            self._owed_s = min(_MOST_OWED_S, self._owed_s + _OWED_SHARE * booking.work_s)
