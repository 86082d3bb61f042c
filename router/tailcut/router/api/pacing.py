"""Lets the tokens of a very fast stream share writes while the router has many streams.

A write costs more than all else that is done for a chunk. Nothing is held back on a quiet router, in a stream
of under 100 chunks a second, or at either end of an answer.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

BETWEEN_WRITES_S = 0.025
MANY_STREAMS = 16
_FAST_S = 0.01
_FAST_IN_A_ROW = 4
"""So that a role and a first token, which come together, do not count as speed."""


class Pacer:
    """The streams of one port. One timer serves them all."""

    def __init__(self) -> None:
        self.streams = 0
        self._gathering: list[PacedStream] = []

    def gather(self, stream: "PacedStream") -> None:
        if not self._gathering:
            asyncio.get_running_loop().call_later(BETWEEN_WRITES_S, self._round)
        self._gathering.append(stream)
        stream.gathered = []

    def _round(self) -> None:
        streams, self._gathering = self._gathering, []
        for stream in streams:
            if stream.flush() > 1 and self.streams >= MANY_STREAMS:
                self.gather(stream)


class PacedStream:
    """Stands between a relay and its client's connection. Whoever makes one must close it."""

    __slots__ = ("_fast_writes", "_pacer", "_write", "_written_at", "gathered")

    def __init__(self, pacer: Pacer, write: Callable[[bytes], None]) -> None:
        self._pacer = pacer
        self._write = write
        self._written_at = 0.0
        self._fast_writes = 0
        self.gathered: list[bytes] | None = None
        pacer.streams += 1

    def write(self, events: bytes) -> None:
        if self.gathered is not None:
            self.gathered.append(events)
            return
        self._write(events)
        now = monotonic()
        self._fast_writes = self._fast_writes + 1 if now - self._written_at < _FAST_S else 0
        self._written_at = now
        if self._fast_writes >= _FAST_IN_A_ROW and self._pacer.streams >= MANY_STREAMS:
            self._pacer.gather(self)

    def flush(self) -> int:
        """Sends what was gathered, and returns how many writes that would have been."""
        gathered, self.gathered = self.gathered or [], None
        if gathered:
            self._write(b"".join(gathered))
        return len(gathered)

    def close(self) -> None:
        self.flush()
        self._pacer.streams -= 1
