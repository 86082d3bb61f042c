"""Keeps streams from falling silent, since load balancers cut a silent connection after 30 to 60 s.

One timer serves all streams. Each is sent something after two rounds without a write: after 8 to 12 s.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

EVERY_S = 4.0
_SILENT_ROUNDS = 2


class Stream(Protocol):
    """It sets `has_written` with each write."""

    has_written: bool


@dataclass(slots=True)
class _Watched:
    nudge: Callable[[], None]
    silent_rounds: int = -1
    """The round in which it begins is not a whole one."""


class KeepAlive:
    """The streams of one port."""

    def __init__(self) -> None:
        self._streams: dict[Stream, _Watched] = {}
        self._is_due = False

    def watch(self, stream: Stream, nudge: Callable[[], None]) -> None:
        """`nudge` sends something that a client ignores."""
        self._streams.setdefault(stream, _Watched(nudge))
        self._schedule()

    def forget(self, stream: Stream) -> None:
        self._streams.pop(stream, None)

    def _schedule(self) -> None:
        if self._streams and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(EVERY_S, self._round)

    def _round(self) -> None:
        self._is_due = False
        for stream, watched in list(self._streams.items()):
            watched.silent_rounds = 0 if stream.has_written else watched.silent_rounds + 1
            if watched.silent_rounds >= _SILENT_ROUNDS:
                watched.nudge()
                watched.silent_rounds = 0
            stream.has_written = False
        self._schedule()
