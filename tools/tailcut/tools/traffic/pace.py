"""How many requests a trial sends, and when."""

from dataclasses import dataclass

from tailcut.tools.traffic.arrivals import Floats, poisson, replayed

USUAL_RATE = 5
_LONE_REQUESTS = 300
_COMPARED_REQUESTS, _COMPARED_S = 1000, 40
"""A comparison needs at least this many requests, and this long, to tell a difference from chance."""
_MOST_TO_WARM_UP = 200
"""A router has learned its engines' speed by then."""


@dataclass
class Pace:
    """What the user asked for. A None is left to the defaults."""

    rate: float | None
    requests: int | None
    warm_up_requests: int | None
    traced: Floats | None
    """The arrival times of a trace to replay."""
    bursts: bool
    is_compared: bool
    seed: int

    def _count(self) -> int:
        if self.requests:
            return self.requests
        if self.is_compared:
            return max(_COMPARED_REQUESTS, round(_COMPARED_S * (self.rate or 0)))
        return _LONE_REQUESTS

    def arrivals(self) -> tuple[Floats, Floats]:
        """The times of the warm-up's requests, and those of the measured ones."""
        if self.traced is not None:
            times = replayed(self.traced, self._count(), self.rate)
        else:
            times = poisson(self._count(), self.rate or USUAL_RATE, self.seed, bursts=self.bursts)
        warming = self.warm_up_requests
        if warming is None:
            warming = min(_MOST_TO_WARM_UP, len(times) // 4) if self.is_compared else 0
        return times[:warming], times
