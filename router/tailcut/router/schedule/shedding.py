"""Which waiting requests to refuse: those past the queue's length, and those that cannot start in time."""

import heapq
import itertools
from collections.abc import Iterator
from enum import Enum

from tailcut.router.schedule.costs import Costs
from tailcut.router.schedule.queue import Queue
from tailcut.router.schedule.ticket import Ticket


class Refusal(Enum):
    """Why a request gets no replica. Routers tell each other by these values, so they never change."""

    FULL = "full"
    LATE = "late"
    TIMED_OUT = "timed out"
    OUTAGE = "outage"
    LEAVING = "leaving"
    """Its own router is shutting down, and does not wait for flex work that has not started."""
    TURNED_BACK = "turned back"
    """Its own router has found that it should go elsewhere: to another model or revision."""
    UNKNOWN = "unknown"
    """A newer router gave a reason that this one does not know."""

    @classmethod
    def _missing_(cls, value: object) -> "Refusal":
        return cls.UNKNOWN


class Shedding:
    """Follows the latest time at which each waiting request could usefully start."""

    def __init__(self, queue: Queue, costs: Costs, queue_timeout_s: float) -> None:
        self._queue = queue
        self._costs = costs
        self._timeout_s = queue_timeout_s
        self._limits: list[tuple[float, int, Ticket]] = []
        self._order = itertools.count()

    def watch(self, ticket: Ticket, now: float) -> None:
        """Sets the latest start that leaves time to finish. A prediction claims at most 3/4 of a deadline."""
        ticket.start_by = (now if ticket.requeued else ticket.arrival) + self._timeout_s
        if ticket.deadline_s:
            needed_s = min(self._slot_s(ticket.p90), 0.75 * ticket.deadline_s)
            ticket.start_by = min(ticket.start_by, ticket.arrival + ticket.deadline_s - needed_s)
        if len(self._limits) > 64 + 2 * len(self._queue):
            self._limits = sorted(entry for entry in self._limits if entry[2] in self._queue)
        heapq.heappush(self._limits, (ticket.start_by, next(self._order), ticket))

    def _slot_s(self, predicted: float) -> float:
        costs = self._costs
        return costs.expected_tokens(predicted) * costs.token_s if costs.is_sure else 0.0

    def is_hopeless(self, ticket: Ticket, now: float, slots: int, replicas: int) -> bool:
        """Whether the work that is sure to go first outlasts the time that `ticket` has."""

        def outlasts(predicted: int, work_s: float) -> bool:
            return max(self._slot_s(predicted) / slots, work_s / replicas) > ticket.start_by - now

        if not (
            replicas and self._costs.is_sure and outlasts(self._queue.predicted_tokens, self._queue.work_s)
        ):
            return False
        ahead = [
            other
            for other in self._queue
            if other.priority < ticket.priority
            or (
                other.priority == ticket.priority and other.tenant == ticket.tenant and other.due < ticket.due
            )
        ]
        return outlasts(sum(t.predicted * t.choices for t in ahead), sum(t.work_s for t in ahead))

    def expired(self, now: float) -> Iterator[tuple[Ticket, Refusal]]:
        while self._limits and self._limits[0][0] <= now:
            if (ticket := heapq.heappop(self._limits)[2]) in self._queue:
                yield ticket, Refusal.TIMED_OUT if now - ticket.arrival >= self._timeout_s else Refusal.LATE
