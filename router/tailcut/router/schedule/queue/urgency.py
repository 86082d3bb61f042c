"""How requests with different objectives share one queue. Where all have one objective, this has no effect.

Objectives fall into classes by how soon they want a first token. Within a priority, a tighter class goes
first, whichever tenants the requests belong to. Each model is looked at by itself.

A flood of tight requests must not starve the others. So looser ones are owed a part of the GPU time, and
while they have had less, a new one is treated as one of the tightest.

An objective is no deadline, so in a burst a request that misses it is only late. But if tight requests take
a real part of a fleet that stays overloaded, the looser ones would all be late. Those that can no longer meet
their objective are then refused, which lets the rest meet it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tailcut.core.goal import Goal
from tailcut.core.target import Target
from tailcut.router.schedule.booking import Booking

_IN_USE_FOR_S = 60.0
"""An objective counts as in use for this long after a request had it."""
_OWED_SHARE = 0.1
"""Of the GPU time that the tightest class gets. It is small, so that class keeps nearly all the fleet."""
_MOST_OWED_S = 2.0
"""No more is saved up, or a burst of looser requests could pass all at once."""
_LASTING_S = 30.0
"""An overload has lasted once looser requests have been overdue for this long with no break."""
_REAL_SHARE = 0.1
"""Unless the tightest class has had this share of the GPU time meanwhile, it is not what they wait for."""
_LEAST_PATIENCE_S = 5.0
"""No request is overdue sooner than this, however tight its objective. A break is a time as long with none
overdue."""
_OVERDUE_SHARE = 0.8
"""Of the time that it has to spare. The rest is left for its prefill, and for the prompts ahead of it."""


def _class_of(patience_s: float) -> int:
    """Each class spans a factor of 1.4."""
    return round(2 * math.log2(patience_s))


def overdue_from(booking: Booking) -> float:
    """When it will have given way to tighter requests for too long to meet its own objective."""
    if not booking.spare_s or booking.ticket.requeued:
        return math.inf
    return booking.ticket.arrival + max(_LEAST_PATIENCE_S, _OVERDUE_SHARE * booking.spare_s)


@dataclass
class _Model:
    last_used_at: dict[float, float] = field(default_factory=dict)
    """By the patience of an objective."""
    owed_s: float = 0.0
    tight_work_s: float = 0.0
    all_work_s: float = 0.0
    """These two count what has started, and fade over `_LASTING_S`."""
    started_at: float = 0.0
    overdue_since: float = -math.inf
    overdue_at: float = -math.inf


class Urgency:
    """Follows which objectives are in use, and what each class has been given."""

    def __init__(self, services_goal: Goal) -> None:
        self._services_patience_s = services_goal.patience_s
        self._models: dict[Target, _Model] = defaultdict(_Model)

    def arrived(self, booking: Booking, now: float) -> None:
        """Ranks a booking that has been priced. A delay hurts it less if it has time to spare."""
        goal, model = booking.ticket.goal, self._models[booking.target.base]
        patience_s = goal.patience_s if goal else self._services_patience_s
        in_use = {each: at for each, at in model.last_used_at.items() if at > now - _IN_USE_FOR_S}
        model.last_used_at = in_use
        in_use[patience_s] = now
        booking.urgency = _class_of(patience_s)
        tightest_s = min(in_use)
        if _class_of(max(in_use)) == _class_of(tightest_s):
            return
        booking.tightest_s = tightest_s
        if booking.urgency == _class_of(tightest_s):
            return
        if model.owed_s > 0:
            model.owed_s -= booking.work_s
            booking.urgency = _class_of(tightest_s)
        else:
            booking.spare_s = patience_s - tightest_s
            booking.weight = 1 / (1 / booking.weight + booking.spare_s)

    def started(self, booking: Booking, now: float) -> None:
        if not booking.tightest_s:
            return
        model = self._models[booking.target.base]
        kept, model.started_at = math.exp((model.started_at - now) / _LASTING_S), now
        model.all_work_s = kept * model.all_work_s + booking.work_s
        model.tight_work_s *= kept
        if booking.spare_s:
            model.owed_s = max(-_MOST_OWED_S, model.owed_s - booking.work_s)
        else:
            model.tight_work_s += booking.work_s
            model.owed_s = min(_MOST_OWED_S, model.owed_s + _OWED_SHARE * booking.work_s)

    def note_overdue(self, booking: Booking, now: float) -> bool:
        """Returns whether the request should be refused."""
        model = self._models[booking.target.base]
        if now - model.overdue_at > _LEAST_PATIENCE_S:
            model.overdue_since = now
        model.overdue_at = now
        return now - model.overdue_since >= _LASTING_S and model.tight_work_s > _REAL_SHARE * model.all_work_s
