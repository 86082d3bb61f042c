"""How long work takes, learned in service. Order, placement, shedding and demand all ask here.

The meters of `meter.py` give rows: a span of time, and what an engine computed in it. A `Timing` is fitted to
each pool's rows, and another to those of all pools on the same hardware. A pool goes by its own only where
that is clearly the better, since chance differences between like pools would tilt placement towards one of
them. Hardware that has given no row yet is taken to be like that which has given most.
"""

import math
import operator
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tailcut.core.fit import Fit, FitState
from tailcut.core.work import Speed
from tailcut.router.schedule.booking import MOST_EXPECTED_TOKENS, Booking
from tailcut.router.schedule.costs.timing import PRIOR, Timing
from tailcut.router.schedule.ticket import Ticket

DELAY_PER_PREFILL_SECOND = 8.0
"""How long a request gives way for each second of its prefill, which holds up every answer beside it."""
GRACE_S = 0.5
"""Nobody minds a delay this small, however small the request."""
_LEAD_MEMORY = 100
"""Rows over which a pool's own fit is compared with the shared one. Fewer would let chance decide."""
_CLEARLY_BETTER = 0.03
"""The share of a row's time by which a pool's own fit must be nearer. Smaller leads come by chance."""
_ROWS_TO_COMPARE_BY = 50
"""With this many rows, a timing is good enough to choose between GPUs by."""
_ASSUMED_TOKEN_S = 0.02
"""The time of a token on a busy GPU. The first answer replaces it."""
_ANSWERS_TO_REFUSE_BY = 20
"""Until this many answers have been seen, too little is known to refuse a request on an estimate."""
_LATEST_ANSWERS = 16
"""How many answers show the present pace. They must be few, so that a pause is soon forgotten."""


def _plausible(ticket: Ticket, tokens: int) -> int:
    """Its predicted length, limited so that one wild hint does not outweigh hundreds of other answers."""
    return max(1, min(ticket.predicted, 2048 + 4 * tokens))


class Ratio:
    """The ratio of two sums, each of which mostly forgets an observation after `memory` more."""

    def __init__(self, at_first: float, memory: int) -> None:
        self.value = at_first
        self._keep = 1 - 1 / memory
        self._above = 0.0
        self._below = 0.0

    def observe(self, above: float, below: float) -> None:
        self._above = self._keep * self._above + above
        self._below = self._keep * self._below + below
        self.value = self._above / self._below

    def state(self) -> tuple[float, float]:
        return self._above, self._below

    def restore(self, state: tuple[float, float]) -> None:
        self._above, self._below = state
        if self._below:
            self.value = self._above / self._below


class CostsState(NamedTuple):
    """All that `Costs` has learned from the requests that a scheduler placed."""

    answers: int
    pools: dict[str, tuple[FitState, FitState, float]]
    """Each pool's shared fit, its own fit, and the lead of its own."""
    token_s: tuple[float, float]
    length: tuple[float, float]


