"""Which waiting requests to refuse: those past the queue's length, and those that cannot start in time.

An estimate alone refuses nobody. A request is late only while every replica that could run it is known to be
busy, because its slots are taken or its engine has a queue.

An objective is no deadline, so in a burst a request that misses it is only late. But under a lasting overload
the requests that give way to tighter ones would all be late. Those that can no longer meet their objective
are then refused, which lets the rest meet it.
"""

import heapq
import itertools
import math

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.queue.order import Queue
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.replicas.pools import Pools

_LOOK_AGAIN_S = 0.25
"""A request that seems late is spared while a replica may be underused, and is judged again after this."""
_LASTING_S = 30.0
"""An overload has lasted once requests that give way have been overdue for this long with no break."""
_LEAST_PATIENCE_S = 5.0
"""No request is overdue sooner than this, however tight its objective. A break is a time as long with none
overdue."""
_START_BY_SHARE = 0.8
"""Of its objective. The rest is left for its prefill, and for the prompts ahead of it in the engine."""


class Shedding:
    """Follows the latest time at which each waiting request could usefully start."""

    def __init__(self, queue: Queue, pools: Pools, costs: Costs, queue_timeout_s: float) -> None:
        self._pools = pools
        self._queue = queue
        self._costs = costs
        self._timeout_s = queue_timeout_s
        self._limits: list[tuple[float, int, Booking]] = []
        self._order = itertools.count()
        self._overdue_since = self._overdue_at = -math.inf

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
        look_at = min(self._start_by(booking), self._overdue_from(booking))
        heapq.heappush(self._limits, (look_at, next(self._order), booking))

    @staticmethod
    def _overdue_from(booking: Booking) -> float:
        """When it has given way to tighter requests for too long to meet its own objective."""
        if not booking.spare_s or booking.ticket.requeued:
            return math.inf
        return booking.ticket.arrival + max(_LEAST_PATIENCE_S, _START_BY_SHARE * booking.spare_s)

    def _note_overdue(self, now: float) -> None:
        """A wait for a first replica is no overload."""
        if now - self._overdue_at > _LEAST_PATIENCE_S or not self._pools.replicas:
            self._overdue_since = now
        self._overdue_at = now

    def _slot_s(self, predicted: float) -> float:
        return self._costs.expected_tokens(predicted) * self._costs.token_s

    def _may_yet_start(self, booking: Booking) -> bool:
        replicas = self._pools.replicas.values()
        return any(replica.may_be_underused and replica.may_run(booking) for replica in replicas)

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
            start_by, overdue_from = self._start_by(booking), self._overdue_from(booking)
            if overdue_from <= now:
                self._note_overdue(now)
                if now - self._overdue_since < _LASTING_S:
                    overdue_from = now + _LOOK_AGAIN_S
            if start_by <= now < booking.times_out_at and self._may_yet_start(booking):
                start_by = now + _LOOK_AGAIN_S
            start_by = min(start_by, overdue_from)
            if start_by > now:
                heapq.heappush(self._limits, (start_by, next(self._order), booking))
            else:
                late[booking] = (
                    Refusal.TIMED_OUT if now - booking.ticket.arrival >= self._timeout_s else Refusal.LATE
                )
        return late
