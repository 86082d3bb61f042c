"""Which waiting requests to refuse: those past the queue's length, and those that cannot start in time.

An estimate alone refuses nobody. A request is late only while every replica that could run it is known to be
busy, because its slots are taken or its engine has a queue.
"""

import heapq
import itertools
from enum import Enum

from tailcut.router.schedule.costs import Costs
from tailcut.router.schedule.pools import Pools
from tailcut.router.schedule.queue import Queue
from tailcut.router.schedule.ticket import Ticket

_LOOK_AGAIN_S = 0.25
"""For a request that seems late while a replica may be underused."""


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

    def __init__(self, queue: Queue, pools: Pools, costs: Costs, queue_timeout_s: float) -> None:
        self._pools = pools
        self._queue = queue
        self._costs = costs
        self._timeout_s = queue_timeout_s
        self._limits: list[tuple[float, int, Ticket]] = []
        self._order = itertools.count()

    def _start_by(self, ticket: Ticket) -> float:
        """The latest start that leaves time to finish. A prediction claims at most 3/4 of a deadline."""
        if not ticket.deadline_s:
            return ticket.times_out_at
        needed_s = min(self._slot_s(ticket.p90) * self._costs.confirmed_share, 0.75 * ticket.deadline_s)
        return min(ticket.times_out_at, ticket.arrival + ticket.deadline_s - needed_s)

    def watch(self, ticket: Ticket, now: float) -> None:
        """A retry may wait as long again. Flex work that keeps losing its progress may not."""
        starts_afresh = ticket.requeued and not ticket.lost_s
        ticket.times_out_at = (now if starts_afresh else ticket.arrival) + self._timeout_s
        if len(self._limits) > 64 + 2 * len(self._queue):
            self._limits = sorted(entry for entry in self._limits if entry[2] in self._queue)
        heapq.heappush(self._limits, (self._start_by(ticket), next(self._order), ticket))

    def _slot_s(self, predicted: float) -> float:
        return self._costs.expected_tokens(predicted) * self._costs.token_s

    def _may_yet_start(self, ticket: Ticket) -> bool:
        replicas = self._pools.replicas.values()
        return any(replica.may_be_underused and ticket.may_run_on(replica) for replica in replicas)

    def is_hopeless(self, ticket: Ticket, now: float) -> bool:
        """Whether the work that is sure to go first outlasts the time that `ticket` has."""
        slots, replicas = sum(self._pools.slots.values()), len(self._pools.replicas)
        left_s, confirmed = self._start_by(ticket) - now, self._costs.confirmed_share

        def outlasts(predicted: int, work_s: float) -> bool:
            return confirmed * max(self._slot_s(predicted) / slots, work_s / replicas) > left_s

        if not (replicas and confirmed and outlasts(self._queue.predicted_tokens, self._queue.work_s)):
            return False
        if self._may_yet_start(ticket):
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

    def expired(self, now: float) -> dict[Ticket, Refusal]:
        """Each is judged again by what is known now, which may leave it more time."""
        late = {}
        while self._limits and self._limits[0][0] <= now:
            if (ticket := heapq.heappop(self._limits)[2]) not in self._queue:
                continue
            start_by = self._start_by(ticket)
            if start_by <= now < ticket.times_out_at and self._may_yet_start(ticket):
                start_by = now + _LOOK_AGAIN_S
            if start_by > now:
                heapq.heappush(self._limits, (start_by, next(self._order), ticket))
            else:
                late[ticket] = Refusal.TIMED_OUT if now - ticket.arrival >= self._timeout_s else Refusal.LATE
        return late
