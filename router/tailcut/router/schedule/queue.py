"""The router's one queue, ordered by priority, then by how few slots a tenant has, then by due time.

Tickets that can run in the same places share a lane. When the head of a lane cannot be placed, nothing
behind it can, so one decision looks at a few heads however many requests wait.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping

from tailcut.router.schedule.ticket import Ticket

_Entry = tuple[int, float, int, Ticket, Hashable]


class Queue:
    """The tickets that wait."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[_Entry]] = {}
        self._entries: dict[Ticket, _Entry] = {}
        self._order = itertools.count()
        self._removed = 0
        self._groups: dict[tuple[int, str], dict[Ticket, None]] = {}
        """By priority and tenant, in order of arrival."""
        self.predicted_tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._entries)

    def push(self, ticket: Ticket, lane: Hashable) -> None:
        entry = self._entries[ticket] = (ticket.priority, ticket.due, next(self._order), ticket, lane)
        heapq.heappush(self._lanes.setdefault(lane, []), entry)
        self._groups.setdefault((ticket.priority, ticket.tenant), {})[ticket] = None
        self.predicted_tokens += ticket.predicted * ticket.choices

    def least_deserving(self) -> Ticket | None:
        """The newest ticket of the lowest priority, from the tenant that has most of those waiting."""
        ranked = sorted(self._groups.items(), key=lambda item: (item[0][0], len(item[1])), reverse=True)
        return next((t for _, group in ranked for t in reversed(group) if not t.requeued), None)

    def remove(self, ticket: Ticket) -> None:
        """A ticket that is not at the head of its lane stays there, dead, until a sweep."""
        lane = self._entries.pop(ticket)[4]
        heap, group = self._lanes[lane], (ticket.priority, ticket.tenant)
        self.predicted_tokens -= ticket.predicted * ticket.choices
        del self._groups[group][ticket]
        if not self._groups[group]:
            del self._groups[group]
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

    def offer(
        self, take: Callable[[Ticket], bool], while_: Callable[[], bool], held: Mapping[str, int]
    ) -> None:
        """Offers tickets in order, and removes those that are taken. A refusal skips the rest of its lane.

        `held` is the slots that each tenant has, and `take` keeps it up to date.
        """

        def rank(entry: _Entry) -> tuple[int, int, float, int]:
            return entry[0], held.get(entry[3].tenant, 0), entry[1], entry[2]

        heads = {lane: heap[0] for lane, heap in self._lanes.items()}
        while heads and while_():
            *_, ticket, lane = min(heads.values(), key=rank) if len(self._groups) > 1 else min(heads.values())
            del heads[lane]
            if take(ticket):
                self.remove(ticket)
                if heap := self._lanes.get(lane):
                    heads[lane] = heap[0]
