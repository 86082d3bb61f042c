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
from tailcut.core.ranks import worker_and_rank
from tailcut.core.spec.roles import Role
from tailcut.core.spec.service import ADAPTERS_AT_ONCE
from tailcut.core.target import Target
from tailcut.router.schedule.booking import Booking, Leg
from tailcut.router.schedule.costs.fits import Ratio
from tailcut.router.schedule.costs.link import Link, Transfer
from tailcut.router.schedule.costs.meter import Meter, Prefill, Reading
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.replicas.checks import Checks, Report
from tailcut.router.schedule.replicas.hosttier import HostTier
from tailcut.router.schedule.replicas.slots import SlotFinder
from tailcut.router.schedule.ticket import Answer

RAMP_S = 4.0
"""A new replica's slots open over this time. It looks the emptiest, and would otherwise get a whole
backlog."""
MANY_WAITING = 0.04
"""Many wait when this share of all requests does. Holding fewer back cannot cost much more throughput."""
ASSUMED_KV_TOKENS = 400_000
"""The KV of an engine that does not report its own. It is about an 8B model's on an H100."""
_ONE_STEP_S = 0.03
"""About the longest that a step takes when it computes no prompt."""
_NEARLY_FULL_KV = 2 / 3
"""An engine that uses this share of its KV is not underused: requests may be waiting for room there, and
sending them sooner would push out the caches of sessions."""
_MAX_UNUSED_BLOCKS = 4096
"""The most cached prefix keys that are remembered for one replica, to bound the router's memory."""
_LEAST_BELIEVED_TOKENS = 256
"""A smaller hit says little about the cache: block sizes alone move it as much."""
_BELIEF_MEMORY = 10
"""In answers. It is short, so that an engine whose cache is off or was flushed is soon seen to be so."""
_MOST_TOKENS_AT_ONCE = 8
"""Speculative decoding gives up to about this many in a step. More means that something gathers them, so
the first read of a stream comes long after its prefill has ended."""


class ExactView(Protocol):
    """What only a simulated engine can say at every moment. Rivals are given it; Tailcut is not."""

    def cached_tokens(self, prefix: Prefix) -> int: ...
    def load(self) -> tuple[int, int]:
        """Returns how many requests wait in the engine, and how many tokens of KV are in use."""


