"""A replica, as the scheduler sees it: what runs there, what it has cached, and how much more it may take.

Slots and KV are its limits. Its limit is below its slots in three cases: while it starts gradually, while it
is a laggard, and while its engine reports a queue of its own that the router cannot explain, as when `slots`
is set too high or other clients call it directly.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from tailcut.core.kvcache import KvCache
from tailcut.core.prompt import Prefix
from tailcut.core.spec.service import ADAPTERS_AT_ONCE
from tailcut.core.target import Target
from tailcut.router.schedule.meter import Meter, Prefill
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.schedule.timing import Timing

RAMP_S = 4.0
ASSUMED_KV_TOKENS = 400_000
"""For an engine that does not say."""
_MAX_UNUSED_BLOCKS = 4096
_LEAST_BELIEVED_TOKENS = 256
"""A smaller hit says little about the cache: block sizes alone move it as much."""
_BELIEF_MEMORY = 10
"""Answers."""


class ExactView(Protocol):
    """What only a simulated engine can say at every moment. Rivals are given it; Tailcut is not."""

    def cached_tokens(self, prefix: Prefix) -> int: ...
    def load(self) -> tuple[int, int]:
        """Waiting requests, and KV tokens in use."""


@dataclass(slots=True, eq=False)
class Replica:
    """A worker that is fit to serve."""

    url: str
    pool: str
    slots: int
    serves: frozenset[Target]
    zone: str = ""
    context_tokens: int | None = None
    kv_tokens: int | None = None
    ramp_from: float | None = None
    """When its gradual start began. None once that is over."""
    exact: ExactView | None = None

    # The scheduler's own.
    meter: Meter = field(init=False)
    serving: bool = False
    limit: int = 0
    """Slots that may be used now."""
    engine_limit: int | None = None
    """What the engine has been seen to run, while it has a queue of its own."""
    queued_reports: int = 0
    is_laggard: bool = False
    slowness: float = 1.0
    """Both as `laggards.py` sets them."""
    in_flight: int = 0
    running_context: float = 0.0
    """The tokens that its requests read in a step."""
    weight: float = 0.0
    """Of its requests together."""
    weighted_tokens: float = 0.0
    """Each request's weight times its expected length."""
    cache: KvCache = field(default_factory=KvCache)
    adapters_in_use: deque[str] = field(default_factory=lambda: deque(maxlen=ADAPTERS_AT_ONCE))
    """The latest that it was sent requests for."""
    cache_belief: float = 1.0
    """What the engine has reported as cached, over what `cache` said."""
    unshared_kv: int = 0
    kv_scale: float = 1.0
    """The engine's own KV use over `kv_charged`. It corrects for wrong estimates."""
    room: float = 0.0
    """KV tokens that one more request may take."""
    load: float = 0.0
    """How busy it was when its counts last changed."""

    @property
    def kv_charged(self) -> int:
        return self.cache.held_tokens + self.unshared_kv

    def cached_tokens(self, ticket: Ticket) -> float:
        return self.cache.find(ticket.prefix) * self.cache_belief

    def has_room_for(self, ticket: Ticket) -> bool:
        kv_tokens = ticket.kv_tokens
        return self.room >= kv_tokens or self.room >= kv_tokens - self.cache.find_held(ticket.prefix)

    def start(self, ticket: Ticket, timing: Timing, now: float) -> None:
        ticket.replica = self
        if adapter := ticket.target.adapter:
            if adapter in self.adapters_in_use:
                self.adapters_in_use.remove(adapter)
            self.adapters_in_use.append(adapter)
        ticket.cached_tokens = self.cache.find(ticket.prefix)
        cached = ticket.cached_tokens * self.cache_belief
        tokens, pairs = max(1.0, ticket.prompt_tokens - cached), ticket.pairs(cached)
        steps_s = tokens / self.meter.step_tokens * timing.step_s(self.in_flight, self.running_context)
        work_s = timing.prompt * tokens + timing.pair * pairs
        ticket.reading = None if ticket.streamed else self.meter.read(now, with_unfinished=True)
        self.meter.sent(ticket, Prefill(tokens, pairs, work_s, work_s + steps_s, ticket.streamed), now)
        self.cache.hold(ticket.prefix)
        self._count(ticket, 1)
        self.cache.evict_to((self.kv_tokens or ASSUMED_KV_TOKENS) - self.unshared_kv, _MAX_UNUSED_BLOCKS)

    def prefilled(self, ticket: Ticket, now: float) -> None:
        self.meter.prefilled(ticket, ticket.choices, ticket.context_tokens, now)
        ticket.reading = ticket.reading or self.meter.read(now)

    def stop(self, ticket: Ticket, now: float) -> None:
        if ticket in self.meter.prefills:
            self.meter.dropped(ticket, now)
        else:
            self.meter.add_answers(-ticket.choices, -ticket.context_tokens, now)
        self.cache.release(ticket.prefix)
        self._count(ticket, -1)

    def _count(self, ticket: Ticket, sign: int) -> None:
        self.in_flight += sign * ticket.choices
        self.running_context += sign * ticket.context_tokens
        self.weight += sign * ticket.weight
        self.weighted_tokens += sign * ticket.weight * ticket.expected
        self.unshared_kv += sign * (ticket.kv_tokens - (ticket.prefix[-1][1] if ticket.prefix else 0))
        if not self.in_flight:  # or rounding would leave a trace
            self.running_context = self.weight = self.weighted_tokens = 0.0

    def take_cache_report(self, ticket: Ticket, cached_share: float) -> None:
        """Takes the share of a prompt that the engine says was cached."""
        if ticket.cached_tokens >= _LEAST_BELIEVED_TOKENS:
            borne_out = min(1.0, cached_share * ticket.prompt_tokens / ticket.cached_tokens)
            self.cache_belief += (borne_out - self.cache_belief) / _BELIEF_MEMORY

    def update_room(self) -> None:
        """An idle replica takes any request: the engine has the last word on what fits."""
        if self.kv_tokens and self.in_flight:
            self.room = self.kv_tokens / self.kv_scale - self.kv_charged
        else:
            self.room = math.inf

    def update_limit(self, now: float) -> None:
        share = 1.0 if self.ramp_from is None else min(1.0, (now - self.ramp_from) / RAMP_S)
        if share == 1:
            self.ramp_from = None
        ramped = max(1, math.ceil(self.slots * share))
        self.limit = 1 if self.is_laggard else min(ramped, self.engine_limit or ramped)

    def take_report(self, waiting: int, kv_used: float | None, now: float) -> None:
        """Takes its engine's own figures. One report of a queue may be a passing prefill; two are not."""
        # A queue for prefill or KV needs no lower limit: placement sees those causes, and sees them end.
        unexplained = waiting and self.room > 0 and not self.meter.is_prefilling(now)
        self.queued_reports = self.queued_reports + 1 if unexplained else 0
        if self.queued_reports > 1:
            self.engine_limit = max(1, self.in_flight - waiting)
        elif self.engine_limit and not waiting:
            self.engine_limit = 2 * self.engine_limit if 2 * self.engine_limit < self.slots else None
        if kv_used and self.kv_tokens and not waiting and self.kv_charged > self.kv_tokens / 4:
            seen = min(4.0, max(0.05, kv_used * self.kv_tokens / self.kv_charged))
            self.kv_scale += (seen - self.kv_scale) / 2
