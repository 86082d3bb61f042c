"""What a scheduler has learned, as a value that another can start from.

What is known of single replicas is left out, since that is learned again within seconds.
"""

import msgspec

from tailcut.router.schedule.costs.fits import CostsState
from tailcut.router.schedule.scheduler import Scheduler


class Learned(msgspec.Struct):
    """It crosses the wire, so the rules of `peers/messages.py` hold for it and for its parts."""

    costs: CostsState
    trust: list[float]
    corrections: dict[str, tuple[float, float]]
    """Of each pool's demand."""

    @classmethod
    def by(cls, scheduler: Scheduler) -> "Learned":
        corrections = {pool: ratio.state() for pool, ratio in scheduler.demand.corrections.items()}
        return cls(scheduler.costs.state(), scheduler.trust.state(), corrections)

    def teach(self, scheduler: Scheduler) -> None:
        scheduler.costs.restore(self.costs)
        scheduler.trust.restore(self.trust)
        for pool, ratio in scheduler.demand.corrections.items():
            ratio.restore(self.corrections.get(pool, ratio.state()))
