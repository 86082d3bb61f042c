"""Stops reading from a worker while its client is not reading from the router."""

import asyncio
import time
from collections.abc import Callable

from tailcut.router.relay.reply import Relay


class Backpressure:
    """One request's. A client may hold its answer up for `limit_s` in all, over any number of pauses."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._relay: Relay | None = None
        self._pause: tuple[float, asyncio.TimerHandle] | None = None
        """When the present pause began, and the timer that ends the request."""
        self.held_s = 0.0
        self.over_limit: Callable[[], None] | None = None
        """What to call when the limit is reached."""

    def follow(self, relay: Relay) -> None:
        """Takes the reply that will next feed the client."""
        self._relay = relay

    def reapply(self) -> None:
        """For a reply that begins during a pause, as a continuation may."""
        if self._pause and self._relay:
            self._relay.pause()

    def set_paused(self, paused: bool) -> None:
        now = time.monotonic()
        if self._relay is None or self.over_limit is None:
            return
        if paused and self._pause is None:
            timer = asyncio.get_running_loop().call_later(self._limit_s - self.held_s, self.over_limit)
            self._pause = now, timer
            self._relay.pause()
        elif not paused and self._pause:
            paused_at, timer = self._pause
            timer.cancel()
            self._pause = None
            self.held_s += now - paused_at
            self._relay.resume(now)

    def close(self) -> None:
        self.set_paused(False)
        self._relay = None
        self.over_limit = None
