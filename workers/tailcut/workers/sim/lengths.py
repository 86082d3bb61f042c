"""The length of a simulated answer. It owes nothing to the predictor, which it is there to test."""

import math
import re
from collections.abc import Mapping
from statistics import NormalDist

from tailcut.core.prompt import Prompt

_ASKED = re.compile(r"\b(\d{1,6})[ -](word|token)s?\b")
_MEDIANS = (
    (re.compile(r"\b(yes or no|true or false|one word|classify|sentiment|which option)\b"), 4),
    (re.compile(r"\b(essay|story|article|report|chapter|tutorial|guide)\b"), 900),
    (re.compile(r"\b(explain|describe|compare|write|implement|how|why)\b"), 200),
)
_OTHERWISE = 40
_SPREAD = 0.35


class Lengths:
    """From a file's rows where they are known, and otherwise from the prompt's words."""

    def __init__(self, known: Mapping[int, int | None] | None = None) -> None:
        """`known` gives the lengths of some answers, by the digest of their prompts."""
        self._known = known or {}

    def of(self, prompt: Prompt) -> int:
        if (known := self._known.get(prompt.digest)) is not None:
            return max(1, known)
        text = (prompt.head + prompt.tail).lower()
        if asked := _ASKED.search(text):
            return max(1, int(asked[1]) * (4 if asked[2] == "word" else 3) // 3)
        median = next((tokens for pattern, tokens in _MEDIANS if pattern.search(text)), _OTHERWISE)
        draw = NormalDist().inv_cdf((prompt.digest % 65536 + 0.5) / 65536)
        return max(1, round(median * math.exp(_SPREAD * draw)))
