"""The flex work on one replica: when more may start, and what must leave when standard work comes.

Flex work is counted in a second `Replica`, so that placement never sees it. A replica is *quiet* when it has
had no standard work for a moment, and flex work may then fill it. Otherwise flex work keeps within the
allowed slowdown, which pays for two things:

- **Fuller steps.** Its answers may add that share of an empty step.
- **Prompts.** What is left of the share builds up as credit, from the latest start of a standard request.
  A flex prompt may begin when the credit covers it, so no standard answer loses more than its share.

A request that needs longer than the gaps in standard work would be recalled for ever. So one that has lost
much time is *favoured*: once past its prompt, it leaves only if its slot or its KV is needed. A replica
favours one at a time, and then none for long enough that the slowdown holds on average. Meanwhile the others
that have lost much rest for twice as long as they have lost, so that they waste less and less.
"""

import itertools
import math

from tailcut.core.kvcache import USABLE_KV
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.meter import Meter
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.ticket import Answer

_QUIET_AFTER_S = 1.0
"""Work that is started sooner would often be recalled before it had got anywhere."""
_STARVED_AFTER_S = 6.0
"""The time that a request may lose to recalls before it is favoured. Less may be plain bad luck."""


def is_starved(booking: Booking) -> bool:
    return booking.ticket.lost_s >= _STARVED_AFTER_S


