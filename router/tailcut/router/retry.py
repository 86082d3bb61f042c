"""Whether a request that a worker has failed is tried again. Retries must never amplify an incident."""

import random
from dataclasses import dataclass

MAX_STRIKES = 2
"""Workers that may break under one request: it may be what breaks them."""
MAX_DECLINES = 6
"""Workers that may turn it away unread, as one that has gone or is leaving does."""
_EARNED_BY_A_REQUEST = 0.1
_FIRST_BACKOFF_S = 0.02


class Budget:
    """Allows a burst, and beyond it one retry for every ten requests."""

    def __init__(self, burst: int) -> None:
        self._left = self._burst = float(burst)

    def earn(self) -> None:
        self._left = min(self._burst, self._left + _EARNED_BY_A_REQUEST)

    def spend(self) -> bool:
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


@dataclass(slots=True)
class Failures:
    """Of one request."""

    strikes: int = 0
    declines: int = 0

    def backoff_s(self, *, declined: bool, budget: Budget | None) -> float | None:
        """None when the request should end. No budget is needed where the worker was sent nothing."""
        self.declines += declined
        self.strikes += not declined
        if self.strikes >= MAX_STRIKES or self.declines >= MAX_DECLINES or (budget and not budget.spend()):
            return None
        return random.uniform(0.5, 1) * _FIRST_BACKOFF_S * (1 << (self.strikes + self.declines - 1))
