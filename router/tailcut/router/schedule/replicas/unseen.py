"""The prefills of unstreamed requests. No first token shows their end, so each ends when expected."""

import heapq
import itertools
from collections.abc import Iterator

from tailcut.router.schedule.booking import Booking


class UnseenPrefills:
    """A request stays here until its prefill should have ended, even if the request has ended meanwhile."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Booking]] = []
        self._order = itertools.count()

    def expect(self, booking: Booking, ends_at: float) -> None:
        heapq.heappush(self._heap, (ends_at, next(self._order), booking))

    def take_ended(self, now: float) -> Iterator[Booking]:
        while self._heap and self._heap[0][0] <= now:
            yield heapq.heappop(self._heap)[2]
