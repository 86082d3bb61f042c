"""Tailcut's policy: filter the replicas that can run a request, then pick the cheapest.

1. A request runs as soon as any replica has a free slot and KV room.
2. While short requests are arriving, the short pool keeps a few slots for them and takes no very long prompt.
3. Once a request has waited `maxDelay`, rule 2 no longer applies to it and it no longer waits for KV room,
   so that smaller requests cannot starve it.

Load is in KV tokens: 15,000 of them make a step of an 8B model on an H100 a tenth slower.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

from tailcut.router.schedule.affinity import Affinity, cached_tokens
from tailcut.router.schedule.costs import PREFILL_COST, SEQUENCE_COST, Costs
from tailcut.router.schedule.policy import Policy
from tailcut.router.schedule.pools import Pools
from tailcut.router.schedule.replica import PREFILL_QUEUE_TOKENS, Replica
from tailcut.router.schedule.reserve import Reserve
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.schedule.trust import Trust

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


class Placement(Policy):
    """Keeps the replicas that have a free slot at hand, so that a decision need not look at the others."""

    keeps_to_slots = True

    def __init__(
        self, pools: Pools, costs: Costs, trust: Trust, affinity: Affinity, max_delay_s: float
    ) -> None:
        super().__init__(pools)
        self._costs = costs
        self._trust = trust
        self._affinity = affinity
        self._max_delay_s = max_delay_s
        self._reserve = Reserve()
        self._free: dict[str, dict[str, dict[Replica, None]]] = {pool: {} for pool in pools.names}
        """By pool and zone."""
        self._most_room: dict[str, float | None] = dict.fromkeys(pools.names)

    def can_place_any(self) -> bool:
        return any(self._free.values())

    def arrived(self, ticket: Ticket, now: float) -> None:
        if self.pools.is_short(ticket):
            self._reserve.arrived(ticket.predicted, now)

    def started(self, ticket: Ticket) -> None:
        self._reserve.running += self.pools.is_short(ticket)

    def ended(self, ticket: Ticket) -> None:
        self._reserve.running -= self.pools.is_short(ticket)

    def choose(self, ticket: Ticket, now: float) -> Replica | None:
        pools, shortest = self.pools.allowed(ticket), self.pools.shortest
        overdue = now - ticket.arrival >= self._max_delay_s
        long_prompt = self.pools.has_long_prompt(ticket)
        if len(pools) > 1 and shortest in pools and not overdue and not self.pools.is_short(ticket):
            token_s = self._costs.token_s * self._trust.value
            lends = self._reserve.can_lend(now, self.pools.slots[shortest], token_s)
            if not lends or (long_prompt and self._reserve.is_wanted(now)):
                pools = tuple(pool for pool in pools if pool != shortest)
        replica = self._cheapest(ticket, pools, long_prompt)
        return self._roomiest(ticket, pools) if overdue and replica is None else replica

    def refresh(self, replica: Replica) -> None:
        if replica.pool == self.pools.shortest:
            self._reserve.note_free_slots(replica)
        used = replica.kv_charged * replica.kv_scale
        replica.load = used + SEQUENCE_COST * replica.in_flight + PREFILL_COST * replica.prefill_tokens
        if replica.queued_reports > 1:
            replica.load += BACKED_UP_COST
        zones = self._free[replica.pool]
        self._most_room[replica.pool] = None
        behind = replica.queues_for_prefill and replica.prefill_tokens >= PREFILL_QUEUE_TOKENS
        if replica.serving and replica.in_flight < replica.limit and not behind:
            zones.setdefault(replica.zone, {})[replica] = None
        elif replica in (free := zones.get(replica.zone, {})):
            del free[replica]
            if not free:
                del zones[replica.zone]

    def _room_in(self, pool: str) -> float:
        if (room := self._most_room[pool]) is None:
            rooms = (max(map(attrgetter("room"), free)) for free in self._free[pool].values())
            room = self._most_room[pool] = max(rooms, default=-math.inf)
        return room

    def _cheapest(self, ticket: Ticket, pools: Sequence[str], long_prompt: bool) -> Replica | None:
        """The best replica in `pools` with a free slot and KV room."""

        def can_run(replica: Replica) -> bool:
            fits = replica.room >= ticket.kv_tokens and ticket.target in replica.serves
            return fits and replica.url not in ticket.avoid

        def cost(replica: Replica) -> float:
            return (
                replica.load
                + fade * HOME_MARGIN * (replica.pool != ticket.home)
                + fade * ZONE_MARGIN * (replica.zone != ticket.zone)
                + LONG_PROMPT_MARGIN * (long_prompt and replica.pool == self.pools.shortest)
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
                    candidates += filter(can_run, free)
        if not candidates:
            return None
        fade = max(0.01, 1 - min(map(_load, candidates)) / MARGINS_GONE_AT)
        best = min(candidates, key=cost)
        holders, tokens = self._affinity.holders(ticket.prefix)
        if holders and (saved := tokens - cached_tokens(best, ticket.prefix)) >= AFFINITY_MIN_TOKENS:
            bound = best.load + fade * HOME_MARGIN + AFFINITY_GAIN * saved
            usable = [r for r in holders if r.pool in pools and r.in_flight < r.limit and r.load <= bound]
            best = min(filter(can_run, usable), key=cost, default=best)
        return best

    def _roomiest(self, ticket: Ticket, pools: Sequence[str]) -> Replica | None:
        """The replica with a free slot that is nearest to having KV room, unless it is already overfull."""
        most = max((self._room_in(pool) for pool in pools), default=0)
        free = (r for pool in pools for zone in self._free[pool].values() for r in zone) if most > 0 else ()
        return next((r for r in free if r.room == most and r.url not in ticket.avoid), None)
