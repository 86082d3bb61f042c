"""The client's end of a request, as both APIs present it."""

from collections.abc import Callable
from dataclasses import dataclass

from tailcut.router.relay.backpressure import Backpressure


@dataclass(slots=True)
class Client:
    """Where a streamed answer goes, and how long its client will wait."""

    backpressure: Backpressure
    timeout_s: float | None = None
    write: Callable[[bytes], None] = lambda _: None
    """Takes complete events."""
    opened: Callable[[], None] = lambda: None
    """Called once, before the first `write`."""
    streams: Callable[[], None] = lambda: None
    """Called as soon as the answer is known to be a stream."""
