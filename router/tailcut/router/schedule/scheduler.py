"""Keeps the queue and the count of what runs where, and asks a policy where each request should go.

Requests go in order of priority. Among equals, the tenant that has the fewest slots goes first. A tenant's
requests go by due time: arrival plus a delay that grows with their size, up to `maxDelay`.

After any call that could free or claim a slot, call `dispatch`. While requests wait, call it on a timer too.
"""

import math
from collections import Counter

from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.router.schedule.affinity import Affinity, cached_tokens
from tailcut.router.schedule.costs import Costs
from tailcut.router.schedule.placement import Placement
from tailcut.router.schedule.policy import Policy
from tailcut.router.schedule.pools import Pools
from tailcut.router.schedule.queue import Queue
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.rivals import RIVALS
from tailcut.router.schedule.shedding import Refusal, Shedding
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.schedule.trust import Trust

DELAY_PER_SERVICE_SECOND = 2.0


def _kv_tokens(ticket: Ticket) -> int:
    """Rounded up to one of four sizes in each doubling, so that requests of about one size share a lane."""
    tokens = ticket.prompt_tokens + ticket.predicted * ticket.choices
    step = 1 << max(8, tokens.bit_length() - 3)
    return -(-tokens // step) * step


class Scheduler:
    """The state of one schedule. Every method is told the time."""

    def __init__(self, config: RouterConfig, policy: type[Policy] | None = None) -> None:
        """`policy` stands in for the one that `config` names."""
        self._max_queue = config.routing.max_queue
        self._max_delay_s = seconds(config.routing.max_delay)
        self._outage_s = config.outage_s
        self.pools = Pools(config)
        self.replicas = self.pools.replicas
        self.costs = Costs(self.pools.names)
        self.trust = Trust()
        self.queue = Queue()
        self.running: dict[Ticket, None] = {}
        self._affinity = Affinity()
        if policy := policy or RIVALS.get(config.routing.policy):
            self._policy = policy(self.pools)
        else:
            self._policy = Placement(self.pools, self.costs, self.trust, self._affinity, self._max_delay_s)
        self._shedding = Shedding(self.queue, self.costs, seconds(config.routing.queue_timeout))
        self._ramping: set[Replica] = set()
        self._last_served_at = -math.inf
        self._held: Counter[str] = Counter()
        """Slots, by tenant."""

    def add_replica(self, replica: Replica, now: float) -> None:
        """A replica that comes back keeps the count of what still runs on it."""
        self.remove_replica(replica.url)
        self.replicas[replica.url] = replica
        for ticket in [t for t in self.running if t.replica and t.replica.url == replica.url]:
            self._release(ticket)
            self._charge(ticket, replica)
        replica.serving = True
        self._ramping.add(replica)
        self._set_limit(replica, now)
        self._fleet_changed()

    def remove_replica(self, url: str) -> None:
        """Gives it no more work. What runs on it goes on."""
        if replica := self.replicas.pop(url, None):
            replica.serving = False
            replica.limit = 0
            self._ramping.discard(replica)
            self._refresh(replica)
            self._affinity.forget(replica)
            self._fleet_changed()

    def report(
        self, url: str, waiting: int, kv_used: float | None, now: float, kv_tokens: int | None = None
    ) -> None:
        """Takes an engine's own figures."""
        if replica := self.replicas.get(url):
            replica.kv_tokens = kv_tokens or replica.kv_tokens
            replica.take_report(waiting, kv_used)
            self._set_limit(replica, now)

    def submit(self, ticket: Ticket, now: float) -> None:
        decode_delay_s = min(
            self._max_delay_s, DELAY_PER_SERVICE_SECOND * ticket.predicted * self.costs.token_s
        )
        delay_s = self.trust.value**2 * decode_delay_s + self.costs.order_delay_s(ticket.prompt_tokens)
        ticket.due = ticket.arrival + min(self._max_delay_s, delay_s)
        ticket.kv_tokens = _kv_tokens(ticket)
        self._policy.arrived(ticket, now)
        self._enqueue(ticket)
        self._shedding.watch(ticket, now)

    def resume(self, ticket: Ticket, url: str, now: float) -> None:
        """Counts a ticket that already runs, perhaps on a replica that is leaving or not yet known."""
        ticket.kv_tokens = _kv_tokens(ticket)
        self._start(ticket, self.replicas.get(url) or Replica(url, ticket.home, 0, frozenset()), now)

    def refusal_on_arrival(self, ticket: Ticket, now: float) -> tuple[Ticket, Refusal] | None:
        """For a ticket that `dispatch` has left waiting: whom to refuse, if anyone, and why."""
        if ticket.requeued:
            return None
        if self._shedding.is_hopeless(ticket, now, len(self.running)):
            return ticket, Refusal.LATE
        excess = len(self.queue) + self._queued_in_engines() - self._max_queue
        if excess > 0 and excess > self._slots_behind_prefills():
            return self.queue.least_deserving() or ticket, Refusal.FULL
        return None

    def _slots_behind_prefills(self) -> int:
        """A burst that only waits for prefills to pass has slots ready, and does not fill the queue."""
        if not self._policy.keeps_to_slots:
            return 0
        return sum(
            r.limit - r.in_flight for r in self.replicas.values() if r.queues_for_prefill and r.room > 0
        )

    def expired(self, now: float) -> list[tuple[Ticket, Refusal]]:
        """Waiting tickets that should now be refused, and why."""
        late = dict(self._shedding.expired(now))
        if self.replicas or self._outage_s is None:
            self._last_served_at = now
        elif now - self._last_served_at > self._outage_s:
            late |= {t: Refusal.OUTAGE for t in self.queue if now - t.arrival > self._outage_s}
        return list(late.items())

    def dispatch(self, now: float) -> list[Ticket]:
        """Gives a replica to every waiting ticket that can have one now, and returns those tickets."""
        for replica in list(self._ramping):
            self._set_limit(replica, now)
        started: list[Ticket] = []

        def can_place_any() -> bool:
            return self._policy.can_place_any() and self._queued_in_engines(1) <= self._max_queue

        def take(ticket: Ticket) -> bool:
            replica = self._policy.choose(ticket, now)
            if replica:
                self._start(ticket, replica, now)
                started.append(ticket)
            return replica is not None

        if self.queue and can_place_any():
            self.queue.offer(take, can_place_any, self._held)
        return started

    def _start(self, ticket: Ticket, replica: Replica, now: float) -> None:
        ticket.started = now
        ticket.prefill_tokens = max(0, ticket.prompt_tokens - cached_tokens(replica, ticket.prefix))
        self._charge(ticket, replica)
        self.running[ticket] = None
        self._policy.started(ticket)
        self._held[ticket.tenant] += ticket.choices
        if replica.serving:
            self._affinity.remember(replica, ticket.prefix)

    def prefilled(self, ticket: Ticket) -> None:
        if ticket.replica and ticket in self.running:
            ticket.replica.prefill_tokens -= ticket.prefill_tokens
            ticket.prefill_tokens = 0
            self._refresh(ticket.replica)

    def finish(self, ticket: Ticket, now: float, tokens: int = 0) -> None:
        """Ends a ticket, waiting or running. `tokens` is the length of its answer, if that is known."""
        if ticket in self.queue:
            self.queue.remove(ticket)
        elif ticket in self.running:
            del self.running[ticket]
            self._policy.ended(ticket)
            self._held[ticket.tenant] -= ticket.choices
            if not self._held[ticket.tenant]:
                del self._held[ticket.tenant]
            self._release(ticket)
            if tokens:
                self.costs.scheduled(ticket, now - ticket.started, tokens)
                self.trust.observe(ticket.predicted, tokens // ticket.choices)

    def _enqueue(self, ticket: Ticket) -> None:
        kind = (self.pools.is_short(ticket), self.pools.has_long_prompt(ticket), ticket.tenant)
        pools = self.pools.allowed(ticket)
        if ticket.avoid and all(r.url in ticket.avoid for r in self.replicas.values() if r.pool in pools):
            ticket.avoid = ()  # or it would wait for ever
        self.queue.push(ticket, (kind, ticket.kv_tokens, pools, ticket.avoid))

    def _queued_in_engines(self, more: int = 0) -> int:
        if self._policy.keeps_to_slots:
            return 0
        return max(0, len(self.running) + more - sum(self.pools.slots.values()))

    def _charge(self, ticket: Ticket, replica: Replica) -> None:
        ticket.replica = replica
        replica.kv_charged += ticket.kv_tokens
        replica.prefill_tokens += ticket.prefill_tokens
        replica.in_flight += ticket.choices
        self._refresh(replica)

    def _release(self, ticket: Ticket) -> None:
        assert ticket.replica is not None
        ticket.replica.kv_charged -= ticket.kv_tokens
        ticket.replica.prefill_tokens -= ticket.prefill_tokens
        ticket.replica.in_flight -= ticket.choices
        self._refresh(ticket.replica)

    def _set_limit(self, replica: Replica, now: float) -> None:
        replica.update_limit(now)
        if replica.ramp_from is None:
            self._ramping.discard(replica)
        self._refresh(replica)

    def _refresh(self, replica: Replica) -> None:
        replica.update_room()
        self._policy.refresh(replica)

    def _fleet_changed(self) -> None:
        context_before = self.pools.context
        self.pools.recount()
        for ticket in [t for t in self.queue if t.avoid or self.pools.context != context_before]:
            self.queue.remove(ticket)
            self._enqueue(ticket)
