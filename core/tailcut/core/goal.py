"""An objective in numbers, as routers and the autoscaler use it."""

from typing import NamedTuple

NO_BOUND_S = 1e9
"""It stands for infinity, which JSON cannot carry."""
_USUAL_PREFILL_S = 1.0
"""About the p95 of prefills. A wait in the queue leads to a first token this much later."""


class Goal(NamedTuple):
    """The latency that some requests should have."""

    measure: str
    """What the p95 is of: queue_wait, first_token or total."""
    within_s: float
    token_s: float = NO_BOUND_S
    """The mean time between tokens."""
    total_s: float = NO_BOUND_S
    """The p99 of the time to the end."""

    @property
    def patience_s(self) -> float:
        """About how soon it wants a first token. Goals of different measures are compared by this."""
        return min(self.within_s + _USUAL_PREFILL_S * (self.measure == "queue_wait"), self.total_s)
