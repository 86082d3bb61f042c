"""How far the scheduler should act on predictions, judged by how they have ranked recent answers."""

import math

_MEMORY = 300
"""In answers. That is enough to know a correlation to about 0.1, and still to notice a change of traffic."""
_WORTHLESS, _GOOD = 0.1, 0.8
"""The correlations that give no trust and full trust. Chance alone reaches the first over 300 answers."""
_PRIOR_ANSWERS = 20
"""The predictor is trusted for this many answers, since fewer say nothing about it."""


class Trust:
    """`value` runs from 0, which gives first come, first served, to 1. It follows the correlation between the
    logarithms of predicted and true lengths."""

    def __init__(self) -> None:
        self.value = 1.0
        self._seen = 0.0
        self._x = self._y = self._xx = self._yy = self._xy = 0.0

    def state(self) -> list[float]:
        return [self.value, self._seen, self._x, self._y, self._xx, self._yy, self._xy]

    def restore(self, state: list[float]) -> None:
        self.value, self._seen, self._x, self._y, self._xx, self._yy, self._xy = state

    def observe(self, predicted: int, tokens: int) -> None:
        self._seen += 1
        rate = 1 / min(self._seen, _MEMORY)
        x, y = math.log1p(predicted) - self._x, math.log1p(tokens) - self._y
        self._x, self._y = self._x + rate * x, self._y + rate * y
        self._xx = (1 - rate) * (self._xx + rate * x * x)
        self._yy = (1 - rate) * (self._yy + rate * y * y)
        self._xy = (1 - rate) * (self._xy + rate * x * y)
        if self._seen >= _PRIOR_ANSWERS:
            # Like answers with like predictions say nothing against a predictor, hence the small constant.
            correlation = (self._xy + 1e-3) / math.sqrt((self._xx + 1e-3) * (self._yy + 1e-3))
            self.value = min(1.0, max(0.0, (correlation - _WORTHLESS) / (_GOOD - _WORTHLESS)))
