"""Tailcut's policy: where a request runs, and whether it should wait here first.

1. It goes to the replica where it adds the least weighted delay (`delay.py`), with small preferences for its
   home pool, the router's zone and a replica that has its adapter in use.
   Slots and KV are limits, not the measure of load. Where pools have roles, that may be two replicas in turn
   (`handoff.py`).
2. A session's turn stays with its cache, and other prompts are kept from pushing that out (`turns.py`).
3. It waits while that replica has prefill ahead. In the router, a more urgent request can still pass it.
4. A large prompt also waits, for a time in proportion to it, while it would stall many small requests or
   crowd sessions out.
5. While short requests are arriving, the short pool keeps a few slots for them.
6. Where objectives differ, it keeps the way clear for the tightest (`headway.py`).
7. Once a request has waited `maxDelay`, beyond any time that its objective leaves to spare, none of 3 to 5
   applies to it and it no longer waits for KV room, so that smaller requests cannot starve it. The same goes
   for those ahead of it in its lane.
8. It keeps off replicas that are lent to flex work, unless it would otherwise have to wait.

The constants were chosen in the simulator, on the traffic of docs/performance.md.
"""

import math
from collections import Counter

from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import DELAY_PER_PREFILL_SECOND, Costs
from tailcut.router.schedule.costs.trust import Trust
from tailcut.router.schedule.place.affinity import Affinity
from tailcut.router.schedule.place.delay import busyness
from tailcut.router.schedule.place.handoff import HandOffs, Option
from tailcut.router.schedule.place.headway import Headway
from tailcut.router.schedule.place.policy import Policy
from tailcut.router.schedule.place.reserve import Reserve
from tailcut.router.schedule.place.sessions import Sessions
from tailcut.router.schedule.place.shortlist import Shortlist
from tailcut.router.schedule.place.turns import Turns
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import Replica

# Shares by which a replica counts as dearer. Larger ones act as walls, and lengthen the tail.
_AWAY_FROM_HOME = 0.02
_OTHER_ZONE = 0.05
_LONG_PROMPT_IN_SHORT_POOL = 0.1
_ADAPTER_NOT_IN_USE = 0.3
"""An engine has to load it, and may first have to wait for another adapter's requests to end."""
_ALL_SLOTS_TAKEN = 0.02
"""It settles ties where more answers do not slow an engine: the fewest in flight then wins."""

_MOST_STALL = 3.0
"""A prompt is held if its prefill's seconds times the weights that it would stall exceed this. One second of
prefill beside two tiny requests is about that. Without the hold, short p99 is 18% longer on Mooncake."""
_LOOK_AGAIN_S = 0.02
"""How soon a held prompt is priced again. Pricing it at every event would cost much CPU and change little."""

_WORTH_WAITING_FOR = 0.25
"""A turn waits for KV room on a replica that has this share of its prompt."""
_NO_ROOM = 1e6
"""A cost above any real one, so that a replica with no KV room, or one that stands still, comes last."""
_LAST_ON_THE_SHORTLIST = 1e6
"""A load above any real one, for a replica that is lent to flex work."""


