"""Predicts the median and the 90th percentile of an answer's length."""

import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tailcut.core.errors import InputError
from tailcut.core.prompt import Prompt
from tailcut.router.predict import folder
from tailcut.router.predict.booster import Booster
from tailcut.router.predict.features import DEMANDED, MAX_TERMS, MEASURES, Extracted, extract


class Quantiles(NamedTuple):
    """The median and the p90 of an answer's length."""

    tokens: int
    p90: int


def tokens_of(log_length: float, cap: int | None) -> int:
    tokens = round(math.expm1(min(max(log_length, 0), 14)))
    return max(1, tokens if cap is None else min(tokens, cap))


class Predictor:
    """One model, with no calibration."""

    def __init__(self, model: folder.Model) -> None:
        self._columns = np.array([MEASURES.index(name) for name in model.measures])
        self._weights = model.weights.astype(np.float32)
        self._ones = np.ones(MAX_TERMS, np.float32)
        self.model = model
        row = np.zeros(len(model.measures) + model.weights.shape[1])
        self._measures, self._scores = np.split(row, [len(model.measures)])
        self._median, self._p90 = Booster(model.median, row), Booster(model.p90, row)
        self._p90_offset = model.p90_offset

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """The shipped model, unless a folder is given."""
        try:
            return cls(folder.load(path or folder.SHIPPED))
        except ValueError as error:
            raise InputError(f"{path} is not a usable predictor folder: {error}") from None

    def score(self, features: Extracted) -> tuple[float, float]:
        """The median and the p90 of log(1 + tokens)."""
        terms = features.terms
        self._measures[:] = features.measures[self._columns]
        sums = self._ones[: len(terms)].dot(self._weights.take(terms, axis=0, mode="clip"))
        np.multiply(sums, len(terms) ** -0.5, out=self._scores)
        median, p90 = self._median(), self._p90() + self._p90_offset
        if (least := float(features.measures[DEMANDED]) * self.model.obedience) > 0:
            median, p90 = max(median, math.log1p(least)), max(p90, math.log1p(1.4 * least))
        return median, max(median, p90)

    def predict(self, prompt: Prompt) -> Quantiles:
        median, p90 = self.score(extract(prompt))
        return Quantiles(tokens_of(median, prompt.max_tokens), tokens_of(p90, prompt.max_tokens))
