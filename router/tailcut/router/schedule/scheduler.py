"""Takes each request from its arrival to its end: prices it, queues it, and asks a policy where it should go.

A request is priced when it arrives: its weight, its GPU time, and when it is due. A larger one is due later,
by at most `maxDelay`, and that bounds how far its tenant's later requests can pass it.

After any call that could free or claim a slot, call `dispatch`. While requests wait, call it on a timer too.
"""

import math
from collections.abc import Mapping

from tailcut.core.handoff import RENEWED_LEASE_S
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.core.stats import PoolStats
from tailcut.router.schedule.booking import Booking, Leg
from tailcut.router.schedule.costs.fits import DELAY_PER_PREFILL_SECOND, Costs
from tailcut.router.schedule.costs.trust import Trust
from tailcut.router.schedule.flex.tier import Flex
from tailcut.router.schedule.place.affinity import Affinity
from tailcut.router.schedule.place.placement import Placement
from tailcut.router.schedule.place.policy import Policy
from tailcut.router.schedule.place.rivals import RIVALS
from tailcut.router.schedule.place.sessions import Sessions
from tailcut.router.schedule.queue.order import Queue
from tailcut.router.schedule.queue.shedding import Shedding
from tailcut.router.schedule.queue.urgency import Urgency
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.roster import Roster
from tailcut.router.schedule.stats.demand import Demand
from tailcut.router.schedule.stats.tiers import TierTime
from tailcut.router.schedule.ticket import Answer, FirstLeg, Ticket

_DELAY_PER_DECODE_SECOND = 2.0
"""A request is due this many seconds later for each second of its predicted answer. On engines of few slots,
this is nearly all of the gain for short requests."""


def _size_class(tokens: float) -> int:
    """Each class spans a factor of 1.4. All sizes under 256 tokens share one."""
    return int(2 * math.log2(max(256.0, tokens)))