class Placement(Policy):
    """Applies the rules above."""

    keeps_to_slots = True

    def __init__(
        self,
        pools: Pools,
        costs: Costs,
        trust: Trust,
        affinity: Affinity,
        sessions: Sessions,
        config: RouterConfig,
    ) -> None:
        super().__init__(pools)
        self._costs = costs
        self._trust = trust
        self._affinity = affinity
        self._turns = Turns(pools.replicas, sessions, affinity, costs)
        self._max_delay_s = seconds(config.routing.max_delay)
        self._hand_offs = HandOffs(costs, config)
        self._reserve = Reserve()
        self._headway = Headway(pools, costs)
        self._shortlist = Shortlist(pools.names)
        self._priorities: Counter[int] = Counter()
        """How many requests of each priority wait or run."""

    def can_place_any(self, now: float) -> bool:
        return self._shortlist.any_open(now)

    def arrived(self, booking: Booking, now: float) -> None:
        ticket = booking.ticket
        self._priorities[ticket.priority] += 1
        self._headway.arrived(booking, now)
        if self.pools.is_short(ticket):
            self._reserve.arrived(ticket.predicted, now)

    def started(self, booking: Booking) -> None:
        self._reserve.running += self.pools.is_short(booking.ticket)

    def ended(self, booking: Booking, *, had_started: bool) -> None:
        self._hand_offs.forget(booking)
        ticket = booking.ticket
        self._priorities[ticket.priority] -= 1
        if not self._priorities[ticket.priority]:
            del self._priorities[ticket.priority]
        if had_started:
            self._reserve.running -= self.pools.is_short(ticket)

    def refresh(self, replica: Replica) -> None:
        if replica.pool in self.pools.shortest:
            self._reserve.note_free_slots(replica)
        timing = self._costs.timings[replica.pool]
        step_s = timing.step_s(replica.in_flight, replica.running_context)
        share_taken = _ALL_SLOTS_TAKEN * replica.in_flight / max(1, replica.slots)
        replica.load = busyness(step_s, timing, replica.meter.latest_prefill_share) + share_taken
        replica.load *= replica.slowness
        if replica in self.pools.lent:
            replica.load += _LAST_ON_THE_SHORTLIST
        opens_at = replica.opens_at(timing)
        self._shortlist.refresh(replica, None if self._takes_another_prompt(replica) else opens_at)

    def _takes_another_prompt(self, replica: Replica) -> bool:
        return len(replica.meter.prefills) < self.pools.routes[replica.pool].prefills_at_once

    def choose(self, booking: Booking, now: float) -> Replica | None:
        if (plan := self._plan(booking, now)) is None:
            return None
        self._hand_offs.take(booking, plan, now)
        return plan.replica

    def choose_second_leg(self, booking: Booking, producer: Replica, now: float) -> Replica:
        return self._hand_offs.choose_second_leg(booking, producer, self._consumers(booking), now)

    def _consumers(self, booking: Booking) -> list[Replica]:
        pools = self._hand_offs.decode_pools
        found = self._candidates(booking, pools) if pools and booking.ticket.may_hand_off else []
        return [replica for replica in found if not replica.stands_still]

    def _plan(self, booking: Booking, now: float) -> Option | None:
        if now - booking.lane_since >= self._max_delay_s + booking.spare_s:
            candidates = self._headway.without_those_kept_clear(
                booking, self._candidates(booking, booking.pools), now
            )
            return self._cheapest(booking, candidates, now, overdue=True)
        # A quick first look, so that requests which wait for KV cost little.
        if (
            now < booking.held_until
            or booking.kv_tokens - booking.cached_tokens > self._shortlist.most_room()
        ):
            return None
        candidates = self._candidates(booking, self._without_reserve(booking, now))
        candidates = self._headway.allowed(booking, self._with_its_sessions_replica(booking, candidates), now)
        lent = self.pools.lent
        if lent and (plan := self._unless_held(booking, [r for r in candidates if r not in lent], now)):
            return plan
        return self._unless_held(booking, candidates, now)

    def _unless_held(self, booking: Booking, candidates: list[Replica], now: float) -> Option | None:
        """Returns the cheapest plan, or None if the request should wait for its replica."""
        plan = self._cheapest(booking, candidates, now, overdue=False)
        if plan is None or not plan.replica.has_room_for(booking):
            return None
        replica = plan.replica
        if self._headway.goes_at_once(booking, replica, now):
            return plan
        is_behind = replica.opens_at(self._costs.timings[replica.pool]) > now
        if is_behind and not self._takes_another_prompt(replica):
            return None
        prefill_s = plan.prefill_s * replica.checks.prefill_belief
        if prefill_s * replica.weight > _MOST_STALL and self._hold(booking, prefill_s, now):
            replica.held_a_prompt = True
            return None
        # What confirms this hold is the misses that engines report, and not a queue in this engine.
        if self._turns.would_crowd(replica, plan.prefill_s, now) and self._hold(booking, plan.prefill_s, now):
            return None
        return plan

    def _hold(self, booking: Booking, prefill_s: float, now: float) -> bool:
        """Holds a large prompt back for a moment, unless it has waited enough or outranks some requests."""
        ticket = booking.ticket
        if ticket.priority < max(self._priorities) or now - ticket.arrival >= self._longest_hold_s(
            booking, prefill_s
        ):
            return False
        booking.held_until = now + _LOOK_AGAIN_S
        return True

    def _longest_hold_s(self, booking: Booking, prefill_s: float) -> float:
        """For how long after its arrival a large prompt may be held.

        One that could meet an objective for first tokens is held for at most half of the time that it has to
        spare. One with a deadline is held for at most a quarter of that, so that the hold never gets it shed.
        """
        slack_s = self._hand_offs.first_token_within_s(booking) - prefill_s
        limits_s = slack_s / 2 if slack_s > 0 else math.inf, booking.ticket.deadline_s / 4 or math.inf
        return min(DELAY_PER_PREFILL_SECOND * prefill_s, *limits_s)

    def _without_reserve(self, booking: Booking, now: float) -> tuple[str, ...]:
        pools, shortest = booking.pools, self.pools.shortest
        if len(pools) == 1 or self.pools.is_short(booking.ticket):
            return pools
        slots = sum([self.pools.slots[pool] for pool in shortest])
        if self._reserve.can_lend(now, slots, self._costs.token_s * self._trust.value):
            return pools
        return tuple(pool for pool in pools if pool not in shortest) or pools

    def _candidates(self, booking: Booking, pools: tuple[str, ...]) -> list[Replica]:
        shortlist = self._shortlist
        # From the longest pool down, so that a tie among lenders spares the short pool.
        if shortlist.is_small() or booking.avoid or booking.target.adapter or booking.least_context:
            found = shortlist.everything(reversed(pools))
        else:
            found = shortlist.of(reversed(pools))
            found += [
                r
                for r in self._affinity.holders(booking.ticket.prefix)
                if r.pool in pools and shortlist.is_free(r)
            ]
        return [r for r in found if r.may_run(booking)]

    def _with_its_sessions_replica(self, booking: Booking, candidates: list[Replica]) -> list[Replica]:
        """Neither the shortlist nor the short pool's reserve may keep a turn from its cache."""
        own = self.pools.replicas.get(booking.session_on)
        is_missing = own and own not in candidates and self._shortlist.is_free(own) and own.may_run(booking)
        return [*candidates, own] if own and is_missing else candidates

    def _cheapest(
        self, booking: Booking, candidates: list[Replica], now: float, *, overdue: bool
    ) -> Option | None:
        """A replica with no KV room comes last, unless it has the cache of the request's session."""
        ticket = booking.ticket
        is_turn = self._turns.is_turn(booking)
        spared = self.pools.shortest if self.pools.has_long_prompt(ticket) else []
        homes = self.pools.homes
        best, least = None, math.inf
        consumers = [] if overdue else self._consumers(booking)
        for option in self._hand_offs.options(booking, candidates, consumers, now):
            replica = option.replica
            cost = option.cost * (
                1
                + _AWAY_FROM_HOME * (homes[replica.pool] != homes[ticket.home])
                + _OTHER_ZONE * (replica.zone != ticket.zone)
                + _LONG_PROMPT_IN_SHORT_POOL * (replica.pool in spared)
                + _ALL_SLOTS_TAKEN * replica.in_flight / replica.limit
            )
            if (adapter := booking.target.adapter) and adapter not in replica.adapters_in_use:
                cost *= 1 + _ADAPTER_NOT_IN_USE
            if replica.stands_still:
                cost += _NO_ROOM
            cost += self._turns.cost_on(replica, booking, option.prefill_s, is_turn=is_turn)
            if not replica.has_room_for(booking):
                if overdue and replica.room <= 0:
                    continue
                if is_turn and replica.cached_tokens(booking) > _WORTH_WAITING_FOR * ticket.prompt_tokens:
                    step_s = self._costs.timings[replica.pool].step_s(
                        replica.in_flight, replica.running_context
                    )
                    cost += booking.weight * booking.expected * step_s  # until an answer there ends
                else:
                    cost += _NO_ROOM * (2 - replica.room / booking.kv_tokens)
            if cost < least:
                best, least = option, cost
        return best
