"""A prompt's size in tokens. The router has no tokenizer, so it learns from the usage that engines report."""

import operator

from tailcut.core.fit import Fit
from tailcut.core.parts import MEDIA_TOKENS
from tailcut.core.prompt import Makeup, Prompt

_PRIOR = Makeup(
    plain_bytes=0.21, digits=0.6, marks=0.7, wide_bytes=0.33, media=MEDIA_TOKENS, messages=3, chats=5
)
"""Tokens for each, as is usual for today's tokenizers."""


class Sizes:
    """One service's tokens for each kind of byte, and for a picture."""

    def __init__(self) -> None:
        self.fit = Fit(_PRIOR)

    @property
    def error(self) -> float | None:
        return self.fit.error

    def tokens(self, prompt: Prompt) -> int:
        estimate: float = sum(map(operator.mul, prompt.makeup, self.fit.coefficients))
        return max(1, prompt.token_ids + round(estimate))

    def observe(self, prompt: Prompt, tokens: int) -> None:
        self.fit.observe(prompt.makeup, tokens - prompt.token_ids)
