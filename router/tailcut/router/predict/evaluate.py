"""How well a predictor does on answers whose lengths are known, beside guesses that need no model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import kendalltau

from tailcut.core.errors import InputError, require_extra
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.predict.example import Example
from tailcut.router.predict.features import MEASURES
from tailcut.router.predict.model import Predictor, tokens_of

_MIN_SOURCE_ROWS = 10
Ints = NDArray[np.int64]


@dataclass
class Scores:
    """How well one predictor did."""

    tau: float | None
    tau_within_sources: float | None
    recall_of_long: float | None
    """Of the longest tenth of answers, the share that is in the longest tenth of guesses."""
    p90_coverage: float | None
    right_pool: float | None


def tau(predicted: ArrayLike, true: ArrayLike) -> float | None:
    value = float(kendalltau(predicted, true).statistic) if np.size(true) > 1 else math.nan
    return None if math.isnan(value) else round(value, 4)


class Evaluation:
    """A predictor's scores beside those of simple rules."""

    def __init__(self, predictor: Predictor, examples: Sequence[Example]) -> None:
        """A capped answer has no true length, and is left out."""
        if not (examples := [example for example in examples if example.uncut]):
            raise InputError("every answer was cut at its cap, so there is no true length to compare with")
        guesses = [[tokens_of(value, None) for value in predictor.score(e.features)] for e in examples]
        self._median, p90 = np.array(guesses).T
        true = self._true = np.array([example.tokens for example in examples])
        self._sources = np.array([example.source for example in examples])
        chars = np.array([example.features.measures[MEASURES.index("chars")] for example in examples], int)
        constant = np.full(len(true), int(np.median(true)))
        self.rows = len(true)
        self.scores = {
            "predictor": self._score(self._median, p90),
            "prompt_length": self._score(chars, None),
            "constant": self._score(constant, np.full(len(true), int(np.quantile(true, 0.9)))),
        }

    def _score(self, median: Ints, p90: Ints | None) -> Scores:
        true, home = self._true, np.vectorize(RouterConfig.default().home)
        groups = [self._sources == name for name in set(self._sources) - {""}]
        # A source whose lengths vary, and for which every prediction is the same, counts as zero.
        within = [
            tau(median[g], true[g]) or 0 for g in groups if g.sum() >= _MIN_SOURCE_ROWS and np.ptp(true[g])
        ]
        tenth, ties = len(true) // 10, np.random.default_rng(0).random(len(true))
        found = set(np.argsort(-true)[:tenth]) & set(np.lexsort((ties, -median))[:tenth])
        return Scores(
            tau(median, true),
            round(float(np.mean(within)), 4) if within else None,
            round(len(found) / tenth, 4) if tenth else None,
            None if p90 is None else round(float(np.mean(true <= p90)), 4),
            None if p90 is None else round(float(np.mean(home(median) == home(true))), 4),
        )

    def plot(self, path: Path) -> None:
        require_extra("plot", "matplotlib")
        from matplotlib.figure import Figure

        figure = Figure((11, 4.5), layout="constrained")
        points, bars = figure.subplots(1, 2)
        points.loglog(np.maximum(1, self._true), self._median, ".", markersize=3, alpha=0.4)
        points.axline((1, 1), (10, 10), color="grey", linewidth=1)
        points.set(xlabel="true tokens", ylabel="predicted median")
        for at, (name, scores) in enumerate(self.scores.items()):
            heights = [value or 0 for value in vars(scores).values()]
            bars.bar(np.arange(len(heights)) + (at - 1) / 4, heights, 0.25, label=name.replace("_", " "))
        bars.set_xticks(range(len(heights)), [name.replace("_", "\n") for name in vars(scores)])
        bars.legend()
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write the plot {path}: {error}") from None
