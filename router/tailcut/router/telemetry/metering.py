"""What one request used: its tokens, and the GPU time that they took.

The engine's own counts are used wherever it has given them. They cover an answer once, even if it was
continued or handed off. An answer that was cut off may have none, and is then estimated from how far it got.
What a worker failed at before the client had any of it counts for nothing.

GPU time is priced as the autoscaler prices demand, by the costs that were learned for the pool. A request
pays for its uncached prompt, for what its answer adds to each step, and for its share of the step itself.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from tailcut.core.endings import CUT_BY_THE_CLIENT
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.work import Work
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record

_MEMORY = 32
"""Estimates go by the median of this many whole answers."""
_LEAST_TOKENS_TO_LEARN_FROM = 16
"""A shorter answer's time and events are mostly those of its start and its end."""


class Metered(NamedTuple):
    """One request's usage."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """They are a part of `prompt_tokens`."""
    output_tokens: int = 0
    gpu_s: float = 0.0
    cost: float = 0.0
    """It is 0 unless every pool has a price."""


class Metering:
    """Measures the requests of one revision."""

    def __init__(self, config: RouterConfig, costs: Costs, kv_tokens: Mapping[str, int]) -> None:
        """`kv_tokens` gives the KV of each pool's replicas, as far as that is known."""
        self._costs = costs
        self._kv_tokens = kv_tokens
        self._gpus = {pool.name: pool.gpus for pool in config.pools}
        self._price_per_s = {pool.name: (pool.gpu_price or 0) / 3600 for pool in config.pools}
        if any(pool.gpu_price is None for pool in config.pools):  # a part of a cost would mislead
            self._price_per_s = dict.fromkeys(self._gpus, 0.0)
        self._is_told_of_hits = False
        self._tokens_per_piece: deque[float] = deque(maxlen=_MEMORY)
        self._token_s: deque[float] = deque(maxlen=_MEMORY)

    def measure(self, record: Record, ticket: Ticket, prefill_pool: str | None) -> Metered:
        """Takes a request that has ended. `prefill_pool` is that of its first leg, if it had two."""
        has_run = record.is_whole or record.first_token_at or record.ending in CUT_BY_THE_CLIENT
        if not (has_run and record.pool in self._gpus and record.route.needs_gpu):
            return Metered()
        prompt, output = self._tokens(record, ticket)
        # An engine says what was cached only at the end, if at all. A prefix that was sent before likely was.
        said = record.summary.cached_tokens
        cached = min(prompt, round(record.repeated_share * prompt) if said is None else said)
        if record.is_whole and record.route.generates:
            self._is_told_of_hits = said is not None
        ticket = replace(ticket, prompt_tokens=prompt)
        prompt_pool = prefill_pool or record.pool
        prompt_s = (
            self._costs.timings[prompt_pool].prefill_s_of(ticket, cached) / self._costs.ranks[prompt_pool]
        )
        # Each token of an answer reads the prompt, and on average half of that answer.
        context = output * ticket.context_after(output / ticket.choices / 2) / ticket.choices
        speed = self._costs.speed(record.pool, self._kv_tokens.get(record.pool))
        answer_s = speed.seconds_for(Work(0, 0, output, context, context))
        prompt_s, answer_s = prompt_s * self._gpus[prompt_pool], answer_s * self._gpus[record.pool]
        cost = prompt_s * self._price_per_s[prompt_pool] + answer_s * self._price_per_s[record.pool]
        return Metered(
            prompt, cached if self._is_told_of_hits else said or 0, output, prompt_s + answer_s, cost
        )

    def _tokens(self, record: Record, ticket: Ticket) -> tuple[int, int]:
        """Of its prompt and of its answer."""
        prompt, counted = record.summary.prompt_tokens or ticket.prompt_tokens, record.summary.output_tokens
        # Of an answer that is not whole, only OpenAI's chunks keep a running count, of one choice.
        if counted and (record.is_whole or (record.route.has_choices and record.choices == 1)):
            self._learn(record, counted)
            return prompt, counted
        if record.first_token_at:
            return prompt, round(record.pieces * statistics.median(self._tokens_per_piece or [1.0]))
        if record.is_whole:
            return prompt, 0
        return self._by_time(record, ticket)

    def _learn(self, record: Record, tokens: int) -> None:
        if record.is_whole and record.attempts == 1 and tokens >= _LEAST_TOKENS_TO_LEARN_FROM:
            self._token_s.append(record.call_s * record.choices / tokens)
            if record.pieces:
                self._tokens_per_piece.append(tokens / record.pieces)

    def _by_time(self, record: Record, ticket: Ticket) -> tuple[int, int]:
        """For a request whose client left before anything had come, as of an unstreamed answer."""
        prefill_s = self._costs.timings[record.pool].prefill_s_of(ticket, 0)
        if record.call_s <= prefill_s:
            return round(ticket.prompt_tokens * record.call_s / (prefill_s or 1)), 0
        if ticket.streamed or not record.route.generates:
            return ticket.prompt_tokens, 0
        steps = (record.call_s - prefill_s) / statistics.median(self._token_s or [self._costs.token_s])
        return ticket.prompt_tokens, round(min(steps, ticket.max_tokens or math.inf) * ticket.choices)
