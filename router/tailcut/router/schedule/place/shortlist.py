"""The few replicas that are worth pricing for a request, so that a decision among hundreds stays quick.

A replica is *free* while it has a slot, and *open* while it also has little prefill ahead. In a small fleet
every free replica is on the list. In a large one each pool gives its lightest open replica, its roomiest, and
a few others in turn, which is nearly as good as pricing them all.
"""

import heapq
import itertools
import math
from collections.abc import Iterable
from operator import attrgetter

from tailcut.router.schedule.replicas.replica import Replica

_ALL_UP_TO = 16
"""With up to this many free replicas, pricing them all costs less than the rest of a request's CPU."""
_IN_TURN = 2
"""Replicas of each pool that are priced in turn. Two more choices give most of the gain of many."""


class Shortlist:
    """Follows which replicas are free and open."""

    def __init__(self, pools: Iterable[str]) -> None:
        self._free: dict[str, dict[Replica, None]] = {pool: {} for pool in pools}
        self._open: dict[str, dict[Replica, None]] = {pool: {} for pool in self._free}
        self._roomiest: dict[str, Replica] = {}
        self._most_room: float | None = None
        self._opens_at: dict[Replica, float] = {}
        self._openings: list[tuple[float, int, Replica]] = []
        self._order = itertools.count()

    def refresh(self, replica: Replica, opens_at: float | None) -> None:
        """`opens_at` is when its prefill ahead will be little enough, and None if it has none."""
        free, opened = self._free[replica.pool], self._open[replica.pool]
        self._most_room = None
        if self._roomiest.get(replica.pool) is replica:
            del self._roomiest[replica.pool]
        if not (replica.serving and replica.in_flight < replica.limit):
            free.pop(replica, None)
            opened.pop(replica, None)
            self._opens_at.pop(replica, None)
            return
        free[replica] = None
        if replica.room > self._roomiest.get(replica.pool, replica).room:
            self._roomiest[replica.pool] = replica
        if opens_at is None:
            opened[replica] = None
            self._opens_at.pop(replica, None)
        elif opens_at != self._opens_at.get(replica):
            opened.pop(replica, None)
            self._opens_at[replica] = opens_at
            heapq.heappush(self._openings, (opens_at, next(self._order), replica))

    def any_open(self, now: float) -> bool:
        """Call it before `of`: it also opens the replicas whose time has come."""
        while self._openings and self._openings[0][0] <= now:
            opens_at, _, replica = heapq.heappop(self._openings)
            if self._opens_at.get(replica) == opens_at:
                self._open[replica.pool][replica] = None
        return any(self._open.values())

    def is_free(self, replica: Replica) -> bool:
        return replica in self._free[replica.pool]

    def roomiest(self, pool: str) -> Replica | None:
        if pool not in self._roomiest and self._free[pool]:
            self._roomiest[pool] = max(self._free[pool], key=attrgetter("room"))
        return self._roomiest.get(pool)

    def most_room(self) -> float:
        if self._most_room is None:
            self._most_room = max([r.room for r in map(self.roomiest, self._free) if r], default=-math.inf)
        return self._most_room

    def everything(self, pools: Iterable[str]) -> list[Replica]:
        return [replica for pool in pools for replica in self._free[pool]]

    def is_small(self) -> bool:
        return sum(map(len, self._free.values())) <= _ALL_UP_TO

    def of(self, pools: Iterable[str]) -> list[Replica]:
        found = []
        for pool in pools:
            if opened := self._open[pool]:
                found.append(min(opened, key=attrgetter("load")))
                for replica in list(itertools.islice(opened, _IN_TURN)):
                    opened[replica] = opened.pop(replica)
                    found.append(replica)
            if roomiest := self.roomiest(pool):
                found.append(roomiest)
        return found
