"""What sessions add to placement. Nearly all of an agent's prompt repeats its last, so it needs its cache.

1. A turn stays with its cache unless moving gains a great deal, since its later turns would follow.
2. Where most prompt tokens are in turns, a prefill avoids the replicas with the most context in use. It would
   stall their long answers, and push out the caches of their sessions.
3. While turns are losing their caches, a large uncached prompt waits for a replica that is not crowded. It
   would make still more of them miss, and those that hit can end meanwhile.

The constants were chosen in the simulator, on the coding sessions of docs/agents.md.
"""

from collections.abc import Mapping

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.place.affinity import Affinity
from tailcut.router.schedule.place.sessions import KEPT_SHARE, Sessions
from tailcut.router.schedule.replicas.replica import ASSUMED_KV_TOKENS, Replica

_MOSTLY_CACHED = 0.75
"""A prompt with this much cached, and in use by no running request, is taken for a turn too."""
_MISS = 30.0
"""What a second of needless prefill costs for a turn. A moved session also evicts others."""
_MOST_WAIT_TO_STAY_S = 0.5
"""A turn with a long history accepts this delay to stay, even if the part that is its own is small."""
_BESIDE_A_FULL_KV = 70.0
"""What a second of prefill costs on a replica whose running requests fill its KV."""
_AGENTS_FROM, _AGENTS_AT = 0.4, 0.8
"""The shares of prompt tokens in turns at which rule 2 begins, and has its full weight. Chat has less."""
_LOSING_SHARE = 0.05
_CROWDED = 0.55
"""A replica is crowded once its sessions' active tokens are this share of all that it can cache."""
_LARGE_PREFILL_S = 1.0


def _is_mostly_cached(booking: Booking) -> bool:
    return booking.cached_tokens > _MOSTLY_CACHED * booking.ticket.prompt_tokens


class Turns:
    """Applies the rules above."""

    def __init__(
        self, replicas: Mapping[str, Replica], sessions: Sessions, affinity: Affinity, costs: Costs
    ) -> None:
        self._replicas = replicas
        self._sessions = sessions
        self._affinity = affinity
        self._costs = costs

    def is_turn(self, booking: Booking) -> bool:
        """A prefix that running requests hold is shared, like a system prompt, and is worth having on more
        replicas."""
        ticket = booking.ticket
        if booking.session_on:
            return True
        if not _is_mostly_cached(booking):
            return False
        holders = self._affinity.holders(ticket.prefix)
        return all(replica.cache.find_held(ticket.prefix) < booking.cached_tokens / 2 for replica in holders)

    def _may_have_its_history(self, own: Replica, booking: Booking) -> bool:
        return booking.cached_tokens >= KEPT_SHARE * booking.history_tokens or own.host.may_reach_further

    def cost_on(self, replica: Replica, booking: Booking, prefill_s: float, *, is_turn: bool) -> float:
        """What rules 1 and 2 add to the weighted delay."""
        timing, cost = self._costs.timings[replica.pool], 0.0
        if is_turn and _is_mostly_cached(booking):
            cost += _MISS * prefill_s
        elif is_turn:
            # A turn with much that is new pays only for the cache that it would leave. Otherwise the widest
            # replica would draw its long prefill.
            cost += _MISS * max(0.0, prefill_s - timing.prefill_s_of(booking.ticket, booking.cached_tokens))
        own = self._replicas.get(booking.session_on)
        if own and own is not replica and self._may_have_its_history(own, booking):
            history_s = timing.prefill_s_of(booking.ticket, 0)
            cost += booking.weight * min(_MOST_WAIT_TO_STAY_S, 2 * history_s)
        if (share := self._sessions.turn_share.value) > _AGENTS_FROM:
            weight = min(1.0, (share - _AGENTS_FROM) / (_AGENTS_AT - _AGENTS_FROM))
            fullness = replica.running_context / (replica.kv_tokens or ASSUMED_KV_TOKENS)
            cost += weight * _BESIDE_A_FULL_KV * fullness * prefill_s
        return cost

    def would_crowd(self, replica: Replica, prefill_s: float, now: float) -> bool:
        """Whether rule 3 holds a prompt back."""
        sessions = self._sessions
        if prefill_s < _LARGE_PREFILL_S or sessions.turn_share.value < _AGENTS_FROM:
            return False
        can_cache = (replica.kv_tokens or ASSUMED_KV_TOKENS) + replica.host.reach_tokens
        is_crowded = sessions.active_tokens(replica.name, now) > _CROWDED * can_cache
        return is_crowded and sessions.evicted_share.value > _LOSING_SHARE
