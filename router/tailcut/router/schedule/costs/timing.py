"""How long an engine takes, as the router models it."""

from typing import NamedTuple

from tailcut.core.prompt import pairs_in
from tailcut.router.schedule.ticket import Ticket

_ENOUGH_PREFILL_AHEAD_S = 0.15
"""It keeps an engine busy over three of the dispatcher's ticks. With no limit, bursts of prompts queue inside
engines, and the p99 of short requests doubles on Azure's code trace."""


class Timing(NamedTuple):
    """The seconds that each piece of work takes. An engine works in steps, and a step takes their sum."""

    step: float
    """For a step, however empty."""
    answer: float
    """For each answer that advances in it."""
    context: float
    """For each token of context that those answers read."""
    prompt: float
    """For each prompt token that it computes."""
    pair: float
    """For each pair of such a token and an earlier one."""
    overhead: float
    """For a request, outside the steps: the network, parsing, tokenizing."""

    def step_s(self, answers: float, context_tokens: float) -> float:
        return self.step + self.answer * answers + self.context * context_tokens

    @property
    def most_prefill_ahead_s(self) -> float:
        """The prefill that an engine may have ahead and still be sent more. A slow one may have two steps."""
        return max(_ENOUGH_PREFILL_AHEAD_S, 2 * self.step)

    def prefill_s(self, new_tokens: float, cached_tokens: float = 0) -> float:
        """What a prompt adds to the steps, and so to every answer beside it."""
        return self.prompt * new_tokens + self.pair * pairs_in(new_tokens, cached_tokens)

    def prefill_s_of(self, ticket: Ticket, cached_tokens: float) -> float:
        """The same for a request, which may have several prompts."""
        return self.prompt * (ticket.prompt_tokens - cached_tokens) + self.pair * ticket.pairs(cached_tokens)


PRIOR = Timing(step=6.5e-3, answer=20e-6, context=44e-9, prompt=20e-6, pair=1e-9, overhead=3e-3)
"""About an 8B model on an H100. The first answer served gives it the right scale."""
