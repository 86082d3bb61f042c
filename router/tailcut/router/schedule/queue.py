"""The router's one queue: by priority, then by the GPU time that a tenant has had, then by due time.

A tenant's tickets of one priority are a *group*. Within it, tickets that would meet the same fate share a
*lane*: when its head cannot be placed, nothing behind it can. One decision therefore looks at a few heads,
however many requests and tenants wait.

Shares are start-time fair queueing. A tenant is charged the GPU time of each request that starts, and the one
that has had least goes next. One that comes back after a rest starts level with the others, and has no
credit.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tailcut.router.schedule.ticket import Ticket

_MOST_REFUSALS = 32
"""In one round of offers. Whatever is further back gets its turn as these leave."""
_Entry = tuple[float, int, Ticket, Hashable]


@dataclass(slots=True, eq=False)
class _Group:
    priority: int
    tenant: str
    tickets: dict[Ticket, None] = field(default_factory=dict)
    """In order of arrival."""
    lanes: dict[Hashable, list[_Entry]] = field(default_factory=dict)


class Queue:
    """The tickets that wait."""

    def __init__(self) -> None:
        self._entries: dict[Ticket, _Entry] = {}
        self._groups: dict[tuple[int, str], _Group] = {}
        self._turns: list[tuple[int, float, int, _Group]] = []
        """A heap of the groups. One that has emptied stays until it comes to the top."""
        self._order = itertools.count()
        self._charged_s: dict[str, float] = {}
        self._level_s = 0.0
        """What the tenant that was served last had been charged before."""
        self.predicted_tokens = 0
        self.work_s = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._entries)

    def push(self, ticket: Ticket, lane: Hashable) -> None:
        if (group := self._groups.get((ticket.priority, ticket.tenant))) is None:
            group = self._groups[ticket.priority, ticket.tenant] = _Group(ticket.priority, ticket.tenant)
            self._sweep()
            self._await_turn(group)
        entry = self._entries[ticket] = (ticket.due, next(self._order), ticket, lane)
        heapq.heappush(group.lanes.setdefault(lane, []), entry)
        group.tickets[ticket] = None
        self.predicted_tokens += ticket.predicted * ticket.choices
        self.work_s += ticket.work_s

    def _await_turn(self, group: _Group) -> None:
        charged_s = max(self._level_s, self._charged_s.get(group.tenant, 0.0))
        heapq.heappush(self._turns, (group.priority, charged_s, next(self._order), group))

    def _sweep(self) -> None:
        """Bounds what is kept of tenants that have gone."""
        if len(self._turns) > 64 + 2 * len(self._groups):
            self._turns = sorted(turn for turn in self._turns if turn[3].tickets)
        if len(self._charged_s) > 4096 + 2 * len(self._groups):
            self._charged_s = dict(heapq.nlargest(1024, self._charged_s.items(), key=lambda item: item[1]))

    def charge(self, tenant: str, seconds: float) -> None:
        self._charged_s[tenant] = max(self._level_s, self._charged_s.get(tenant, 0.0)) + seconds

    def least_deserving(self) -> Ticket | None:
        """The newest ticket of the lowest priority, from the tenant that has most of those waiting."""
        ranked = sorted(
            self._groups.values(), key=lambda group: (group.priority, len(group.tickets)), reverse=True
        )
        return next((t for group in ranked for t in reversed(group.tickets) if not t.requeued), None)

    def remove(self, ticket: Ticket) -> None:
        """A ticket that is not at the head of its lane stays there, dead, until there are many such."""
        lane = self._entries.pop(ticket)[3]
        group = self._groups[ticket.priority, ticket.tenant]
        del group.tickets[ticket]
        self.predicted_tokens -= ticket.predicted * ticket.choices
        self.work_s = self.work_s - ticket.work_s if self._entries else 0.0
        heap = group.lanes[lane]
        if len(heap) > 64 + 2 * len(group.tickets):
            heap[:] = sorted(entry for entry in heap if self._entries.get(entry[2]) is entry)
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        if not heap:
            del group.lanes[lane]
        if not group.tickets:
            del self._groups[ticket.priority, ticket.tenant]

    def offer(self, take: Callable[[Ticket], bool], while_: Callable[[], bool]) -> None:
        """Offers tickets in order, and removes those that are taken. A refusal skips the rest of its lane."""
        heads: dict[_Group, list[_Entry]] = {}
        passed_over, refusals = [], 0
        while self._turns and refusals < _MOST_REFUSALS and while_():
            _, charged_s, _, group = self._turns[0]
            if group not in heads:
                heads[group] = [heap[0] for heap in group.lanes.values()]
                heapq.heapify(heads[group])
            if not heads[group]:
                turn = heapq.heappop(self._turns)
                if group.tickets:
                    passed_over.append(turn)
                continue
            *_, ticket, lane = heapq.heappop(heads[group])
            if not take(ticket):
                refusals += 1
                continue
            self.remove(ticket)
            self._level_s = max(self._level_s, charged_s)
            self.charge(group.tenant, ticket.work_s)
            heapq.heappop(self._turns)
            if group.tickets:
                self._await_turn(group)
            if heap := group.lanes.get(lane):
                heapq.heappush(heads[group], heap[0])
        for turn in passed_over:
            heapq.heappush(self._turns, turn)