class Spare:
    """The time that standard work leaves on one replica, and the flex work that runs in it."""

    def __init__(self, replica: Replica, costs: Costs, slowdown: float) -> None:
        self.replica = replica
        self._costs = costs
        self._slowdown = slowdown
        self.flex = Replica(replica.name, replica.pool, replica.slots, replica.serves)
        self.flex.meter = Meter(replica.meter.step_tokens, self._observe)
        self.running: dict[Booking, None] = {}
        """The flex requests that run here, oldest first."""
        self._now = 0.0
        self._standard_at = -math.inf
        """When standard work was last seen here."""
        self._credit_since = -math.inf
        self._is_crowded = False
        self._unbegun: set[Booking] = set()
        """Prompts that should be done by now, and that the engine's queue shows it has not begun."""
        self._behind_until = 0.0
        self._favoured: Booking | None = None
        self._favours_from = -math.inf if slowdown else math.inf

    @property
    def _timing(self) -> Timing:
        return self._costs.timings[self.replica.pool]

    def _observe(self, terms: Timing, seconds: float) -> None:
        """This meter knows only flex work, so its rows are true only where that ran alone."""
        if not self.replica.in_flight and self._standard_at < self._now - seconds:
            self._costs.observe(self.replica.pool, terms, seconds)

    def standard_started(self, now: float) -> None:
        self._credit_since = now

    def standard_ended(self, now: float) -> None:
        self._standard_at = now

    def is_quiet(self, now: float) -> bool:
        return not self.replica.in_flight and now - self._standard_at >= _QUIET_AFTER_S

    def take_report(self, report: Report, now: float) -> None:
        """Takes an engine's own figures, which show better than any estimate that it is short of room."""
        waiting, kv_used = report.waiting, report.kv_used
        is_prefilling = self.flex.meter.is_prefilling(now) or self.replica.meter.is_prefilling(now)
        self._is_crowded = (kv_used or 0) > (1 + USABLE_KV) / 2 or (waiting > 0 and not is_prefilling)
        # No first token shows when an unstreamed prompt is done, so errors in its price would add up.
        prefills = self.flex.meter.prefills
        more = max(0, waiting - len(prefills) - len(self.replica.meter.prefills))
        self._unbegun = set(itertools.islice((t for t in reversed(self.running) if t not in prefills), more))
        behind_s = sum(
            self._timing.prefill_s_of(booking.ticket, booking.cached_tokens) for booking in self._unbegun
        )
        self._behind_until = max(now, self.flex.meter.prefill_until) + behind_s if self._unbegun else 0.0

    def _share_of_step(self, more: Booking | None = None) -> float:
        answers = self.flex.in_flight + (more.ticket.choices if more else 0)
        context = self.flex.running_context + (more.context_tokens if more else 0)
        return self._timing.step_s(answers, context) / max(1e-6, self._timing.step) - 1

    def _free_slots(self) -> int:
        return self.replica.limit - self.replica.in_flight - self.flex.in_flight

    def _free_kv(self) -> float:
        capacity = USABLE_KV * (self.replica.kv_tokens or math.inf)
        scale = self.replica.checks.kv_scale
        return (capacity - self.replica.kv_charged * scale) / max(1.0, scale) - self.flex.kv_charged

    def is_open(self, now: float) -> bool:
        """Whether some flex request might start."""
        if self._is_crowded or self._free_slots() <= 0 or self._free_kv() <= 0:
            return False
        if self.is_quiet(now):
            ahead_s = max(self.flex.meter.prefill_ahead_s(now), self._behind_until - now)
            return ahead_s < self._timing.most_prefill_ahead_s
        return not (self.flex.meter.prefills or self.replica.meter.is_prefilling(now))

    def _may_favour(self, now: float) -> bool:
        return self._favoured is None and now >= self._favours_from

    def can_start(self, booking: Booking, now: float) -> bool:
        """Whether it may start on this open replica. A quiet one takes any size, so a large request gets its
        turn."""
        if now < booking.held_until and not self._may_favour(now):
            return False
        if self.is_quiet(now):
            return True
        if booking.ticket.choices > self._free_slots() or booking.kv_tokens > self._free_kv():
            return False
        share_left = (self._slowdown - self._share_of_step(booking)) / (1 + self._slowdown)
        prefill_s = self._timing.prefill_s_of(booking.ticket, self.flex.cached_tokens(booking))
        return share_left > 0 and prefill_s <= share_left * (now - self._credit_since)

    def next_to_leave(self, *, for_a_prompt: bool) -> Booking | None:
        """The flex request that is most in the way of standard work. The newest has least to lose."""
        if not (self.running and self.replica.in_flight):
            return None
        lacks_room = self._free_slots() < 0 or self._free_kv() < 0
        stalls_a_prompt = for_a_prompt and bool(self.flex.meter.prefills or self._unbegun)
        newest = next((booking for booking in reversed(self.running) if booking is not self._favoured), None)
        if newest is None:
            return self._favoured if lacks_room or stalls_a_prompt else None
        if stalls_a_prompt:
            return newest
        return newest if lacks_room or self._is_crowded or self._share_of_step() > self._slowdown else None

    def start(self, booking: Booking, now: float) -> None:
        self._credit_since = now
        self.running[booking] = None
        if is_starved(booking) and self._may_favour(now):
            self._favoured = booking
        self.flex.kv_tokens = self.replica.kv_tokens
        self.flex.start(booking, self._timing, now)
        # An engine's cache is nearly always full, so this takes the place of something there.
        self.replica.cache.evict_to(self.replica.cache.tokens - (booking.kv_tokens - booking.cached_tokens))

    def prefilled(self, booking: Booking, now: float) -> None:
        if prefill := self.flex.meter.prefills.get(booking):
            self._now = now
            self.flex.prefilled(booking, now)
            self.replica.meter.add_prompt(prefill)
            self.replica.meter.add_answers(booking.ticket.choices, booking.context_tokens, now)

    def answered(self, booking: Booking, answer: Answer, now: float) -> None:
        self.prefilled(booking, now)
        self._now = now
        self.flex.answered(booking, answer, self._timing, now)
        if answer.cached_share is not None:
            self.flex.take_cache_report(booking, answer.cached_share)

    def stop(self, booking: Booking, now: float) -> None:
        del self.running[booking]
        if booking is self._favoured:
            self._favoured = None
            self._favours_from = now + (now - booking.started) / self._slowdown
        self._unbegun.discard(booking)
        if booking not in self.flex.meter.prefills:
            self.replica.meter.add_answers(-booking.ticket.choices, -booking.context_tokens, now)
        self.flex.stop(booking, now)
