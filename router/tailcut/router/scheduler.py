"""Decides when and where each request runs. It does no I/O and has no clock: the simulator runs it as it is.

The rules:

1. Requests go in order of priority. Among equals, the tenant that has the fewest slots goes first. A tenant's
   requests go by due time: arrival plus a delay that grows with their size, up to `maxDelay`.
2. A request is dispatched as soon as any replica has a free slot and KV room; `place` says which.
3. While short requests are arriving, the short pool keeps a few slots for them and takes no very long prompt.
4. Once a request has waited `maxDelay`, rule 3 no longer applies to it and it no longer waits for KV room,
   so that smaller requests cannot starve it.

After any call that could free or claim a slot, call `dispatch`. While requests wait, call it on a timer too.
"""

import math
from collections import Counter

from tailcut.core.routing import RouterConfig
from tailcut.core.section import seconds
from tailcut.router import shedding
from tailcut.router.affinity import cached_tokens
from tailcut.router.place import PREFILL_QUEUE_TOKENS, Placement
from tailcut.router.queue import Queue
from tailcut.router.rebalance import outrunning
from tailcut.router.reserve import Reserve
from tailcut.router.ticket import Replica, Ticket
from tailcut.router.trust import Trust

TICK_S = 0.05
RAMP_S = 4.0
DELAY_PER_SERVICE_SECOND = 2.0
DELAY_PER_PROMPT_TOKEN_S = 2e-4
"""A prefill holds up a whole batch, so it weighs more than its own time."""


