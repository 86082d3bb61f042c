"""A linear model that is learned in service, for a quantity that is a sum of costs.

It is least squares on relative error, with four additions. No coefficient is negative. Old rows fade, and
fade fast once errors all lean one way, as after a change of GPU. One wild row moves it little. And where the
rows say nothing, as of long prompts before there has been one, the prior's proportions stand.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROWS_AT_A_TIME = 16
_MEMORY_ROWS = 1000
_PRIOR_ROWS = 0.02
"""The prior weighs as much as this many rows that each measured one coefficient alone."""
_CHANGED = 0.25
"""Where three quarters of the latest rows are off by this share, the same way, the past is of little use."""
_ERRORS_KEPT = 200


def _solved(gram: NDArray[np.float64], moments: NDArray[np.float64]) -> NDArray[np.float64]:
    """Sets the most negative coefficient to zero, until none is negative."""
    free = np.arange(len(moments))
    while (found := np.linalg.solve(gram[free][:, free], moments[free])).min() < 0:
        free = np.delete(free, found.argmin())
    solution = np.zeros(len(moments))
    solution[free] = found
    return solution


class FitState(NamedTuple):
    """All that a fit has learned."""

    rows: int
    coefficients: list[float]
    scale: float
    gram: list[list[float]]
    moments: list[float]
    error: float | None


class Fit:
    """Each row is some terms, which are not negative, and the value that they came to."""

    def __init__(self, prior: Sequence[float]) -> None:
        self._prior = np.array(prior)
        self._scale = 1.0
        """Recent values over the prior's."""
        self._gram = np.zeros((len(prior), len(prior)))
        self._moments = np.zeros(len(prior))
        self._pending: list[tuple[float, ...]] = []
        self._errors: deque[float] = deque(maxlen=_ERRORS_KEPT)
        self.coefficients = list(prior)
        self.rows = 0

    @property
    def error(self) -> float | None:
        """The median relative error on recent rows, each judged before it was learned from."""
        return statistics.median(self._errors) if self._errors else None

    def state(self) -> FitState:
        gram, moments = self._gram.tolist(), self._moments.tolist()
        return FitState(self.rows, self.coefficients, self._scale, gram, moments, self.error)

    def restore(self, state: FitState) -> None:
        """A state with other terms, as a later version might have, is ignored."""
        if len(state.coefficients) == len(self._prior):
            self.rows, self.coefficients, self._scale = state.rows, state.coefficients, state.scale
            self._gram, self._moments = np.array(state.gram), np.array(state.moments)
            self._errors = deque([] if state.error is None else [state.error], _ERRORS_KEPT)

    def observe(self, terms: Sequence[float], value: float) -> bool:
        """Returns whether the coefficients have changed."""
        if value <= 0 or not any(terms):
            return False
        self._pending.append((*terms, value))
        self.rows += 1
        if len(self._pending) < min(_ROWS_AT_A_TIME, self.rows // 8):
            return False
        rows, self._pending = np.array(self._pending, float), []
        self._learn(rows[:, :-1], rows[:, -1])
        return True

    def _learn(self, terms: NDArray[np.float64], values: NDArray[np.float64]) -> None:
        count, expected = len(values), terms @ self.coefficients
        errors = expected / values - 1
        self._errors.extend(np.abs(errors).tolist())
        leaning = max(np.count_nonzero(errors > _CHANGED), np.count_nonzero(errors < -_CHANGED))
        changed = count >= 4 and leaning >= 0.75 * count
        keep = 0.3 if changed else 1 - count / _MEMORY_ROWS

        shares = terms * self._prior
        scale = statistics.median((values / shares.sum(axis=1)).tolist())
        self._scale *= (scale / self._scale) ** (0.5 if changed else max(0.05, count / self.rows))
        # Over the larger of the two, no row's error is above 1.
        size = np.maximum(values, expected)
        shares /= size[:, None]
        self._gram = keep * self._gram + shares.T @ shares
        self._moments = keep * self._moments + shares.T @ (values / size)
        pull = _PRIOR_ROWS / self._scale**2
        factors = _solved(self._gram + pull * np.eye(len(self._prior)), self._moments + pull * self._scale)
        self.coefficients = (factors * self._prior).tolist()
