"""How a server's figures differ from a baseline's on the same requests, and how sure each difference is.

Requests that are near in time share a queue, so they are no independent samples. The interval therefore comes
from a bootstrap over blocks of consecutive requests, each taken for both servers together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tailcut.tools.traffic.arrivals import Floats
from tailcut.tools.traffic.report import Outcomes, thirds

_BLOCKS = 20
_RESAMPLES = 600
CONFIDENCE = 0.99
"""It is high because two figures can each give a verdict, and intervals of tails come out too narrow."""
_LEAST_BEYOND = 5
"""A percentile is used only if this many requests lie beyond it."""
_LEAST_SHARE, _LEAST_S = 0.1, 0.02
"""A smaller difference is of no interest, however sure it is."""

Direction = Literal["better", "worse", "no clear difference"]


@dataclass
class Difference:
    """Of one figure, in seconds. A negative difference is in the server's favour."""

    figure: str
    is_of_the_tail: bool
    baseline_s: float
    seconds: float
    interval_s: tuple[float, float]
    """For `seconds` less `baseline_s`."""
    direction: Direction

    @property
    def is_surely_small(self) -> bool:
        return max(map(abs, self.interval_s)) <= _least_of_interest_s(self.baseline_s)


def _least_of_interest_s(baseline_s: float) -> float:
    return max(_LEAST_S, _LEAST_SHARE * baseline_s)


def _highest_percentile(count: int, *, at_most: int = 99) -> int:
    usable = (each for each in (99, 95) if each <= at_most and count * (100 - each) >= 100 * _LEAST_BEYOND)
    return next(usable, 90)


def _difference(
    figure: str, both: Floats, counted: NDArray[np.bool_], percentile: int, rounds: Sequence[slice]
) -> Difference:
    """`both` has the baseline's times and the server's."""
    rows = np.arange(len(counted))

    def figures(among: NDArray[np.int64]) -> Floats:
        among = among[counted[among]]
        return np.percentile(both[:, among], percentile, axis=1) if len(among) else np.zeros(2)

    blocks, rng = np.array_split(rows, min(_BLOCKS, len(rows))), np.random.default_rng(0)
    resamples = (
        np.concatenate([blocks[each] for each in rng.integers(len(blocks), size=len(blocks))])
        for _ in range(_RESAMPLES)
    )
    low, high = np.quantile(
        [np.diff(figures(each))[0] for each in resamples], [0.5 - CONFIDENCE / 2, 0.5 + CONFIDENCE / 2]
    ).tolist()
    baseline_s, seconds = figures(rows).tolist()
    # One bad spell of a busy machine can fill a whole round, so the rounds must agree as well.
    signs = [np.sign(np.diff(figures(rows[part]))[0]) for part in rounds]
    is_steady = signs.count(np.sign(seconds - baseline_s)) >= 0.75 * len(rounds)
    is_large = abs(seconds - baseline_s) > _least_of_interest_s(baseline_s)
    direction: Direction = "no clear difference"
    if is_steady and is_large and (low > 0 or high < 0):
        direction = "worse" if seconds > baseline_s else "better"
    is_of_the_tail = "total" in figure and percentile > 50
    return Difference(f"{figure} p{percentile}", is_of_the_tail, baseline_s, seconds, (low, high), direction)


def differences(
    baseline: Outcomes, other: Outcomes, rounds: Sequence[slice], timeout_s: float
) -> Iterator[Difference]:
    """A request that failed counts as if it had timed out."""
    total = np.minimum([baseline.total, other.total], timeout_s)
    first_token = np.minimum([baseline.first_token, other.first_token], timeout_s)
    is_short = thirds(baseline.unloaded + other.unloaded) == 0
    every = np.ones(len(is_short), bool)
    yield _difference("short: total", total, is_short, _highest_percentile(int(is_short.sum())), rounds)
    yield _difference(
        "all: first token", first_token, every, _highest_percentile(len(every), at_most=95), rounds
    )
    yield _difference("all: total", total, every, 50, rounds)
    yield _difference("all: total", total, every, _highest_percentile(len(every)), rounds)