class Scheduler:
    """The state of one schedule. Every method is told the time."""

    def __init__(self, config: RouterConfig) -> None:
        self._max_queue = config.routing.max_queue
        self._max_delay_s = seconds(config.routing.max_delay)
        self._outage_s = config.outage_s
        self._stall_s = min(seconds(config.routing.stall_timeout), RENEWED_LEASE_S)
        self.pools = Pools(config)
        self.replicas = self.pools.replicas
        slots = {pool.name: pool.slots for pool in config.pools}
        self.costs = Costs(slots, {pool.name: pool.hardware for pool in config.pools})
        self.demand = Demand(self.pools, self.costs, config.goal)
        self.flex = Flex(config, self.pools, self.costs, self._refresh)
        self._tier_time = TierTime(self.pools.names, self.costs)
        self.trust = Trust()
        self.queue = Queue()
        self._urgency = Urgency(config.goal)
        self.roster = Roster(
            self.pools, self.costs, self.flex, self.queue, self._refresh, self._fleet_changed
        )
        self.running = self.roster.running
        self._affinity = Affinity()
        self.sessions = Sessions()
        self._policy: Policy
        if rival := RIVALS.get(config.routing.policy):
            self._policy = rival(self.pools, config.routing)
        else:
            self._policy = Placement(
                self.pools, self.costs, self.trust, self._affinity, self.sessions, config
            )
        self._shedding = Shedding(
            self.queue, self.pools, self.costs, seconds(config.routing.queue_timeout), self._urgency
        )
        self._last_served_at = -math.inf

    def each_second(self, span_s: float, now: float) -> None:
        """Call it about once a second, while this scheduler leads."""
        self._tier_time.sample(self.flex.spares.values(), span_s, now)
        self.sessions.end_idle(now)
        if self.pools.stop_awaiting(span_s):
            self._fleet_changed()
        self.roster.review_speeds(now)

    def add_figures(self, pools: Mapping[str, PoolStats]) -> None:
        """Adds to a ledger's snapshot what only the scheduler knows."""
        for name, offered in self.demand.snapshot(self.queue).items():
            pools[name].offered = offered
            pools[name].tier_seconds = dict(self._tier_time.seconds[name])

    def _price(self, booking: Booking, now: float) -> None:
        ticket = booking.ticket
        self.sessions.arrived(booking)
        holders = self._affinity.holders(ticket.prefix)
        if (own := self.replicas.get(booking.session_on)) and own not in holders:
            holders = (*holders, own)
        prefill_s = self.costs.price(booking, max([r.cached_tokens(booking) for r in holders], default=0))
        booking.shared_tokens = max([r.cache.find_held(ticket.prefix) for r in holders], default=0)
        decode_s = min(self._max_delay_s, _DELAY_PER_DECODE_SECOND * ticket.predicted * self.costs.token_s)
        delay_s = self.trust.value**2 * decode_s + DELAY_PER_PREFILL_SECOND * prefill_s
        booking.due = ticket.arrival + min(self._max_delay_s, delay_s)
        self._urgency.arrived(booking, now)

    def submit(self, ticket: Ticket, now: float) -> Booking:
        booking = Booking(ticket)
        self._price(booking, now)
        # One that has outgrown a context window is new demand, for a pool that may have no replica.
        if not booking.ticket.requeued or booking.ticket.too_small_context:
            self.demand.arrived(booking, now)
            self.flex.standard_arrived(booking, now)
        self._policy.arrived(booking, now)
        self._enqueue(booking)
        self._shedding.watch(booking, now)
        return booking

    def resume(self, ticket: Ticket, name: str, now: float) -> Booking:
        """Counts a request that already runs, perhaps on a replica that is leaving or not yet known."""
        booking = Booking(ticket, seen_from_start=False)
        self._price(booking, now)
        self._policy.arrived(booking, now)
        self._start(booking, self.roster.named(name, ticket.home), now)
        return booking

    def refusal_on_arrival(self, booking: Booking, now: float) -> tuple[Booking, Refusal] | None:
        """Says whom to refuse, if anyone, and why, now that `dispatch` has left this new request waiting."""
        if booking.ticket.requeued:
            return None
        if self._shedding.is_hopeless(booking, now):
            return booking, Refusal.LATE
        excess = len(self.queue) + self._queued_in_engines() - self._max_queue
        if excess > 0 and excess > self._slots_behind_prefills():
            return self.queue.least_deserving() or booking, Refusal.FULL
        return None

    def _slots_behind_prefills(self) -> int:
        """A burst that only waits for prefills to pass has slots ready, and does not fill the queue."""
        if not self._policy.keeps_to_slots:
            return 0
        return sum(r.limit - r.in_flight for r in self.replicas.values() if r.meter.prefills and r.room > 0)

    def expired(self, now: float) -> list[tuple[Booking, Refusal]]:
        """The waiting requests that should now be refused, and why."""
        late = self._shedding.expired(now)
        if self.replicas or self._outage_s is None:
            self._last_served_at = now
        elif now - self._last_served_at > self._outage_s:
            late |= {t: Refusal.OUTAGE for t in self.queue if now - t.ticket.arrival > self._outage_s}
        return list(late.items())

    def dispatch(self, now: float) -> dict[Booking, Replica]:
        """Starts every waiting request that can have a replica now. Returns them, with their replicas."""
        self.roster.ramp_up(now)
        for booking in self.roster.unseen_prefills.take_ended(now):
            self.prefilled(booking, now)
        started: dict[Booking, Replica] = {}

        def can_place_any() -> bool:
            return self._policy.can_place_any(now) and self._queued_in_engines(1) <= self._max_queue

        def take(booking: Booking) -> bool:
            replica = self._policy.choose(booking, now)
            if replica:
                self._start(booking, replica, now)
                started[booking] = replica
            return replica is not None

        if self.queue and can_place_any():
            self.queue.offer(take, can_place_any, now)
        return started

    def _start(self, booking: Booking, replica: Replica, now: float) -> None:
        booking.started = now
        replica.start(booking, self.costs.timings[replica.pool], now)
        self._put_on(booking, replica, now)
        self.sessions.started(booking, replica, now)
        self._policy.started(booking)
        self._urgency.started(booking, now)
        if not booking.shows_first_token:
            self.roster.unseen_prefills.expect(booking, replica.prefills_end_at(now))

    def _put_on(self, booking: Booking, replica: Replica, now: float) -> None:
        self.roster.put_on(booking, replica, now)
        self._affinity.remember(replica, booking.ticket.prefix)

    def hand_off(self, booking: Booking, first_leg: FirstLeg, now: float) -> Replica:
        """Ends a first leg and starts the second. Returns its replica, which may be the same one."""
        producer = self.running[booking]
        producer.prefilled(booking, now)
        if first_leg.cached_share is not None:
            producer.take_cache_report(booking, first_leg.cached_share)
        self.roster.take_off(booking, now)
        booking.leg = Leg.SECOND
        self.pools.allow(booking)
        chosen = self._policy.choose_second_leg(booking, producer, now)
        replica = chosen if first_leg.has_kv else producer
        replica.start_second_leg(booking, producer, self.costs.timings[replica.pool], now)
        self._put_on(booking, replica, now)
        return replica

    def stalled_transfers(self, now: float) -> list[Booking]:
        stalled = (key for r in self.replicas.values() for key in r.link.stalled(self._stall_s, now))
        return [key for key in stalled if isinstance(key, Booking)]

    def prefilled(self, booking: Booking, now: float) -> None:
        if replica := self.running.get(booking):
            replica.prefilled(booking, now)
            self._refresh(replica)

    def finish(self, booking: Booking, now: float, answer: Answer | None = None) -> None:
        """Ends a request, waiting or running. Only a whole one has an `answer` to learn from."""
        if booking in self.queue:
            self.queue.remove(booking)
            self._policy.ended(booking, had_started=False)
        elif replica := self.running.get(booking):
            if booking.seen_from_start:
                more_tokens = answer.tokens / booking.ticket.choices - booking.expected if answer else 0
                used_s = booking.work_s + more_tokens * booking.token_work_s
                self.queue.settle(booking, used_s if answer else min(used_s, now - booking.started))
            if answer and booking.seen_from_start:
                replica.prefilled(booking, now)
                self._learn(booking, replica, now, answer)
            self._policy.ended(booking, had_started=True)
            self.sessions.ended(booking)
            self.roster.take_off(booking, now)

    def _learn(self, booking: Booking, replica: Replica, now: float, answer: Answer) -> None:
        ticket = booking.ticket
        tokens, cached_share = answer.tokens, answer.cached_share
        length = max(1, tokens // ticket.choices)
        if answer.reads and ticket.choices == 1:
            replica.tokens_at_once.observe(tokens, answer.reads)
        if not booking.ended_choices:  # otherwise it lasted as long as its longest choice, which is unknown
            replica.answered(booking, answer, self.costs.timings[replica.pool], now)
            self.costs.answered(ticket, now - booking.started, tokens)
        self.trust.observe(ticket.predicted, length)
        cached_tokens = booking.cached_tokens * replica.cache_belief
        if cached_share is not None:
            cached_tokens = cached_share * ticket.prompt_tokens
            if booking.leg is Leg.WHOLE:
                replica.take_cache_report(booking, cached_share)
        self.sessions.answered(booking, cached_tokens, is_reported=cached_share is not None)
        self.demand.answered(booking, tokens, cached_tokens)
        self.flex.standard_answered(booking, cached_tokens, now)

    def _enqueue(self, booking: Booking) -> None:
        ticket = booking.ticket
        self.pools.allow(booking)
        # Requests share a lane when they are of one kind and size, and have their cache in the same place.
        kind = self.pools.is_short(ticket), self.pools.has_long_prompt(ticket)
        sizes = _size_class(booking.kv_tokens), _size_class(ticket.prompt_tokens) // 2
        holders = (
            self._affinity.holders(ticket.prefix) if booking.cached_tokens > ticket.prompt_tokens / 2 else ()
        )
        self.queue.push(booking, (kind, sizes, holders, booking.session_on, booking.places))

    def _queued_in_engines(self, more: int = 0) -> int:
        if self._policy.keeps_to_slots:
            return 0
        return max(0, len(self.running) + more - sum(self.pools.slots.values()))

    def _refresh(self, replica: Replica) -> None:
        replica.update_room()
        self._policy.refresh(replica)

    def _fleet_changed(self) -> None:
        self.pools.recount()
        self.flex.fleet_changed()
        for booking in list(filter(self.pools.is_outdated, self.queue)):
            self.queue.remove(booking)
            self._enqueue(booking)