class Costs:
    """Each pool's timing, and the usual length of answers. Until there are rows, it goes by `PRIOR`."""

    def __init__(self, slots: Mapping[str, int], hardware: Mapping[str, Hashable]) -> None:
        """Pools with equal `hardware` share a fit, until their own proves better."""
        self.slots = dict(slots)
        self.ranks = dict.fromkeys(slots, 1)
        """Of each pool's workers. A timing is that of one rank, and `slots` are those of a whole worker."""
        self.timings = dict.fromkeys(self.slots, PRIOR)
        by_hardware = {kind: Fit(PRIOR) for kind in hardware.values()}
        self._shared = {pool: by_hardware[hardware[pool]] for pool in slots}
        self._own = {pool: Fit(PRIOR) for pool in self.timings}
        self._leads = dict.fromkeys(self.timings, 0.0)
        """How much nearer each pool's own fit has lately been than the shared one, as a share."""
        self._token_s = Ratio(_ASSUMED_TOKEN_S, 100)
        self._length = Ratio(1.0, 300)
        self._slot_s = {pool: Ratio(_ASSUMED_TOKEN_S, 500) for pool in self.timings}
        self.answers = 0
        self._latest_token_s: deque[float] = deque(maxlen=_LATEST_ANSWERS)
        self._latest_length = Ratio(1.0, _LATEST_ANSWERS // 4)

    def observe(self, pool: str, terms: Timing, seconds: float) -> None:
        """`terms` holds how many there were of each thing that a `Timing` prices."""
        shared_s = sum(map(operator.mul, terms, self._shared[pool].coefficients))
        own_s = sum(map(operator.mul, terms, self._own[pool].coefficients))
        lead = (abs(shared_s - seconds) - abs(own_s - seconds)) / max(seconds, shared_s, own_s, 1e-9)
        self._leads[pool] += (lead - self._leads[pool]) / _LEAD_MEMORY
        changed = [fit.observe(terms, seconds) for fit in (self._shared[pool], self._own[pool])]
        if any(changed):
            self._choose_timings()

    def _choose_timings(self) -> None:
        for name in self.timings:
            self.timings[name] = Timing(*self._fit_of(name).coefficients)

    def state(self) -> CostsState:
        pools = {p: (self._shared[p].state(), self._own[p].state(), self._leads[p]) for p in self.timings}
        return CostsState(self.answers, pools, self._token_s.state(), self._length.state())

    def restore(self, state: CostsState) -> None:
        self.answers = state.answers
        for pool in self.timings.keys() & state.pools.keys():
            shared, own, self._leads[pool] = state.pools[pool]
            self._shared[pool].restore(shared)
            self._own[pool].restore(own)
        self._token_s.restore(state.token_s)
        self._length.restore(state.length)
        self._choose_timings()

    def _fit_of(self, pool: str) -> Fit:
        if not self._shared[pool].rows:
            return max(self._shared.values(), key=operator.attrgetter("rows"))
        return self._own[pool] if self._leads[pool] > _CLEARLY_BETTER else self._shared[pool]

    def error(self, pool: str) -> float | None:
        """The median relative error of the pool's timing, on what it had not yet learned from."""
        return self._fit_of(pool).error

    def price(self, booking: Booking, cached_tokens: float) -> float:
        """Notes a request's expected length, GPU time and weight. Returns the seconds of its prefill."""
        ticket = booking.ticket
        timing = self.timings[ticket.home]
        booking.cached_tokens = cached_tokens
        booking.expected = min(
            self.expected_tokens(max(1, ticket.predicted)),
            ticket.max_tokens or math.inf,
            MOST_EXPECTED_TOKENS,
        )
        prefill_s = timing.prefill_s_of(ticket, cached_tokens)
        added_s = timing.answer * ticket.choices + timing.context * booking.context_tokens
        # An engine that is short of slots loses mostly the slot, so count that slot's share of each step.
        slots_s = timing.step * ticket.choices * self.ranks[ticket.home] / self.slots[ticket.home]
        booking.token_work_s = added_s + slots_s
        booking.work_s = prefill_s + booking.expected * booking.token_work_s
        uncached_s = timing.prefill_s_of(ticket, 0)
        booking.weight = 1 / (GRACE_S + uncached_s + ticket.predicted * (timing.step + added_s))
        return prefill_s

    def speed(self, pool: str, kv_tokens: int | None) -> Speed:
        """Of one of the pool's workers, whose ranks share the work. `kv_tokens` is its KV."""
        (step, answer, context, prompt, pair, _), ranks = self.timings[pool], self.ranks[pool]
        of_work = answer / ranks, context / ranks, prompt / ranks, pair / ranks
        is_measured = self._shared[pool].rows >= _ROWS_TO_COMPARE_BY
        return Speed(step, *of_work, self.slots[pool], kv_tokens, is_measured)

    def first_token_alone_s(self, ticket: Ticket, cached_tokens: float, step_tokens: int) -> float:
        timing = self.timings[ticket.home]
        steps = math.ceil((ticket.prompt_tokens - cached_tokens) / step_tokens)
        return timing.overhead + timing.prefill_s_of(ticket, cached_tokens) + steps * timing.step

    def answered(self, ticket: Ticket, seconds: float, tokens: int) -> None:
        """Learns from a whole answer that this router's scheduler placed."""
        self.answers += 1
        self._token_s.observe(seconds, tokens / ticket.choices)
        self._length.observe(tokens / ticket.choices, _plausible(ticket, tokens))
        self._latest_token_s.append(seconds * ticket.choices / tokens)
        self._latest_length.observe(tokens / ticket.choices, _plausible(ticket, tokens))

    def relayed(self, ticket: Ticket, seconds: float, tokens: int) -> None:
        """Learns from a whole answer that went through this router."""
        self._slot_s[ticket.home].observe(seconds, _plausible(ticket, tokens))

    @property
    def token_s(self) -> float:
        """How long a token has lately held a slot, with the load that there was."""
        return self._token_s.value

    @property
    def is_sure(self) -> bool:
        """Whether enough is known to refuse a request by."""
        return self.answers >= _ANSWERS_TO_REFUSE_BY

    @property
    def confirmed_share(self) -> float:
        """How much of a learned duration the latest answers bear out, from 0 to 1. Shedding counts only that.

        The long means are right on average, but one pause inflates them for a hundred answers.
        """
        if not self.is_sure or len(self._latest_token_s) < _LATEST_ANSWERS:
            return 0.0
        pace = min(1.0, min(self._latest_token_s) / max(1e-9, self._token_s.value))
        return pace * min(1.0, self._latest_length.value / self._length.value)

    def expected_tokens(self, predicted: float) -> float:
        """The mean length of answers with this prediction. It is larger, since a prediction is a median."""
        return predicted * self._length.value

    def slot_s_per_token(self, home: str) -> float:
        """For how many seconds a request of this pool holds its slot, for each predicted token."""
        return self._slot_s[home].value

    @staticmethod
    def slowest_s(prompt_tokens: int, output_tokens: int) -> float:
        """A time that no healthy engine needs. It is not learned, since what is learned may be a hang."""
        return 0.002 * prompt_tokens + 0.25 * output_tokens
