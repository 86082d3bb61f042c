"""The queue of flex requests, which run only on time that standard requests leave.

1. Nothing starts while a standard request waits.
2. Where whole replicas can be lent (`lending.py`), flex work runs only on those. Otherwise it runs beside
   standard work on any replica, unless standard work depends on the caches that it would flush.
3. On each replica, `spare.py` says what may start, and what must leave when standard work comes. A request
   that must leave is *recalled*: it is forgotten here, and its lease comes again as a new one.

A replica that leaves the fleet has all its flex work recalled, so none of it delays a scale-down.
"""

import math
from collections import Counter
from collections.abc import Callable

from tailcut.core.kvcache import KvCache
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.core.target import Target
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.flex.lending import Lending
from tailcut.router.schedule.flex.spare import Spare, is_starved
from tailcut.router.schedule.queue.order import Queue
from tailcut.router.schedule.queue.shedding import Shedding
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import ASSUMED_KV_TOKENS, Replica
from tailcut.router.schedule.replicas.unseen import UnseenPrefills
from tailcut.router.schedule.ticket import Answer, Ticket


class Flex:
    """The flex tier. The dispatcher calls it as it does the scheduler, which tells it of standard work."""

    def __init__(
        self, config: RouterConfig, pools: Pools, costs: Costs, refresh: Callable[[Replica], None]
    ) -> None:
        """`refresh` takes a replica that has been lent or taken back."""
        settings = config.routing.flex
        self._max_queue = settings.max_queue
        self._slowdown = settings.max_slowdown_percent / 100
        self._pools = pools
        self._costs = costs
        self._refresh = refresh
        self.queue = Queue()
        self._shedding = Shedding(self.queue, pools, costs, seconds(settings.queue_timeout))
        self.running: dict[Booking, Spare] = {}
        self.spares: dict[str, Spare] = {}
        """One for each replica, by name."""
        self._lendings = {pool.target: Lending(self._slowdown) for pool in config.pools}
        self._unflushed = KvCache()
        self._waiting: Counter[Target] = Counter()
        self._recalled: list[Booking] = []
        self.recalls = 0
        self._unseen_prefills = UnseenPrefills()

    def _lending_of(self, pool: str) -> Lending:
        return self._lendings[self._pools.routes[pool].target]

    def _kv_of_a_replica(self, pool: str) -> float:
        return self._pools.kv_tokens.get(pool, 0) / self._costs.ranks[pool] or ASSUMED_KV_TOKENS

    # What the scheduler tells it.

    def add_replica(self, replica: Replica) -> None:
        self.spares[replica.name] = Spare(replica, self._costs, self._slowdown)

    def remove_replica(self, replica: Replica) -> None:
        spare = self.spares.pop(replica.name)
        self._set_lent(replica, False)
        for booking in spare.running:
            del self.running[booking]
            self._recalled.append(booking)

    def fleet_changed(self) -> None:
        for booking in list(filter(self._pools.is_outdated, self.queue)):
            self.queue.remove(booking)
            self._enqueue(booking)

    def take_report(self, name: str, report: Report, now: float) -> None:
        self.spares[name].take_report(report, now)
        self._make_way(self.spares[name], now, for_a_prompt=False)

    def standard_arrived(self, booking: Booking, now: float) -> None:
        home = booking.ticket.home
        cache_share = (booking.kv_tokens - booking.cached_tokens) / self._kv_of_a_replica(home)
        offered_s = sum([self._costs.ranks[pool] * each_s for pool, each_s in booking.offered_s.items()])
        self._lending_of(home).arrived(offered_s, cache_share, now)
        if self._pools.lent:
            self._lend(now)

    def standard_started(self, replica: Replica, now: float) -> None:
        if spare := self.spares.get(replica.name):
            spare.standard_started(now)
            self._make_way(spare, now, for_a_prompt=True)

    def standard_answered(self, booking: Booking, cached_tokens: float, now: float) -> None:
        ticket = booking.ticket
        if self.is_active:
            cached_tokens = max(cached_tokens, self._cached_but_for_flex(booking))
        timing = self._costs.timings[ticket.home]
        saved_s = timing.prefill_s_of(ticket, 0) - timing.prefill_s_of(ticket, cached_tokens)
        self._lending_of(ticket.home).answered(saved_s, now - booking.started)

    def _cached_but_for_flex(self, booking: Booking) -> int:
        """What would have been cached with no flex work, which must not make the caches look worthless by
        flushing them."""
        ticket = booking.ticket
        cache, kv_tokens = self._unflushed, self._kv_of_a_replica(ticket.home)
        found = cache.find(ticket.prefix)
        cache.hold(ticket.prefix)
        cache.release(ticket.prefix)
        cache.evict_to(kv_tokens * len(self.spares))
        return found

    def standard_ended(self, replica: Replica, now: float) -> None:
        if spare := self.spares.get(replica.name):
            spare.standard_ended(now)

    def _make_way(self, spare: Spare, now: float, *, for_a_prompt: bool) -> None:
        while booking := spare.next_to_leave(for_a_prompt=for_a_prompt):
            self.running.pop(booking).stop(booking, now)
            self._recalled.append(booking)

    # What the dispatcher asks of it.

    def take_recalled(self) -> list[Booking]:
        recalled, self._recalled = self._recalled, []
        self.recalls += len(recalled)
        return recalled

    @property
    def is_active(self) -> bool:
        return bool(self.queue or self.running or self._recalled or self._pools.lent)

    def submit(self, ticket: Ticket, now: float) -> Booking:
        booking = Booking(ticket)
        self._costs.price(booking, 0)
        booking.due = booking.ticket.arrival
        if is_starved(booking):
            booking.held_until = now + 2 * booking.ticket.lost_s
        self._enqueue(booking)
        self._waiting[booking.target.base] += 1
        self._shedding.watch(booking, now)
        return booking

    def _enqueue(self, booking: Booking) -> None:
        self._pools.allow(booking)
        size = int(math.log2(max(256, booking.kv_tokens)))
        self.queue.push(booking, (size, booking.places, is_starved(booking)))

    def resume(self, ticket: Ticket, name: str, now: float) -> Booking:
        """Counts a request that an earlier leader started."""
        booking = Booking(ticket, seen_from_start=False)
        self._costs.price(booking, 0)
        if spare := self.spares.get(name):
            self._start(booking, spare, now)
        else:
            self._recalled.append(booking)
        return booking

    def refusal_on_arrival(self, booking: Booking, now: float) -> tuple[Booking, Refusal] | None:
        if booking.ticket.requeued or len(self.queue) <= self._max_queue:
            return None
        return self.queue.least_deserving() or booking, Refusal.FULL

    def expired(self, now: float) -> list[tuple[Booking, Refusal]]:
        return list(self._shedding.expired(now).items())

    def prefilled(self, booking: Booking, now: float) -> None:
        if spare := self.running.get(booking):
            spare.prefilled(booking, now)

    def finish(self, booking: Booking, now: float, answer: Answer | None = None) -> None:
        if booking in self.queue:
            self.queue.remove(booking)
            self._waiting[booking.target.base] -= 1
        elif spare := self.running.pop(booking, None):
            if answer and booking.seen_from_start:
                spare.answered(booking, answer, now)
            spare.stop(booking, now)

    def dispatch(self, now: float) -> dict[Booking, Replica]:
        """Starts every request that there is spare time for. Call it only while no standard request waits."""
        for booking in self._unseen_prefills.take_ended(now):
            self.prefilled(booking, now)
        hosts = self._lend(now)
        opened = [spare for spare in hosts if spare.is_open(now)] if self.queue else []
        started: dict[Booking, Replica] = {}

        def take(booking: Booking) -> bool:
            fitting = [s for s in opened if s.replica.may_run(booking) and s.can_start(booking, now)]
            if not fitting:
                return False
            spare = min(fitting, key=lambda s: (not s.is_quiet(now), s.flex.in_flight))
            self._start(booking, spare, now)
            self._waiting[booking.target.base] -= 1
            started[booking] = spare.replica
            if not spare.is_open(now):
                opened.remove(spare)
            return True

        self.queue.offer(take, lambda: bool(opened), now)
        return started

    def _start(self, booking: Booking, spare: Spare, now: float) -> None:
        booking.started = now
        spare.start(booking, now)
        self.running[booking] = spare
        if not booking.shows_first_token:
            self._unseen_prefills.expect(booking, spare.flex.meter.prefill_until)

    def _lend(self, now: float) -> list[Spare]:
        """Lends replicas or takes them back, and returns those that flex work may start on."""
        by_model: dict[Target, list[Spare]] = {target: [] for target in self._lendings}
        for spare in self.spares.values():
            by_model[self._pools.routes[spare.replica.pool].target].append(spare)
        hosts = []
        for target, spares in by_model.items():
            lending, count = self._lendings[target], 0
            if self._waiting[target] or any(spare.running for spare in spares):
                running = sum([spare.replica.in_flight / spare.replica.slots for spare in spares])
                count = lending.update(len(spares), running, now)
            spares.sort(key=self._readiness_to_lend)
            kept = len(spares) - count
            for place, spare in enumerate(spares):
                self._set_lent(spare.replica, place >= kept)
            if count or lending.can_share_caches(now):
                hosts += spares[kept:] or spares
        return hosts

    def _readiness_to_lend(self, spare: Spare) -> tuple[bool, int]:
        """The longest pool is lent first, which spares the short pool's slots and has the largest context.
        But a decode pool is lent last: standard answers need its speed, and flex work does not."""
        return spare.replica.role != "decode", self._pools.names.index(spare.replica.pool)

    def _set_lent(self, replica: Replica, is_lent: bool) -> None:
        if is_lent != (replica in self._pools.lent):
            self._pools.lent ^= {replica}
            self._refresh(replica)
