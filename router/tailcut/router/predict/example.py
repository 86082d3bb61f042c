"""One answer to learn from."""

from typing import NamedTuple, Self

import msgspec

from tailcut.core.timeline import Features
from tailcut.router.predict.features import Extracted, restored, stored


class Example(NamedTuple):
    """A prompt's features and its answer's length."""

    features: Extracted
    tokens: int
    uncut: bool = True
    """False for an answer that was capped or cancelled: `tokens` is then only a lower bound."""
    source: str = ""
    family: int = 0
    """Turns of one conversation share it, and are never on both sides of a fold. 0 for none."""


class Packed(msgspec.Struct, array_like=True):
    """An example, as it is stored and sent to the trainer."""

    features: Features
    tokens: int
    uncut: bool
    source: str

    @classmethod
    def of(cls, example: Example) -> Self:
        return cls(stored(example.features), example.tokens, example.uncut, example.source)

    def example(self) -> Example:
        return Example(restored(self.features), self.tokens, self.uncut, self.source)
