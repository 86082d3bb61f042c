"""When to restart an engine that has hung. A restart does not help if the cause is elsewhere, so each waits
longer."""

import math

_FIRST_PAUSE_S = 300.0
_LONGEST_PAUSE_S = 3600.0
_FORGOTTEN_AFTER_S = 2 * _LONGEST_PAUSE_S


class Restarts:
    """Spaces out the restarts of one service, so that a fault in the network cannot take all its pods at
    once."""

    def __init__(self) -> None:
        self._last_at = -math.inf
        self._pause_s = 0.0

    def is_due(self, now: float) -> bool:
        return now - self._last_at >= self._pause_s

    def made(self, now: float) -> None:
        before_s = 0.0 if now - self._last_at > _FORGOTTEN_AFTER_S else self._pause_s
        self._pause_s = min(_LONGEST_PAUSE_S, max(_FIRST_PAUSE_S, 2 * before_s))
        self._last_at = now
