"""When requests arrive, in seconds from the start."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

BURST_S = 2.0
BURST_EVERY_S = 12.0


def poisson(count: int, rate: float, seed: int, *, bursts: bool) -> Floats:
    """With `bursts`, the rate doubles for BURST_S in every BURST_EVERY_S. `rate` is the mean either way."""
    steady = np.random.default_rng([seed, 1]).exponential(1 / rate, count).cumsum()
    if not bursts:
        return steady
    calm_s = BURST_EVERY_S - BURST_S
    period, within = np.divmod(steady, BURST_EVERY_S)
    calm_share = calm_s / (calm_s + 2 * BURST_S)
    warped = np.interp(within, [0, calm_share * BURST_EVERY_S, BURST_EVERY_S], [0, calm_s, BURST_EVERY_S])
    return np.asarray(period * BURST_EVERY_S + warped)


def spread(times: Floats, seed: int) -> Floats:
    """Where a trace's clock is so coarse that most arrivals share a tick, spreads each over its tick."""
    ticks = np.unique(times)
    if not 1 < len(ticks) < len(times) / 2:
        return times
    return np.sort(times + np.random.default_rng([seed, 3]).random(len(times)) * np.median(np.diff(ticks)))


def replayed(times: Floats, count: int, rate: float | None) -> Floats:
    """A trace's own arrivals, repeated until there are `count`, and hurried or slowed to a mean `rate`."""
    span_s = max(float(times[-1] - times[0]), 1e-3) * len(times) / max(1, len(times) - 1)
    lap, index = np.divmod(np.arange(count), len(times))
    return np.asarray((times[index] - times[0] + lap * span_s) * (len(times) / span_s / rate if rate else 1))
