"""The router's one queue, ordered by priority and then by due time.

Tickets that can run in the same places share a lane. When the head of a lane cannot be placed, nothing
behind it can, so one decision looks at a few heads however many requests wait.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator

from tailcut.router.ticket import Ticket

_Entry = tuple[int, float, int, Ticket, Hashable]


class Queue:
    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[_Entry]] = {}
        self._entries: dict[Ticket, _Entry] = {}
        self._order = itertools.count()
        self._removed = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._entries)

    def push(self, ticket: Ticket, lane: Hashable) -> None:
        ticket.waiting = True
        entry = self._entries[ticket] = (ticket.priority, ticket.due, next(self._order), ticket, lane)
        heapq.heappush(self._lanes.setdefault(lane, []), entry)

    def remove(self, ticket: Ticket) -> None:
        """A ticket that is not at the head of its lane stays there, dead, until a sweep."""
        ticket.waiting = False
        lane = self._entries.pop(ticket)[4]
        heap = self._lanes[lane]
        self._removed += 1
        while heap and self._entries.get(heap[0][3]) is not heap[0]:
            heapq.heappop(heap)
            self._removed -= 1
        if not heap:
            del self._lanes[lane]
        if self._removed > 1024 + len(self._entries):
            for heap in self._lanes.values():
                heap[:] = sorted(entry for entry in heap if self._entries.get(entry[3]) is entry)
            self._removed = 0

    def offer(self, take: Callable[[Ticket], bool], while_: Callable[[], bool]) -> None:
        """Offers tickets in order, and removes those that are taken. A refusal skips the rest of its lane."""
        heads = [heap[0] for heap in self._lanes.values()]
        heapq.heapify(heads)
        while heads and while_():
            *_, ticket, lane = heapq.heappop(heads)
            if take(ticket):
                self.remove(ticket)
                if heap := self._lanes.get(lane):
                    heapq.heappush(heads, heap[0])
