"""Keeps the way clear for requests with the tightest objective, while looser ones are in use too.

Going first in the queue is not enough, since nothing can pass a request that is inside an engine. A fleet
that is full of loose work has a long prompt in progress on every replica, and a tight request then waits for
seconds. So a request is *pressing* if it has the tightest objective and a prompt short enough to meet it:

- Some replicas are kept clear of other requests' long prompts.
- Other requests leave a part of each replica's slots and KV free, and do not queue behind a prompt.
- A pressing request goes where it can start soon, even if it stalls more answers there.

What is kept grows with the pressing work that arrives, so a small tight tier costs the others little. The
constants were chosen in the simulator, on the blend at 130% of a fleet's capacity.
"""

import math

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
        self._work_s = 0.0
        """Of recent pressing requests, decayed to `_seen_at`."""
        self._seen_at = 0.0

    def _prefill_s(self, booking: Booking) -> float:
        return self._costs.timings[booking.ticket.home].prefill_s_of(booking.ticket, booking.cached_tokens)

    def _is_pressing(self, booking: Booking) -> bool:
        return (
            bool(booking.tightest_s) and not booking.spare_s and self._prefill_s(booking) < booking.tightest_s
        )

    def _pressing_replicas(self, now: float) -> float:
        """How many replicas the pressing requests keep busy."""
        return self._work_s * math.exp((self._seen_at - now) / _MEMORY_S) / _MEMORY_S

    def arrived(self, booking: Booking, now: float) -> None:
        if self._is_pressing(booking):
            self._work_s = self._pressing_replicas(now) * _MEMORY_S + booking.work_s
            self._seen_at = now

    def allowed(self, booking: Booking, candidates: list[Replica], now: float) -> list[Replica]:
        """The candidates that it may take now."""
        if not (booking.tightest_s and candidates):
            return candidates
        if self._is_pressing(booking):
            ahead_s = {r: r.meter.prefill_ahead_s(now) for r in candidates if r.has_room_for(booking)}
            most_s = max(_LONG_SHARE * booking.tightest_s, min(ahead_s.values(), default=0))
            return [replica for replica in ahead_s if ahead_s[replica] <= most_s]
        kept = min(_MOST_KEPT_FREE, self._pressing_replicas(now) / len(self._replicas))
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
        clear = {r for r in self._replicas.values() if r.meter.prefill_ahead_s(now) <= long_s}
        wanted = math.ceil(_CLEAR_FOR_EACH_REPLICA_OF_WORK * self._pressing_replicas(now))
        if len(clear) > min(wanted, len(self._replicas) - 1):
            return candidates
        return [replica for replica in candidates if replica not in clear]

    def goes_at_once(self, booking: Booking, replica: Replica, now: float) -> bool:
        """Others keep every replica a little behind, so a pressing request must not wait for that to end."""
        if not self._is_pressing(booking):
            return False
        return replica.meter.prefill_ahead_s(now) <= _LONG_SHARE * booking.tightest_s
