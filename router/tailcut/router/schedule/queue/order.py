"""The router's one queue: by priority and objective, then by the GPU time that a tenant has had, then by
due time.

A priority and a class of objective (`urgency.py`) make a *band*, and a tenant's requests of one band a
*line*. Within a line, requests of like size and needs share a *lane*: when the head of a lane finds no
replica, nothing behind it would. So a round of offers looks at only a few heads, however many requests wait.
Heads that can never be placed must not hide the others, so some rounds look at all of them. Where there are
too many lines for that, each round also looks at a few in rotation.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.queue.shares import Account, Band, Shares

_MOST_REFUSALS = 24
"""A usual round stops after this many heads have found no replica, which keeps it under a millisecond."""
_MOST_LINES_IN_A_FULL_ROUND = 100
"""With more lines than this, no round looks at all of them, since that would stall the router."""
_LINES_IN_ROTATION = 12
"""A round then looks at this many heads in order, and this many lines in rotation, for the same CPU."""
_BETWEEN_FULL_ROUNDS_S = 0.1
"""The least time between rounds that look at every head. A request hidden by others waits about this long."""
_AND_FOR_EACH_REFUSAL_S = 2e-4
"""Each refused offer adds this to that time. It is twenty times an offer's CPU, which keeps full rounds
cheap."""
_Entry = tuple[float, int, Booking, Hashable]


@dataclass(slots=True)
class _Lane:
    heap: list[_Entry] = field(default_factory=list)
    bookings: OrderedDict[Booking, None] = field(default_factory=OrderedDict)
    """The same requests, in order of arrival."""


@dataclass(slots=True, eq=False)
class _Line:
    account: Account
    bookings: dict[Booking, None] = field(default_factory=dict)
    lanes: dict[Hashable, _Lane] = field(default_factory=dict)
    turn: int = -1
    """The number of its one entry in the heap of turns that still counts."""


class Queue:
    """The requests that wait."""

    def __init__(self) -> None:
        self._entries: dict[Booking, _Entry] = {}
        self._lines: OrderedDict[Account, _Line] = OrderedDict()
        self._turns: list[tuple[Band, float, int, _Line]] = []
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
        ticket = booking.ticket
        account = booking.band, ticket.tenant
        if (line := self._lines.get(account)) is None:
            line = self._lines[account] = _Line(account)
            self._lines.move_to_end(account, last=False)  # the rotation sees a newcomer first
            self._await_turn(line)
        entry = self._entries[booking] = (booking.due, next(self._order), booking, lane_key)
        lane = line.lanes.get(lane_key) or line.lanes.setdefault(lane_key, _Lane())
        heapq.heappush(lane.heap, entry)
        lane.bookings[booking] = None
        line.bookings[booking] = None
        self.predicted_tokens += ticket.predicted * ticket.choices
        self.work_s += booking.work_s

    def _await_turn(self, line: _Line) -> None:
        line.turn = next(self._order)
        heapq.heappush(self._turns, (line.account[0], self._shares.charged_s(line.account), line.turn, line))
        if len(self._turns) > 64 + 2 * len(self._lines):
            self._turns = sorted(turn for turn in self._turns if turn[2] == turn[3].turn)

    def settle(self, booking: Booking, used_s: float) -> None:
        """Charges a tenant the GPU time that its request turned out to use, in place of the estimate."""
        account = booking.band, booking.ticket.tenant
        self._shares.settle(account, used_s - booking.work_s)
        if line := self._lines.get(account):
            self._await_turn(line)

    def least_deserving(self) -> Booking | None:
        """Whom a full queue drops: the newest request of the last band, from its busiest tenant."""
        ranked = sorted(
            self._lines.values(), key=lambda line: (line.account[0], len(line.bookings)), reverse=True
        )
        return next((t for line in ranked for t in reversed(line.bookings) if not t.ticket.requeued), None)

    def remove(self, booking: Booking) -> None:
        """Takes a request out. Its entry stays in its lane's heap until it reaches the top, or many have
        piled up."""
        ticket = booking.ticket
        lane_key = self._entries.pop(booking)[3]
        line = self._lines[booking.band, ticket.tenant]
        lane = line.lanes[lane_key]
        del line.bookings[booking], lane.bookings[booking]
        self.predicted_tokens -= ticket.predicted * ticket.choices
        self.work_s = self.work_s - booking.work_s if self._entries else 0.0
        if len(lane.heap) > 64 + 2 * len(lane.bookings):
            lane.heap = sorted(self._entries[each] for each in lane.bookings)
        while lane.heap and self._entries.get(lane.heap[0][2]) is not lane.heap[0]:
            heapq.heappop(lane.heap)
        if not lane.bookings:
            del line.lanes[lane_key]
        if not line.bookings:
            line.turn = -1
            del self._lines[line.account]

    def offer(self, take: Callable[[Booking], bool], while_: Callable[[], bool], now: float) -> None:
        """Offers requests to `take` in order, and removes those taken. A refusal skips the rest of its
        lane."""
        are_many = len(self._lines) > _MOST_LINES_IN_A_FULL_ROUND
        most_refusals = _MOST_REFUSALS if now < self._full_round_at else math.inf
        most_refusals = _LINES_IN_ROTATION if are_many else most_refusals
        heads: dict[_Line, list[_Entry]] = {}
        passed_over, refusals = [], 0
        while self._turns and refusals < most_refusals and while_():
            _, _, turn, line = self._turns[0]
            if turn != line.turn:
                heapq.heappop(self._turns)
                continue
            if line not in heads:
                heads[line] = sorted([lane.heap[0] for lane in line.lanes.values()])
            if not heads[line]:
                passed_over.append(heapq.heappop(self._turns))
                continue
            *_, booking, lane_key = heapq.heappop(heads[line])
            lane = line.lanes[lane_key]
            if not self._offer_head(booking, line, lane, take):
                refusals += 1
            elif lane.bookings:
                heapq.heappush(heads[line], lane.heap[0])
        for entry in passed_over:
            heapq.heappush(self._turns, entry)
        if refusals > _MOST_REFUSALS:
            self._full_round_at = now + _BETWEEN_FULL_ROUNDS_S + _AND_FOR_EACH_REFUSAL_S * refusals
        elif are_many and refusals == most_refusals:
            self._offer_in_rotation(take, while_, line.account[0])

    def _offer_head(
        self, booking: Booking, line: _Line, lane: _Lane, take: Callable[[Booking], bool]
    ) -> bool:
        booking.lane_since = min(booking.ticket.arrival, next(iter(lane.bookings)).ticket.arrival)
        if not take(booking):
            return False
        self.remove(booking)
        self._shares.served(line.account, booking.work_s)
        if line.bookings:
            self._await_turn(line)
        return True

    def _offer_in_rotation(
        self, take: Callable[[Booking], bool], while_: Callable[[], bool], band: Band
    ) -> None:
        """Looks at the next few lines. None of a later band may pass those that the round did not
        reach."""
        for line in list(itertools.islice(self._lines.values(), _LINES_IN_ROTATION)):
            self._lines.move_to_end(line.account)
            for lane in list(line.lanes.values()) if line.account[0] <= band else ():
                if while_():
                    self._offer_head(lane.heap[0][2], line, lane, take)
