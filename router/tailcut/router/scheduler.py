"""Decides when and where each request runs. It does no I/O and has no clock: the simulator runs it as it is.

The rules:

1. Requests go in order of priority, then of due time: arrival plus a delay that grows with predicted length,
   up to `maxDelay`. Nothing that arrives after a request's due time can be ahead of it.
2. A request is dispatched as soon as any replica has a free slot and KV room; `place` says which.
3. While short requests are arriving, the short pool keeps a few slots for them and takes no very long prompt.
4. Once a request has waited `maxDelay`, rule 3 no longer applies to it and it no longer waits for KV room,
   so that smaller requests cannot starve it.

After any call that could free or claim a slot, call `dispatch`. While requests wait, call it on a timer too.
"""

import math

from tailcut.core.routing import RouterConfig
from tailcut.core.spec import seconds
from tailcut.router.affinity import cached_tokens
from tailcut.router.place import PREFILL_QUEUE_TOKENS, Placement
from tailcut.router.queue import Queue
from tailcut.router.ticket import Replica, Ticket
from tailcut.router.trust import Trust

TICK_S = 0.05
RAMP_S = 4.0
DELAY_PER_SERVICE_SECOND = 2.0
DELAY_PER_PROMPT_TOKEN_S = 2e-4
"""A prefill holds up a whole batch, so it weighs more than its own time."""
RESERVE_SHARE = 0.25
"""The most of the short pool's slots that is kept."""
SHORT_TRAFFIC_MEMORY_S = 2.0
OUTRUN_FACTOR = 4


def _rounded_up(tokens: int) -> int:
    """To one of four sizes in each doubling, so that requests of about one size share a lane."""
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
        self._slots = [0] * len(config.pools)
        self._short_free = 0
        self._short_running = 0
        self._short_tokens = 0.0
        """Predicted tokens of recent short arrivals, decayed to `_short_seen`."""
        self._short_seen = -math.inf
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
        ticket.kv_tokens = _rounded_up(ticket.prompt_tokens + ticket.predicted * ticket.width)
        if self._is_short(ticket):
            self._short_tokens = self._recent_short_tokens(now) + ticket.predicted
            self._short_seen = now
        self._enqueue(ticket)

    def is_over_limit(self) -> bool:
        """Whether more requests wait than may. The caller then takes back the one it has just submitted."""
        return len(self.queue) + self._queued_in_engines() > self._routing.max_queue

    def dispatch(self, now: float) -> list[Ticket]:
        """Gives a replica to every waiting ticket that can have one now, and returns those tickets."""
        for replica in list(self._ramping):
            self._set_limit(replica, now)
        started: list[Ticket] = []
        ours = self._routing.policy == "tailcut"

        def take(ticket: Ticket) -> bool:
            replica = self._place(ticket, now) if ours else self._place_plainly(ticket)
            if replica:
                self.start(ticket, replica, now)
                started.append(ticket)
            return replica is not None

        if self.queue and (not ours or self._placement.any_free()):
            self.queue.offer(take, self._placement.any_free if ours else lambda: True)
        return started

    def start(self, ticket: Ticket, replica: Replica, now: float) -> None:
        ticket.started = now
        ticket.prefill_tokens = max(0, ticket.prompt_tokens - cached_tokens(replica, ticket.prefix))
        self._charge(ticket, replica)
        self.running[ticket] = None
        self._short_running += self._is_short(ticket)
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
            self._short_running -= self._is_short(ticket)
            self._release(ticket)
            if tokens:
                self.trust.observe(ticket.predicted, tokens // ticket.width)
                self._served[0] = 0.99 * self._served[0] + now - ticket.started
                self._served[1] = 0.99 * self._served[1] + tokens / ticket.width
                self.seconds_per_token = self._served[0] / self._served[1]

    def to_move(self, now: float) -> list[Ticket]:
        """Answers in the short pool that should give their slot to a waiting short request."""
        if not (self._routing.rebalance and self.queue and len(self._pools) > 1 and self._slots[-1]):
            return []
        waiting = [ticket.priority for ticket in self.queue if self._is_short(ticket)]
        floor = self._pools[0].up_to_tokens or 0
        outrun = [
            ticket
            for ticket in (self.running if waiting else ())
            if ticket.movable
            and ticket.replica
            and ticket.replica.pool == 0
            and (now - ticket.started) / self.seconds_per_token
            > max(OUTRUN_FACTOR * ticket.predicted, ticket.p90, 2 * floor)
            and ticket.priority >= min(waiting)
        ][: len(waiting)]
        for ticket in outrun:
            ticket.movable = False
        return outrun

    def _is_long_prompt(self, ticket: Ticket) -> bool:
        return ticket.prompt_tokens > self._routing.long_prompt_tokens

    def _is_short(self, ticket: Ticket) -> bool:
        return ticket.home == 0 and not self._is_long_prompt(ticket)

    def _recent_short_tokens(self, now: float) -> float:
        return self._short_tokens * math.exp((self._short_seen - now) / SHORT_TRAFFIC_MEMORY_S)

    def _reserve(self, now: float) -> int:
        """Free slots to keep: as many as short traffic keeps busy, less those that it has now."""
        if now - self._short_seen > SHORT_TRAFFIC_MEMORY_S:
            return 0
        busy = self._recent_short_tokens(now) * self.seconds_per_token / SHORT_TRAFFIC_MEMORY_S
        busy *= self.trust.value
        return min(math.ceil(busy) - self._short_running, int(RESERVE_SHARE * self._slots[0]))

    def _allowed(self, ticket: Ticket) -> tuple[int, ...]:
        """Pools whose context window fits. If none does, the largest: the engine has the last word."""
        need = min(ticket.prompt_tokens + (ticket.max_tokens or ticket.p90), max(self._context))
        pools = tuple(pool for pool, context in enumerate(self._context) if context and context >= need)
        return pools[-1:] if ticket.moved else pools

    def _enqueue(self, ticket: Ticket) -> None:
        kind = (self._is_short(ticket), self._is_long_prompt(ticket))
        self.queue.push(ticket, (kind, ticket.kv_tokens, self._allowed(ticket), ticket.avoid))

    def _place(self, ticket: Ticket, now: float) -> Replica | None:
        pools = self._allowed(ticket)
        overdue = now - ticket.arrival >= self._max_delay_s
        long_prompt = self._is_long_prompt(ticket)
        if len(pools) > 1 and pools[0] == 0 and not overdue and not self._is_short(ticket):
            short_traffic = now - self._short_seen <= SHORT_TRAFFIC_MEMORY_S
            if (long_prompt and short_traffic) or self._short_free <= self._reserve(now):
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
            self._short_free += max(0, replica.limit - replica.in_flight) - free_before
        self._placement.refresh(replica)

    def _fleet_changed(self) -> None:
        before, self._slots = self._context, [0] * len(self._pools)
        self._context = [0.0] * len(self._pools)
        for replica in self.replicas.values():
            window = replica.context_tokens or math.inf
            self._context[replica.pool] = min(self._context[replica.pool] or window, window)
            self._slots[replica.pool] += replica.slots
        if self._context != before:
            for ticket in list(self.queue):
                self.queue.remove(ticket)
                self._enqueue(ticket)
