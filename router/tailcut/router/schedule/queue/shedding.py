"""Which waiting requests to refuse: those past the queue's length, and those that cannot start in time.

An estimate alone refuses nobody. A request is late only while every replica that could run it is known to be
busy, because its slots are taken or its engine has a queue.

A request may also have to give way to tighter objectives: see `urgency.py`.
"""

import heapq
import itertools

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.queue.order import Queue
from tailcut.router.schedule.queue.urgency import Urgency, overdue_from
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.replicas.pools import Pools

_LOOK_AGAIN_S = 0.25
"""A request that seems late is spared while a replica may be underused, and is judged again after this."""


class Shedding:
    """Follows the latest time at which each waiting request could usefully start."""

    def __init__(
        self, queue: Queue, pools: Pools, costs: Costs, queue_timeout_s: float, urgency: Urgency | None = None
    ) -> None:
        self._pools = pools
        self._queue = queue
        self._costs = costs
        self._timeout_s = queue_timeout_s
        self._limits: list[tuple[float, int, Booking]] = []
        self._order = itertools.count()
        self._urgency = urgency

    def _start_by(self, booking: Booking) -> float:
        """The latest start that leaves time to finish. A prediction claims at most 3/4 of a deadline."""
        ticket = booking.ticket
        if not ticket.deadline_s:
            return booking.times_out_at
        needed_s = min(self._slot_s(ticket.p90) * self._costs.confirmed_share, 0.75 * ticket.deadline_s)
        return min(booking.times_out_at, ticket.arrival + ticket.deadline_s - needed_s)

    def watch(self, booking: Booking, now: float) -> None:
        """Starts a request's timeout. A retry may wait as long again, but flex work that lost its progress
        may not."""
        ticket = booking.ticket
        starts_afresh = ticket.requeued and not ticket.lost_s
        booking.times_out_at = (now if starts_afresh else ticket.arrival) + self._timeout_s
        if len(self._limits) > 64 + 2 * len(self._queue):
            self._limits = sorted(entry for entry in self._limits if entry[2] in self._queue)
        look_at = min(self._start_by(booking), overdue_from(booking))
        heapq.heappush(self._limits, (look_at, next(self._order), booking))

    def _slot_s(self, predicted: float) -> float:
        return self._costs.expected_tokens(predicted) * self._costs.token_s

    def _may_yet_start(self, booking: Booking) -> bool:
        replicas = self._pools.replicas.values()
        return any(replica.may_be_underused and replica.may_run(booking) for replica in replicas)

    def _must_give_way(self, booking: Booking, now: float) -> bool:
        """A wait for a first replica is no overload."""
        can_run = any(replica.may_run(booking) for replica in self._pools.replicas.values())
        return bool(can_run and self._urgency and self._urgency.note_overdue(booking, now))

    def is_hopeless(self, booking: Booking, now: float) -> bool:
        """Whether the work that is sure to go first would outlast the time that this request has."""
        ticket = booking.ticket
        slots, replicas = sum(self._pools.slots.values()), len(self._pools.replicas)
        left_s, confirmed = self._start_by(booking) - now, self._costs.confirmed_share

        def outlasts(predicted: int, work_s: float) -> bool:
            return confirmed * max(self._slot_s(predicted) / slots, work_s / replicas) > left_s

        if not (replicas and confirmed and outlasts(self._queue.predicted_tokens, self._queue.work_s)):
            return False
        if self._may_yet_start(booking):
            return False
        ahead = [
            other
            for other in self._queue
            if other.band < booking.band
            or (
                other.band == booking.band
                and other.ticket.tenant == ticket.tenant
                and other.due < booking.due
            )
        ]
        return outlasts(
            sum(t.ticket.predicted * t.ticket.choices for t in ahead), sum(t.work_s for t in ahead)
        )

    def expired(self, now: float) -> dict[Booking, Refusal]:
        """The requests to refuse now. Each is judged by the latest costs, which may leave it more time."""
        late = {}
        while self._limits and self._limits[0][0] <= now:
            if (booking := heapq.heappop(self._limits)[2]) not in self._queue:
                continue
            if overdue_from(booking) <= now and self._must_give_way(booking, now):
                late[booking] = Refusal.GAVE_WAY
                continue
            start_by = self._start_by(booking)
            if start_by <= now < booking.times_out_at and self._may_yet_start(booking):
                start_by = now + _LOOK_AGAIN_S
            if start_by > now:
                start_by = min(start_by, max(overdue_from(booking), now + _LOOK_AGAIN_S))
                heapq.heappush(self._limits, (start_by, next(self._order), booking))
            else:
                late[booking] = (
                    Refusal.TIMED_OUT if now - booking.ticket.arrival >= self._timeout_s else Refusal.LATE
                )
        return late
