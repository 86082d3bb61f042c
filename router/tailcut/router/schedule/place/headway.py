"""Keeps the way clear for requests with the tightest objective, while looser ones are in use too.

Going first in the queue is not enough, since nothing can pass a request that is inside an engine. A fleet
that is full of loose work has a long prompt in progress on every replica, and a tight request then waits for
seconds. So a request is *pressing* if it counts as of the tightest class and has a prompt short enough to
meet that objective:

- Some replicas are kept clear of other requests' long prompts.
- Other requests leave a part of each replica's slots and KV free, and do not queue behind a prompt.
- A pressing request goes where it can start soon, even if it stalls more answers there.

What is kept grows with the pressing work that arrives, so a small tight tier costs the others little. The
constants were chosen in the simulator, on the blend at 130% of a fleet's capacity.
"""

import math

from tailcut.core.target import Target
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import Replica

_LONG_SHARE = 0.3
"""A prefill is long if it takes over this share of the tightest objective."""
_CLEAR_FOR_EACH_REPLICA_OF_WORK = 1.5
"""Pressing requests come in bursts, so more replicas are kept clear than their mean work would fill."""
_MEMORY_S = 10.0
"""The span of that mean."""
_MOST_KEPT_FREE = 0.2
"""Of a replica's slots and KV. With half as much, answers that outgrow their predictions use it all up."""
_MOST_AHEAD_SHARE = 0.5
"""Of the prefill that a replica may usually have ahead. It is still enough to keep the engine busy."""


class Headway:
    """Follows how much pressing work is arriving."""

    def __init__(self, pools: Pools, costs: Costs) -> None:
        self._replicas = pools.replicas
        self._costs = costs
        self._recent: dict[Target, tuple[float, float]] = {}
        """For each model: how many replicas its pressing requests kept busy, and when that was."""

    def _prefill_s(self, booking: Booking) -> float:
        return self._costs.timings[booking.ticket.home].prefill_s_of(booking.ticket, booking.cached_tokens)

    def _is_pressing(self, booking: Booking) -> bool:
        return (
            bool(booking.tightest_s) and not booking.spare_s and self._prefill_s(booking) < booking.tightest_s
        )

    def _pressing_replicas(self, booking: Booking, now: float) -> float:
        """How many replicas the pressing requests for its model keep busy."""
        replicas, seen_at = self._recent.get(booking.target.base, (0.0, now))
        return replicas * math.exp((seen_at - now) / _MEMORY_S)

    def _fleet_of(self, booking: Booking) -> list[Replica]:
        """The replicas that compute its model's prompts."""
        every = [replica for replica in self._replicas.values() if booking.target.base in replica.serves]
        return [replica for replica in every if replica.role != "decode"] or every

    def arrived(self, booking: Booking, now: float) -> None:
        if self._is_pressing(booking):
            replicas = self._pressing_replicas(booking, now) + booking.work_s / _MEMORY_S
            self._recent[booking.target.base] = replicas, now

    def allowed(self, booking: Booking, candidates: list[Replica], now: float) -> list[Replica]:
        """The candidates that it may take now."""
        if not (booking.tightest_s and candidates):
            return candidates
        if self._is_pressing(booking):
            ahead_s = {r: r.meter.prefill_ahead_s(now) for r in candidates if r.has_room_for(booking)}
            most_s = max(_LONG_SHARE * booking.tightest_s, min(ahead_s.values(), default=0))
            return [replica for replica in ahead_s if ahead_s[replica] <= most_s]
        kept = min(_MOST_KEPT_FREE, self._pressing_replicas(booking, now) / len(self._fleet_of(booking)))
        candidates = [replica for replica in candidates if self._leaves_free(kept, replica, booking, now)]
        return self.without_those_kept_clear(booking, candidates, now)

    def _leaves_free(self, share: float, replica: Replica, booking: Booking, now: float) -> bool:
        if not replica.in_flight:
            return True
        most_ahead_s = _MOST_AHEAD_SHARE * self._costs.timings[replica.pool].most_prefill_ahead_s
        if replica.meter.prefill_ahead_s(now) >= most_ahead_s:
            return False
        needed_kv = booking.kv_tokens - replica.cache.find_held(booking.ticket.prefix)
        has_kv = replica.room - needed_kv >= share * (replica.kv_tokens or 0)
        return has_kv and replica.limit - replica.in_flight > round(share * replica.limit)

    def without_those_kept_clear(
        self, booking: Booking, candidates: list[Replica], now: float
    ) -> list[Replica]:
        """This much holds even for a request that is overdue. One replica can always take long prompts."""
        long_s = _LONG_SHARE * booking.tightest_s
        if not (long_s and candidates) or self._prefill_s(booking) <= long_s or self._is_pressing(booking):
            return candidates
        fleet, pressing = self._fleet_of(booking), self._pressing_replicas(booking, now)
        # The smaller the fleet, the more work it takes to be worth a whole replica: half of one in two.
        if pressing < 1 / len(fleet):
            return candidates
        clear = {replica for replica in fleet if replica.meter.prefill_ahead_s(now) <= long_s}
        if len(clear) > min(math.ceil(_CLEAR_FOR_EACH_REPLICA_OF_WORK * pressing), len(fleet) - 1):
            return candidates
        return [replica for replica in candidates if replica not in clear]

    def goes_at_once(self, booking: Booking, replica: Replica, now: float) -> bool:
        """Others keep every replica a little behind, so a pressing request must not wait for that to end."""
        if not self._is_pressing(booking):
            return False
        return replica.meter.prefill_ahead_s(now) <= _LONG_SHARE * booking.tightest_s
