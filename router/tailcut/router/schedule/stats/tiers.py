"""Where the replicas' time goes: to standard work, to flex work, or to nothing.

Time is priced as demand is. A replica that runs one answer of the 256 that it could is busy all the time, but
nearly all of that time counts as idle.
"""

from collections.abc import Iterable

from tailcut.core.kvcache import USABLE_KV
from tailcut.core.tiers import TIERS
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.flex.spare import Spare
from tailcut.router.schedule.replicas.replica import Replica


def _shares(spare: Spare, timing: Timing, now: float) -> tuple[float, float]:
    """The shares of this moment that go to standard work and to flex work."""
    replica, flex = spare.replica, spare.flex
    step_s = timing.step_s(replica.in_flight + flex.in_flight, replica.running_context + flex.running_context)
    left_by_prompts = max(0.0, 1 - replica.meter.prefill_share(now) - flex.meter.prefill_share(now))

    def share(work: Replica) -> float:
        by_kv = work.kv_charged / (USABLE_KV * replica.kv_tokens) if replica.kv_tokens else 0.0
        fill = min(1.0, max(work.in_flight / replica.slots, by_kv))
        of_step_s = timing.step_s(work.in_flight, work.running_context) - timing.step * (1 - fill)
        return work.meter.prefill_share(now) + left_by_prompts * of_step_s / max(1e-6, step_s)

    of_standard, of_flex = share(replica), share(flex)
    both = max(1.0, of_standard + of_flex)
    return of_standard / both, of_flex / both


class TierTime:
    """Totals by pool, from samples. Only the router that leads knows what runs, so only it takes them."""

    def __init__(self, pools: Iterable[str], costs: Costs) -> None:
        self._costs = costs
        self.seconds = {pool: dict.fromkeys(TIERS, 0.0) for pool in pools}

    def sample(self, spares: Iterable[Spare], span_s: float, now: float) -> None:
        for spare in spares:
            pool = spare.replica.pool
            standard, flex = _shares(spare, self._costs.timings[pool], now)
            for tier, share in zip(TIERS, (standard, flex, 1 - standard - flex), strict=True):
                self.seconds[pool][tier] += max(0.0, share) * span_s / spare.replica.ranks