@dataclass(slots=True, eq=False)
class Replica:
    """A worker that is fit to serve, or one data-parallel rank of it. Each has its own cache and batch."""

    name: str
    """As `core/ranks.py` spells it."""
    pool: str
    slots: int
    serves: frozenset[Target]
    zone: str = ""
    context_tokens: int | None = None
    kv_tokens: int | None = None
    ranks: int = 1
    """How many its worker has."""
    slot_finder: SlotFinder | None = None
    """It sets `slots`, where the spec does not."""
    ramp_from: float | None = None
    """When its gradual start began. None once that is over."""
    exact: ExactView | None = None
    stands_still: bool = False
    """Its engine is loading an adapter, and advances no request meanwhile."""

    # The scheduler's own.
    meter: Meter = field(init=False)
    role: Role | None = None
    link: Link = field(default_factory=Link)
    serving: bool = False
    limit: int = 0
    """How many of its slots may be used now."""
    checks: Checks = field(default_factory=Checks)
    held_a_prompt: bool = False
    """Whether, since the last report, a prompt was held back so that it would not stall the answers here."""
    is_laggard: bool = False
    slowness: float = 1.0
    """How many times longer than its pool's costs say its work is taken to last."""
    laggards_limit: int | None = None
    """The slots that it may use as a laggard. `speeds.py` sets these three."""
    tokens_at_once: Ratio = field(default_factory=lambda: Ratio(1.0, _BELIEF_MEMORY))
    """The tokens that its streams have lately delivered in one read."""
    in_flight: int = 0
    running_context: float = 0.0
    """The tokens that its requests read in a step."""
    weight: float = 0.0
    """The sum of its requests' weights."""
    weighted_tokens: float = 0.0
    """The sum over its requests of weight times expected length."""
    cache: KvCache = field(default_factory=KvCache)
    host: HostTier = field(init=False)
    adapters_in_use: deque[str] = field(default_factory=lambda: deque(maxlen=ADAPTERS_AT_ONCE))
    """The adapters that it was most lately sent requests for."""
    cache_belief: float = 1.0
    """How much of what `cache` predicts the engine has confirmed, from 0 to 1."""
    unshared_kv: int = 0
    room: float = 0.0
    """How many tokens of KV one more request may take."""
    load: float = 0.0
    """How busy it was when its counts last changed."""
    _readings: dict[Booking, Reading] = field(default_factory=dict)
    """The meter's totals at each request's first token, or at its start if that token will not be seen."""
    _latest_starts: deque[float] = field(default_factory=lambda: deque(maxlen=16))

    def __post_init__(self) -> None:
        self.host = HostTier(self.cache)

    @property
    def kv_charged(self) -> int:
        return self.cache.held_tokens + self.unshared_kv

    @property
    def may_be_underused(self) -> bool:
        """Whether nothing but estimates says that it could not start another request."""
        return self.in_flight < self.slots and not self.checks.is_confirmed_busy

    def may_run(self, booking: Booking) -> bool:
        if booking.least_context and (self.context_tokens or math.inf) < booking.least_context:
            return False
        if booking.avoid and worker_and_rank(self.name)[0] in booking.avoid:
            return False
        return self.pool in booking.pools and booking.target in self.serves

    def cached_tokens(self, booking: Booking) -> float:
        """On its GPUs or in host memory."""
        prefix = booking.ticket.prefix
        return (self.host.find(prefix) or self.cache.find(prefix)) * self.cache_belief

    def tokens_to_receive(self, booking: Booking) -> float:
        """In a hand-off, all that its GPUs lack crosses the link, even if its host cache has it."""
        return booking.ticket.prompt_tokens - self.cache.find(booking.ticket.prefix) * self.cache_belief

    def load_s(self, booking: Booking) -> float:
        """How long the request would wait for the part that is only in host memory. That stalls nobody."""
        prefix = booking.ticket.prefix
        in_either = self.host.find(prefix)
        return self.host.load_s(in_either - self.cache.find(prefix)) if in_either else 0.0

    def opens_at(self, timing: Timing) -> float:
        """When it will have so little prefill ahead that it should be sent another prompt."""
        return self.meter.prefill_until - timing.most_prefill_ahead_s / self.checks.prefill_belief

    def prefills_end_at(self, now: float) -> float:
        """When to take its prompts for done, if no first token will show it."""
        return self.meter.prefill_until - (1 - self.checks.prefill_belief) * (self.meter.prefill_until - now)

    def has_room_for(self, booking: Booking) -> bool:
        kv_tokens = booking.kv_tokens
        return self.room >= kv_tokens or self.room >= kv_tokens - self.cache.find_held(booking.ticket.prefix)

    def restart_s(self, timing: Timing, now: float) -> float:
        """How long a second leg waits for its first token here, apart from the transfer. It waits for the
        prompts ahead and the step in progress, and makes that token again."""
        return self.meter.prefill_ahead_s(now) + 2 * timing.step_s(self.in_flight, self.running_context)

    def start(self, booking: Booking, timing: Timing, now: float) -> None:
        """Starts a whole request, or a first leg."""
        ticket = booking.ticket
        on_gpus, remembered = self.cache.find(ticket.prefix), self.cache.find_evicted(ticket.prefix)
        if remembered > on_gpus:
            booking.evicted = on_gpus, remembered, self.cache.depth_of(ticket.prefix, remembered)
        booking.cached_tokens = self.host.find(ticket.prefix) or on_gpus
        cached = booking.cached_tokens * self.cache_belief
        tokens, pairs = max(1.0, ticket.prompt_tokens - cached), ticket.pairs(cached)
        steps_s = tokens / self.meter.step_tokens * timing.step_s(self.in_flight, self.running_context)
        work_s = timing.prompt * tokens + timing.pair * pairs
        is_seen = booking.leg is Leg.FIRST or self._would_show_first_token(booking)
        booking.shows_first_token = is_seen
        if not is_seen:
            self._readings[booking] = self.meter.read(now, with_unfinished=True)
        # The time to its first token teaches nothing if a load, or a hit that is in doubt, is a part of it.
        is_telling = is_seen and (remembered == on_gpus or not self.host.reach_tokens)
        self.meter.sent(booking, Prefill(tokens, pairs, work_s, work_s + steps_s, is_seen, is_telling), now)
        self._take(booking, now)

    def start_second_leg(self, booking: Booking, producer: "Replica", timing: Timing, now: float) -> None:
        """It has no prompt to compute. On its own producer, it has no KV to receive either."""
        is_seen = booking.shows_first_token = self._would_show_first_token(booking)
        if not is_seen:
            self._readings[booking] = self.meter.read(now, with_unfinished=True)
        if producer is not self:
            tokens = self.tokens_to_receive(booking)
            self.link.send(
                booking, Transfer(tokens, producer.name, self.restart_s(timing, now), is_seen), now
            )
        self.meter.add_answers(booking.open_choices, booking.context_tokens, now)
        self._take(booking, now)

    def _would_show_first_token(self, booking: Booking) -> bool:
        return booking.ticket.streamed and self.tokens_at_once.value <= _MOST_TOKENS_AT_ONCE

    def _take(self, booking: Booking, now: float) -> None:
        self._latest_starts.append(now)
        if adapter := booking.target.adapter:
            if adapter in self.adapters_in_use:
                self.adapters_in_use.remove(adapter)
            self.adapters_in_use.append(adapter)
        self.cache.hold(booking.ticket.prefix)
        self._count(booking, 1)
        self.cache.evict_to((self.kv_tokens or ASSUMED_KV_TOKENS) - self.unshared_kv, _MAX_UNUSED_BLOCKS)

    def prefilled(self, booking: Booking, now: float) -> None:
        """Takes a first token. Telling it of the same one again changes nothing."""
        if booking in self.meter.prefills:
            self.meter.prefilled(booking, booking.open_choices, booking.context_tokens, now)
        self.link.first_token(booking, now)
        if booking not in self._readings:
            self._readings[booking] = self.meter.read(now)

    def answered(self, booking: Booking, answer: Answer, timing: Timing, now: float) -> None:
        """Lets the meter and the link learn from a whole answer."""
        tokens = max(1, answer.tokens // booking.ticket.choices)
        since, is_streamed, waited_s = self._readings[booking], booking.shows_first_token, 0.0
        if booking.leg is Leg.SECOND and not is_streamed:
            # Where the engine does not say, only what is beyond twice its steps is put down to the transfer.
            beyond_s = now - since.at - 2 * tokens * timing.step_s(self.in_flight, self.running_context)
            waited_s = max(0.0, beyond_s) if answer.transfer_s is None else answer.transfer_s
            self.link.answered(booking, waited_s, now)
        self.meter.answered(since, tokens, now, streamed=is_streamed, idle_s=waited_s)

    def stop(self, booking: Booking, now: float) -> None:
        if booking in self.meter.prefills:
            self.meter.dropped(booking, now)
        else:
            self.meter.add_answers(-booking.open_choices, -booking.context_tokens, now)
        self._readings.pop(booking, None)
        self.link.ended(booking, now)
        self.cache.release(booking.ticket.prefix)
        self._count(booking, -1)

    def set_ended_choices(self, booking: Booking, ended: int, now: float) -> None:
        context_before, more_ended = booking.context_tokens, ended - booking.ended_choices
        self._count(booking, -1)
        booking.set_ended_choices(ended)
        self._count(booking, 1)
        if booking not in self.meter.prefills:
            self.meter.add_answers(-more_ended, booking.context_tokens - context_before, now)

    def _count(self, booking: Booking, sign: int) -> None:
        self.in_flight += sign * booking.open_choices
        self.running_context += sign * booking.context_tokens
        self.weight += sign * booking.weight
        self.weighted_tokens += sign * booking.weight * booking.tokens_here
        self.unshared_kv += sign * (
            booking.kv_tokens - (booking.ticket.prefix[-1][1] if booking.ticket.prefix else 0)
        )
        if not self.in_flight:  # or rounding would leave a trace
            self.running_context = self.weight = self.weighted_tokens = 0.0

    def take_cache_report(self, booking: Booking, cached_share: float) -> None:
        """Takes the share of a prompt that the engine says was cached."""
        self.host.take_hit_report(*booking.evicted, cached_share * booking.ticket.prompt_tokens)
        # What it says of evicted blocks has just corrected the host tier, and says nothing of the rest.
        expected = booking.evicted[0] if booking.evicted[1] else booking.cached_tokens
        if expected >= _LEAST_BELIEVED_TOKENS:
            borne_out = min(1.0, cached_share * booking.ticket.prompt_tokens / expected)
            self.cache_belief += (borne_out - self.cache_belief) / _BELIEF_MEMORY

    def update_room(self) -> None:
        """An idle replica takes any request: the engine has the last word on what fits."""
        if self.kv_tokens and self.in_flight:
            self.room = self.kv_tokens / self.checks.kv_scale - self.kv_charged
        else:
            self.room = math.inf

    def update_limit(self, now: float) -> None:
        share = 1.0 if self.ramp_from is None else min(1.0, (now - self.ramp_from) / RAMP_S)
        if share == 1:
            self.ramp_from = None
        one_more = bool(self.slot_finder and self.slot_finder.is_trying_one_more)
        ramped = max(1, math.ceil(self.slots * share)) + one_more
        self.limit = min(ramped, self.checks.engine_limit or ramped, self.laggards_limit or ramped)

    def take_report(self, report: Report, flex: "Replica", waiting_share: float, now: float) -> None:
        """`flex` is the flex work that runs here, and `waiting_share` the share of requests that wait."""
        checks, meter = self.checks, self.meter
        is_behind = meter.prefill_until > now or self.held_a_prompt
        self.held_a_prompt = False
        is_receiving = bool(self.link.under_way)
        self.link.take_report(report.deferred, now)
        if report.host_loads:
            self.host.take_report(report.host_loads, self.kv_tokens or ASSUMED_KV_TOKENS)
        # A request waits for the step in progress even on an engine that has room, which is no queue.
        has_queue = report.waiting > sum(now - at < _ONE_STEP_S for at in self._latest_starts)
        has_room = self.in_flight < self.limit and (report.kv_used or 0) < _NEARLY_FULL_KV
        held_share = waiting_share if is_behind and has_room else 0.0
        checks.check_prefill(held_share, has_queue=has_queue)
        if self.kv_tokens:
            charged_share = (self.kv_charged + flex.kv_charged) / self.kv_tokens
            in_flight = self.in_flight + flex.in_flight
            checks.check_kv(report, charged_share, in_flight, is_holding=waiting_share > MANY_WAITING)
        # Placement sees a queue for prefill or for KV, and sees it end. Flex work gives way by itself.
        is_explained = not has_queue or bool(flex.in_flight) or self.room <= 0 or meter.is_prefilling(now)
        is_explained = is_explained or is_receiving
        checks.check_limit(report, self.in_flight, self.slots, is_explained=is_explained)
