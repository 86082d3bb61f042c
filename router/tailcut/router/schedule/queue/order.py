"""The router's one queue: by priority, then by the GPU time that a tenant has had, then by due time.

A tenant's tickets of one priority are a *group*. Within it, tickets that would meet the same fate share a
*lane*: when its head cannot be placed, nothing behind it can. A round of offers looks at a few heads, however
many requests and tenants wait. So that heads which can never be placed hide nobody, some rounds look at all.
Where there are too many groups for that, each round also looks at a few in rotation.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.queue.shares import Account, Shares

_MOST_REFUSALS = 24
_MOST_GROUPS_IN_A_FULL_ROUND = 100
_GROUPS_IN_ROTATION = 12
"""And as many refusals in order, so that a round takes no longer for the rotation."""
_BETWEEN_FULL_ROUNDS_S = 0.1
_AND_FOR_EACH_REFUSAL_S = 2e-4
"""About twenty times what one takes, so that full rounds use little of a core."""
_Entry = tuple[float, int, Booking, Hashable]


@dataclass(slots=True)
class _Lane:
    heap: list[_Entry] = field(default_factory=list)
    bookings: OrderedDict[Booking, None] = field(default_factory=OrderedDict)
    """In order of arrival."""


@dataclass(slots=True, eq=False)
class _Group:
    account: Account
    bookings: dict[Booking, None] = field(default_factory=dict)
    lanes: dict[Hashable, _Lane] = field(default_factory=dict)
    turn: int = -1
    """The number of its one entry in the heap of turns that still counts."""


class Queue:
    """The tickets that wait."""

    def __init__(self) -> None:
        self._entries: dict[Booking, _Entry] = {}
        self._groups: OrderedDict[Account, _Group] = OrderedDict()
        self._turns: list[tuple[int, float, int, _Group]] = []
        self._order = itertools.count()
        self._shares = Shares()
        self._full_round_at = -math.inf
        self.predicted_tokens = 0
        self.work_s = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, booking: Booking) -> bool:
        return booking in self._entries

    def __iter__(self) -> Iterator[Booking]:
        return iter(self._entries)

    def push(self, booking: Booking, lane_key: Hashable) -> None:
        account = booking.ticket.priority, booking.ticket.tenant
        if (group := self._groups.get(account)) is None:
            group = self._groups[account] = _Group(account)
            self._groups.move_to_end(account, last=False)  # the rotation sees a newcomer first
            self._await_turn(group)
        entry = self._entries[booking] = (booking.due, next(self._order), booking, lane_key)
        lane = group.lanes.get(lane_key) or group.lanes.setdefault(lane_key, _Lane())
        heapq.heappush(lane.heap, entry)
        lane.bookings[booking] = None
        group.bookings[booking] = None
        self.predicted_tokens += booking.ticket.predicted * booking.ticket.choices
        self.work_s += booking.work_s

    def _await_turn(self, group: _Group) -> None:
        group.turn = next(self._order)
        heapq.heappush(
            self._turns, (group.account[0], self._shares.charged_s(group.account), group.turn, group)
        )
        if len(self._turns) > 64 + 2 * len(self._groups):
            self._turns = sorted(turn for turn in self._turns if turn[2] == turn[3].turn)

    def settle(self, booking: Booking, used_s: float) -> None:
        """Takes the GPU time that a ticket turned out to use, in place of its estimate."""
        account = booking.ticket.priority, booking.ticket.tenant
        self._shares.settle(account, used_s - booking.work_s)
        if group := self._groups.get(account):
            self._await_turn(group)

    def least_deserving(self) -> Booking | None:
        """The newest ticket of the lowest priority, from the tenant that has most of those waiting."""
        ranked = sorted(
            self._groups.values(), key=lambda group: (group.account[0], len(group.bookings)), reverse=True
        )
        return next((t for group in ranked for t in reversed(group.bookings) if not t.ticket.requeued), None)

    def remove(self, booking: Booking) -> None:
        """A ticket that is not at the head of its lane stays in the heap, dead, until there are many such."""
        lane_key = self._entries.pop(booking)[3]
        group = self._groups[booking.ticket.priority, booking.ticket.tenant]
        lane = group.lanes[lane_key]
        del group.bookings[booking], lane.bookings[booking]
        self.predicted_tokens -= booking.ticket.predicted * booking.ticket.choices
        self.work_s = self.work_s - booking.work_s if self._entries else 0.0
        if len(lane.heap) > 64 + 2 * len(lane.bookings):
            lane.heap = sorted(self._entries[each] for each in lane.bookings)
        while lane.heap and self._entries.get(lane.heap[0][2]) is not lane.heap[0]:
            heapq.heappop(lane.heap)
        if not lane.bookings:
            del group.lanes[lane_key]
        if not group.bookings:
            group.turn = -1
            del self._groups[group.account]

    def offer(self, take: Callable[[Booking], bool], while_: Callable[[], bool], now: float) -> None:
        """Offers tickets in order, and removes those that are taken. A refusal skips the rest of its lane."""
        are_many = len(self._groups) > _MOST_GROUPS_IN_A_FULL_ROUND
        most_refusals = _MOST_REFUSALS if now < self._full_round_at else math.inf
        most_refusals = _GROUPS_IN_ROTATION if are_many else most_refusals
        heads: dict[_Group, list[_Entry]] = {}
        passed_over, refusals = [], 0
        while self._turns and refusals < most_refusals and while_():
            _, _, turn, group = self._turns[0]
            if turn != group.turn:
                heapq.heappop(self._turns)
                continue
            if group not in heads:
                heads[group] = sorted([lane.heap[0] for lane in group.lanes.values()])
            if not heads[group]:
                passed_over.append(heapq.heappop(self._turns))
                continue
            *_, booking, lane_key = heapq.heappop(heads[group])
            lane = group.lanes[lane_key]
            if not self._offer_head(booking, group, lane, take):
                refusals += 1
            elif lane.bookings:
                heapq.heappush(heads[group], lane.heap[0])
        for entry in passed_over:
            heapq.heappush(self._turns, entry)
        if refusals > _MOST_REFUSALS:
            self._full_round_at = now + _BETWEEN_FULL_ROUNDS_S + _AND_FOR_EACH_REFUSAL_S * refusals
        elif are_many and refusals == most_refusals:
            self._offer_in_rotation(take, while_, group.account[0])

    def _offer_head(
        self, booking: Booking, group: _Group, lane: _Lane, take: Callable[[Booking], bool]
    ) -> bool:
        booking.lane_since = min(booking.ticket.arrival, next(iter(lane.bookings)).ticket.arrival)
        if not take(booking):
            return False
        self.remove(booking)
        self._shares.served(group.account, booking.work_s)
        if group.bookings:
            self._await_turn(group)
        return True

    def _offer_in_rotation(
        self, take: Callable[[Booking], bool], while_: Callable[[], bool], priority: int
    ) -> None:
        """Nothing below `priority` may pass the tickets of that priority which the round did not reach."""
        for group in list(itertools.islice(self._groups.values(), _GROUPS_IN_ROTATION)):
            self._groups.move_to_end(group.account)
            for lane in list(group.lanes.values()) if group.account[0] <= priority else ():
                if while_():
                    self._offer_head(lane.heap[0][2], group, lane, take)