def _kv_tokens(ticket: Ticket) -> int:
    """Rounded up to one of four sizes in each doubling, so that requests of about one size share a lane."""
    tokens = ticket.prompt_tokens + ticket.predicted * ticket.width
    step = 1 << max(8, tokens.bit_length() - 3)
    return -(-tokens // step) * step


class Scheduler:
    def __init__(self, config: RouterConfig) -> None:
        self._routing = config.routing
        self._pools = config.pools
        self._max_delay_s = seconds(config.routing.max_delay)
        self._placement = Placement(len(config.pools))
        self.queue = Queue()
        self.replicas: dict[str, Replica] = {}
        self.running: dict[Ticket, None] = {}
        self.seconds_per_token = 0.02
        self._served = [0.0, 0.0]
        """Recent seconds of service, and the tokens that they gave."""
        self._ramping: set[Replica] = set()
        self._context = [0.0] * len(config.pools)
        """The context window of each pool, 0 while it has no replica."""
        planned = any(pool.context_tokens for pool in config.pools)
        self._planned_context = [pool.context_tokens or (math.inf if planned else 0) for pool in config.pools]
        self._slots = [0] * len(config.pools)
        self._reserve = Reserve()
        self._shedding = shedding.Shedding(self.queue, seconds(config.routing.queue_timeout))
        self._outage_s = config.outage_s
        self._last_served_at = -math.inf
        self._held: Counter[str] = Counter()
        """Slots, by tenant."""
        self._turn = 0
        self.trust = Trust()

    def add_replica(self, replica: Replica, now: float) -> None:
        """A replica that comes back keeps the count of what still runs on it."""
        self.remove_replica(replica.url)
        self.replicas[replica.url] = replica
        for ticket in [t for t in self.running if t.replica and t.replica.url == replica.url]:
            self._release(ticket)
            self._charge(ticket, replica)
        replica.serving = True
        if replica.ramp_from is not None:
            self._ramping.add(replica)
        self._set_limit(replica, now)
        self._fleet_changed()

    def remove_replica(self, url: str) -> None:
        """Gives it no more work. What runs on it goes on."""
        if replica := self.replicas.pop(url, None):
            replica.serving = False
            self._ramping.discard(replica)
            self._change(replica, limit=0)
            self._placement.affinity.forget(replica)
            self._fleet_changed()

    def report(self, url: str, waiting: int, kv_used: float | None, now: float) -> None:
        """Takes an engine's own figures. One report of a queue may be a passing prefill; two are not."""
        if (replica := self.replicas.get(url)) is None:
            return
        prefilling = replica.prefill_tokens >= PREFILL_QUEUE_TOKENS
        replica.queues_for_prefill |= bool(waiting and prefilling)
        # A queue for prefill or KV needs no lower limit: placement sees those causes, and sees them end.
        unexplained = waiting and replica.room > 0 and not prefilling
        replica.queued_reports = replica.queued_reports + 1 if unexplained else 0
        if replica.queued_reports > 1:
            replica.engine_limit = max(1, replica.in_flight - waiting)
        elif replica.engine_limit and not waiting:
            replica.engine_limit = (
                2 * replica.engine_limit if 2 * replica.engine_limit < replica.slots else None
            )
        if kv_used and replica.kv_tokens and not waiting and replica.kv_charged > replica.kv_tokens / 4:
            seen = min(4.0, max(0.05, kv_used * replica.kv_tokens / replica.kv_charged))
            replica.kv_scale += (seen - replica.kv_scale) / 2
        self._set_limit(replica, now)

    def submit(self, ticket: Ticket, now: float) -> None:
        delay_s = DELAY_PER_SERVICE_SECOND * ticket.predicted * self.seconds_per_token
        delay_s = (
            self.trust.value**2 * min(self._max_delay_s, delay_s)
            + DELAY_PER_PROMPT_TOKEN_S * ticket.prompt_tokens
        )
        ticket.due = ticket.arrival + min(self._max_delay_s, delay_s)
        ticket.kv_tokens = _kv_tokens(ticket)
        if self._is_short(ticket):
            self._reserve.arrived(ticket.predicted, now)
        self._enqueue(ticket)
        self._shedding.watch(ticket, now)

    def resume(self, ticket: Ticket, url: str, now: float) -> None:
        """Counts a ticket that already runs, perhaps on a replica that is leaving or not yet known."""
        ticket.kv_tokens = _kv_tokens(ticket)
        self._start(ticket, self.replicas.get(url) or Replica(url, 0, 0), now)

    def refusal_on_arrival(self, ticket: Ticket, now: float) -> tuple[Ticket, str] | None:
        """For a ticket that `dispatch` has left waiting: whom to refuse, if anyone, and why."""
        if not ticket.admitted and self._shedding.is_hopeless(ticket, now, len(self.running)):
            return ticket, shedding.LATE
        # A burst that only waits for prefills to pass has slots ready for it, and does not fill the queue.
        free = (
            sum(r.limit - r.in_flight for r in self.replicas.values() if r.queues_for_prefill and r.room > 0)
            if len(self.queue) > self._routing.max_queue
            else 0
        )
        full = (
            not ticket.admitted
            and len(self.queue) + self._queued_in_engines() - max(0, free) > self._routing.max_queue
        )
        return (self.queue.least_deserving() or ticket, shedding.FULL) if full else None

    def expired(self, now: float) -> list[tuple[Ticket, str]]:
        """Waiting tickets that should now be refused, and why."""
        late = dict(self._shedding.expired(now))
        if self.replicas or self._outage_s is None:
            self._last_served_at = now
        elif now - self._last_served_at > self._outage_s:
            late |= {t: shedding.OUTAGE for t in self.queue if now - t.arrival > self._outage_s}
        return list(late.items())

    def dispatch(self, now: float) -> list[Ticket]:
        """Gives a replica to every waiting ticket that can have one now, and returns those tickets."""
        for replica in list(self._ramping):
            self._set_limit(replica, now)
        started: list[Ticket] = []
        ours = self._routing.policy == "tailcut"

        def take(ticket: Ticket) -> bool:
            replica = self._place(ticket, now) if ours else self._place_plainly(ticket)
            if replica:
                self._start(ticket, replica, now)
                started.append(ticket)
            return replica is not None

        if self.queue and (not ours or self._placement.any_free()):
            self.queue.offer(take, self._placement.any_free if ours else lambda: True, self._held)
        return started

    def _start(self, ticket: Ticket, replica: Replica, now: float) -> None:
        ticket.started = now
        ticket.prefill_tokens = max(0, ticket.prompt_tokens - cached_tokens(replica, ticket.prefix))
        self._charge(ticket, replica)
        self.running[ticket] = None
        self._reserve.running += self._is_short(ticket)
        self._held[ticket.tenant] += ticket.width
        if replica.serving:
            self._placement.affinity.remember(replica, ticket.prefix)

    def prefilled(self, ticket: Ticket) -> None:
        if ticket.replica and ticket in self.running:
            ticket.replica.prefill_tokens -= ticket.prefill_tokens
            ticket.prefill_tokens = 0
            self._placement.refresh(ticket.replica)

    def finish(self, ticket: Ticket, now: float, tokens: int = 0) -> None:
        """Ends a ticket, waiting or running. `tokens` is the length of its answer, if that is known."""
        if ticket.waiting:
            self.queue.remove(ticket)
        elif ticket in self.running:
            del self.running[ticket]
            self._reserve.running -= self._is_short(ticket)
            self._held[ticket.tenant] -= ticket.width
            if not self._held[ticket.tenant]:
                del self._held[ticket.tenant]
            self._release(ticket)
            if tokens:
                self._shedding.served(ticket, now - ticket.started)
                self.trust.observe(ticket.predicted, tokens // ticket.width)
                self._served[0] = 0.99 * self._served[0] + now - ticket.started
                self._served[1] = 0.99 * self._served[1] + tokens / ticket.width
                self.seconds_per_token = self._served[0] / self._served[1]

    def to_move(self, now: float) -> list[Ticket]:
        """Answers in the short pool that should give their slot to a waiting short request."""
        if not (self._routing.rebalance and self.queue and len(self._pools) > 1 and self._slots[-1]):
            return []
        waiting = [ticket.priority for ticket in self.queue if self._is_short(ticket)]
        return outrunning(
            self.running, waiting, now, self.seconds_per_token, self._pools[0].up_to_tokens or 0
        )

    def _is_long_prompt(self, ticket: Ticket) -> bool:
        return ticket.prompt_tokens > self._routing.long_prompt_tokens

    def _is_short(self, ticket: Ticket) -> bool:
        return ticket.home == 0 and not self._is_long_prompt(ticket)

    def _allowed(self, ticket: Ticket) -> tuple[int, ...]:
        """Pools of its model whose context fits. If none ever could, the largest: the engine has the last
        word."""
        same = [index for index, pool in enumerate(self._pools) if pool.model == ticket.model]
        largest = max((self._context[pool] or self._planned_context[pool] for pool in same), default=0)
        need = max(1, min(ticket.prompt_tokens + (ticket.max_tokens or ticket.p90), largest))
        pools = tuple(pool for pool in same if self._context[pool] >= need)
        return pools[-1:] if ticket.moved else pools

    def _enqueue(self, ticket: Ticket) -> None:
        kind = (self._is_short(ticket), self._is_long_prompt(ticket), ticket.tenant)
        pools = self._allowed(ticket)
        if ticket.avoid and all(r.url in ticket.avoid for r in self.replicas.values() if r.pool in pools):
            ticket.avoid = ()  # or it would wait for ever
        self.queue.push(ticket, (kind, ticket.kv_tokens, pools, ticket.avoid))

    def _place(self, ticket: Ticket, now: float) -> Replica | None:
        pools = self._allowed(ticket)
        overdue = now - ticket.arrival >= self._max_delay_s
        long_prompt = self._is_long_prompt(ticket)
        if len(pools) > 1 and pools[0] == 0 and not overdue and not self._is_short(ticket):
            lends = self._reserve.can_lend(now, self._slots[0], self.seconds_per_token * self.trust.value)
            if not lends or (long_prompt and self._reserve.is_wanted(now)):
                pools = pools[1:]
        replica = self._placement.choose(ticket, pools, long_prompt)
        return self._placement.roomiest(ticket, pools) if overdue and replica is None else replica

    def _place_plainly(self, ticket: Ticket) -> Replica | None:
        pools = self._allowed(ticket)
        replicas = [r for r in self.replicas.values() if r.pool in pools and r.url not in ticket.avoid]
        if not replicas or self._queued_in_engines(1) > self._routing.max_queue:
            return None
        self._turn += 1
        first = self._turn % len(replicas)
        if self._routing.policy == "round-robin":
            return replicas[first]
        return min(replicas[first:] + replicas[:first], key=lambda replica: replica.in_flight)

    def _queued_in_engines(self, more: int = 0) -> int:
        return 0 if self._routing.policy == "tailcut" else max(0, len(self.running) + more - sum(self._slots))

    def _charge(self, ticket: Ticket, replica: Replica) -> None:
        ticket.replica = replica
        replica.kv_charged += ticket.kv_tokens
        replica.prefill_tokens += ticket.prefill_tokens
        self._change(replica, in_flight=ticket.width)

    def _release(self, ticket: Ticket) -> None:
        assert ticket.replica is not None
        ticket.replica.kv_charged -= ticket.kv_tokens
        ticket.replica.prefill_tokens -= ticket.prefill_tokens
        self._change(ticket.replica, in_flight=-ticket.width)

    def _set_limit(self, replica: Replica, now: float) -> None:
        share = 1.0 if replica.ramp_from is None else (now - replica.ramp_from) / RAMP_S
        if share >= 1:
            self._ramping.discard(replica)
        ramped = max(1, math.ceil(replica.slots * min(1.0, share)))
        self._change(replica, limit=min(ramped, replica.engine_limit or ramped))

    def _change(self, replica: Replica, *, in_flight: int = 0, limit: int | None = None) -> None:
        free_before = max(0, replica.limit - replica.in_flight)
        replica.in_flight += in_flight
        replica.limit = replica.limit if limit is None else limit
        if replica.pool == 0:
            self._reserve.free_slots += max(0, replica.limit - replica.in_flight) - free_before
        self._placement.refresh(replica)

    def _fleet_changed(self) -> None:
        before, self._slots = self._context, [0] * len(self._pools)
        self._context = [0.0] * len(self._pools)
        for replica in self.replicas.values():
            window = replica.context_tokens or math.inf
            self._context[replica.pool] = min(self._context[replica.pool] or window, window)
            self._slots[replica.pool] += replica.slots
        for ticket in [t for t in self.queue if t.avoid or self._context != before]:
            self.queue.remove(ticket)
            self._enqueue(ticket)
