"""How well a predictor does on rows whose lengths are known."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import kendalltau

from tailcut.core.promptfile import Row
from tailcut.core.routing import RouterConfig
from tailcut.router.predict.model import Predictor

_MIN_SOURCE_ROWS = 10


@dataclass
class Evaluation:
    rows: int
    tau: float | None
    tau_within_sources: float | None
    tau_of_prompt_length: float | None
    p90_coverage: float
    right_pool: float
    microseconds_p50: float
    microseconds_p99: float


def _tau(predicted: ArrayLike, true: ArrayLike) -> float | None:
    value = float(kendalltau(predicted, true).statistic) if np.size(true) > 1 else math.nan
    return None if math.isnan(value) else round(value, 4)


def evaluate(predictor: Predictor, rows: Sequence[Row]) -> Evaluation:
    predictions, costs = [], []
    for row in rows:
        before = time.perf_counter()
        predictions.append(predictor.predict(row.prompt))
        costs.append((time.perf_counter() - before) * 1e6)
    median, p90 = np.array(predictions).T
    true, sources = np.array([row.output_tokens for row in rows]), np.array([row.source for row in rows])
    groups = [sources == name for name in set(sources) - {""}]
    # A source whose lengths vary, and for which every prediction is the same, counts as zero.
    within = [
        _tau(median[g], true[g]) or 0 for g in groups if g.sum() >= _MIN_SOURCE_ROWS and np.ptp(true[g])
    ]
    home = np.vectorize(RouterConfig.default().home)
    return Evaluation(
        rows=len(rows),
        tau=_tau(median, true),
        tau_within_sources=round(float(np.mean(within)), 4) if within else None,
        tau_of_prompt_length=_tau([row.prompt.tokens for row in rows], true),
        p90_coverage=round(float(np.mean(true <= p90)), 4),
        right_pool=round(float(np.mean(home(median) == home(true))), 4),
        microseconds_p50=round(float(np.median(costs)), 1),
        microseconds_p99=round(float(np.quantile(costs, 0.99)), 1),
    )
