"""The prefills of unstreamed requests. No first token shows their end, so each ends when expected."""

import heapq
import itertools
from collections.abc import Iterator

from tailcut.router.schedule.ticket import Ticket


class UnseenPrefills:
    """A ticket stays here until its time has come, even if it has ended meanwhile."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Ticket]] = []
        self._order = itertools.count()

    def expect(self, ticket: Ticket, ends_at: float) -> None:
        heapq.heappush(self._heap, (ends_at, next(self._order), ticket))

    def take_ended(self, now: float) -> Iterator[Ticket]:
        while self._heap and self._heap[0][0] <= now:
            yield heapq.heappop(self._heap)[2]
