"""The slots that the first pool keeps for short requests, for as long as some are arriving."""

import math

from tailcut.router.schedule.replicas.replica import Replica

RESERVE_SHARE = 0.25
"""The most of the pool's slots that is kept, so that longer requests can still use most of an idle pool."""
MEMORY_S = 2.0
"""Slots are kept for this long after the last short request, so a pool that gets none wastes none."""


class Reserve:
    """Follows how many slots short requests keep busy."""

    def __init__(self) -> None:
        self._free_slots = 0
        self._free_by_replica: dict[Replica, int] = {}
        self.running = 0
        """How many short requests run, in any pool."""
        self._tokens = 0.0
        """Predicted tokens of recent short arrivals, decayed to `_seen_at`."""
        self._seen_at = -math.inf

    def _recent_tokens(self, now: float) -> float:
        return self._tokens * math.exp((self._seen_at - now) / MEMORY_S)

    def note_free_slots(self, replica: Replica) -> None:
        free = max(0, replica.limit - replica.in_flight)
        self._free_slots += free - self._free_by_replica.pop(replica, 0)
        if free:
            self._free_by_replica[replica] = free

    def arrived(self, predicted: int, now: float) -> None:
        self._tokens, self._seen_at = self._recent_tokens(now) + predicted, now

    def can_lend(self, now: float, slots: int, seconds_per_token: float) -> bool:
        """Whether a longer request may take a slot. As many are kept as short requests keep busy, less those
        that they hold now."""
        if now - self._seen_at > MEMORY_S:
            return True
        busy = self._recent_tokens(now) * seconds_per_token / MEMORY_S
        return self._free_slots > min(math.ceil(busy) - self.running, int(RESERVE_SHARE * slots))
