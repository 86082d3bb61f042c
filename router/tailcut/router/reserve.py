"""The slots that the first pool keeps for short requests, for as long as some are arriving."""

import math

RESERVE_SHARE = 0.25
"""The most of the pool's slots that is kept."""
MEMORY_S = 2.0


class Reserve:
    def __init__(self) -> None:
        self.free_slots = 0
        self.running = 0
        """Short requests, wherever they run."""
        self._tokens = 0.0
        """Predicted tokens of recent short arrivals, decayed to `_seen_at`."""
        self._seen_at = -math.inf

    def _recent_tokens(self, now: float) -> float:
        return self._tokens * math.exp((self._seen_at - now) / MEMORY_S)

    def arrived(self, predicted: int, now: float) -> None:
        self._tokens, self._seen_at = self._recent_tokens(now) + predicted, now

    def is_wanted(self, now: float) -> bool:
        return now - self._seen_at <= MEMORY_S

    def can_lend(self, now: float, slots: int, seconds_per_token: float) -> bool:
        """It keeps as many slots as short traffic keeps busy, less those that short traffic has now."""
        if not self.is_wanted(now):
            return True
        busy = self._recent_tokens(now) * seconds_per_token / MEMORY_S
        return self.free_slots > min(math.ceil(busy) - self.running, int(RESERVE_SHARE * slots))
