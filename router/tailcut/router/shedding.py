"""Which waiting requests to refuse: those past the queue's length, and those that cannot start in time."""

import heapq
import itertools
from collections.abc import Iterator

from tailcut.router.queue import Queue
from tailcut.router.ticket import Ticket

FULL, LATE, TIMED_OUT, OUTAGE = "full", "late", "timed out", "outage"
_ANSWERS_TO_ESTIMATE = 20


class Shedding:
    def __init__(self, queue: Queue, queue_timeout_s: float) -> None:
        self._queue, self._timeout_s = queue, queue_timeout_s
        self._limits: list[tuple[float, int, Ticket]] = []
        self._order = itertools.count()
        self._answers = 0
        self._seconds = self._predicted = 0.0

    def served(self, ticket: Ticket, seconds: float) -> None:
        self._answers += 1
        self._seconds = 0.99 * self._seconds + seconds
        self._predicted = 0.99 * self._predicted + ticket.predicted

    def _service_s(self, predicted: float) -> float:
        return predicted * self._seconds / self._predicted if self._answers >= _ANSWERS_TO_ESTIMATE else 0.0

    def watch(self, ticket: Ticket, now: float) -> None:
        """Sets the latest start that leaves time to finish. A prediction claims at most 3/4 of a deadline."""
        ticket.start_by = (now if ticket.admitted else ticket.arrival) + self._timeout_s
        if ticket.deadline_s:
            needed_s = min(self._service_s(ticket.p90), 0.75 * ticket.deadline_s)
            ticket.start_by = min(ticket.start_by, ticket.arrival + ticket.deadline_s - needed_s)
        if len(self._limits) > 64 + 2 * len(self._queue):
            self._limits = sorted(entry for entry in self._limits if entry[2].waiting)
        heapq.heappush(self._limits, (ticket.start_by, next(self._order), ticket))

    def is_hopeless(self, ticket: Ticket, now: float, running: int) -> bool:
        """Whether the work that is sure to go first outlasts the time that `ticket` has."""
        left_s = (ticket.start_by - now) * running
        if not running or self._service_s(self._queue.predicted_tokens) <= left_s:
            return False
        ahead = sum(
            other.predicted * other.width
            for other in self._queue
            if other.priority < ticket.priority
            or (
                other.priority == ticket.priority and other.tenant == ticket.tenant and other.due < ticket.due
            )
        )
        return self._service_s(ahead) > left_s

    def expired(self, now: float) -> Iterator[tuple[Ticket, str]]:
        while self._limits and self._limits[0][0] <= now:
            if (ticket := heapq.heappop(self._limits)[2]).waiting:
                yield ticket, TIMED_OUT if now - ticket.arrival >= self._timeout_s else LATE
