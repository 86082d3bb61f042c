"""Which replica runs a request: filter those that can, then pick the cheapest.

Costs are in KV tokens, the unit in which a decode step grows. For an 8B model on an H100, one more sequence
in a batch costs as much as 600 of them, and 15,000 of them make a step a tenth slower.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

from tailcut.router.affinity import Affinity, cached_tokens
from tailcut.router.ticket import Replica, Ticket

SEQUENCE_COST = 600
PREFILL_COST = 3
"""For each prompt token that has yet to be computed."""
PREFILL_QUEUE_TOKENS = 8192
"""Several steps' worth: a request sent behind this much prefill would only wait where it cannot be
ordered."""
HOME_MARGIN = 15_000
"""How much more loaded the home pool may be than an idle replica, and still be chosen."""
MARGINS_GONE_AT = 50_000
"""On a busy fleet any imbalance slows many answers, so the margins fade as its lightest load nears this."""
ZONE_MARGIN = 10_000
LONG_PROMPT_MARGIN = 150_000
"""How much more loaded another pool may be, and still take a very long prompt off the short pool."""
BACKED_UP_COST = 10_000_000
AFFINITY_GAIN = 30
"""The load that one cached token outweighs, beyond HOME_MARGIN."""
AFFINITY_MIN_TOKENS = 128

_load = attrgetter("load")


class Placement:
    def __init__(self, pools: int) -> None:
        self._free: list[dict[str, dict[Replica, None]]] = [{} for _ in range(pools)]
        """Replicas with a free slot, by pool and zone."""
        self._most_room: list[float | None] = [None] * pools
        self.affinity = Affinity()

    def any_free(self) -> bool:
        return any(self._free)

    def refresh(self, replica: Replica) -> None:
        """Must follow every change to a replica's counts."""
        used = replica.kv_charged * replica.kv_scale
        replica.load = used + SEQUENCE_COST * replica.in_flight + PREFILL_COST * replica.prefill_tokens
        if replica.queued_reports > 1:
            replica.load += BACKED_UP_COST
        known = replica.kv_tokens and replica.in_flight
        replica.room = ((replica.kv_tokens or 0) - used) / replica.kv_scale if known else math.inf
        zones = self._free[replica.pool]
        self._most_room[replica.pool] = None
        behind = replica.queues_for_prefill and replica.prefill_tokens >= PREFILL_QUEUE_TOKENS
        if replica.serving and replica.in_flight < replica.limit and not behind:
            zones.setdefault(replica.zone, {})[replica] = None
        elif replica in (free := zones.get(replica.zone, {})):
            del free[replica]
            if not free:
                del zones[replica.zone]

    def _room_in(self, pool: int) -> float:
        if (room := self._most_room[pool]) is None:
            rooms = (max(map(attrgetter("room"), free)) for free in self._free[pool].values())
            room = self._most_room[pool] = max(rooms, default=-math.inf)
        return room

    def choose(self, ticket: Ticket, pools: Sequence[int], long_prompt: bool) -> Replica | None:
        """The best replica in `pools` with a free slot and KV room."""

        def can_run(replica: Replica) -> bool:
            return replica.room >= ticket.kv_tokens and replica.url not in ticket.avoid

        def cost(replica: Replica) -> float:
            return (
                replica.load
                + fade * HOME_MARGIN * (replica.pool != ticket.home)
                + fade * ZONE_MARGIN * (replica.zone != ticket.zone)
                + LONG_PROMPT_MARGIN * (long_prompt and replica.pool == 0)
            )

        candidates = []
        # From the longest pool down, so that a tie among lenders spares the short pool.
        for pool in reversed(pools):
            known_room = self._most_room[pool]
            for free in (
                self._free[pool].values() if known_room is None or known_room >= ticket.kv_tokens else ()
            ):
                if can_run(lightest := min(free, key=_load)):
                    candidates.append(lightest)
                elif self._room_in(pool) >= ticket.kv_tokens:
                    candidates += [
                        r for r in free if r.room >= ticket.kv_tokens and r.url not in ticket.avoid
                    ]
        if not candidates:
            return None
        fade = max(0.01, 1 - min(map(_load, candidates)) / MARGINS_GONE_AT)
        best = min(candidates, key=cost)
        holders, tokens = self.affinity.holders(ticket.prefix)
        if holders and (saved := tokens - cached_tokens(best, ticket.prefix)) >= AFFINITY_MIN_TOKENS:
            bound = best.load + fade * HOME_MARGIN + AFFINITY_GAIN * saved
            usable = [r for r in holders if r.pool in pools and r.in_flight < r.limit and r.load <= bound]
            best = min(filter(can_run, usable), key=cost, default=best)
        return best

    def roomiest(self, ticket: Ticket, pools: Sequence[int]) -> Replica | None:
        """The replica with a free slot that is nearest to having KV room, unless it is already overfull."""
        most = max((self._room_in(pool) for pool in pools), default=0)
        free = (r for pool in pools for zone in self._free[pool].values() for r in zone) if most > 0 else ()
        return next((r for r in free if r.room == most and r.url not in ticket.avoid), None)
