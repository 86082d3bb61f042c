"""A service's pools, as the autoscaler knows them: what the spec says, and the state of each."""

from dataclasses import dataclass

from tailcut.core.scaling.demand import History, Startup
from tailcut.core.spec.service import Spec

LEAST_HEADROOM = 0.1
"""A pool keeps at least this share over its present demand, since a queue at full load grows without end."""
LEAST_DEMAND = 0.01
"""In replicas. Below it, headroom as a share of demand means nothing."""


@dataclass(frozen=True)
class Count:
    """A pool's replicas: those asked for, and those that serve."""

    replicas: int
    ready: int
    stuck: int = 0
    """Those that cannot be placed, as for lack of a GPU."""


class PoolState:
    """What is remembered of one pool between decisions."""

    def __init__(self, wanted: int, startup_s: float | None) -> None:
        self.wanted = wanted
        self.startup = Startup(startup_s)
        self.history = History()
        self.count = Count(wanted, wanted)
        self.demand = 0.0
        self.headroom = LEAST_HEADROOM
        """Of all the pools of its model, when there was last enough demand to compare with."""
        self.own_need = 0.0
        self.need = 0.0
        """Its own need and what it takes over from other pools, within its own limit."""
        self.takes_from: list[str] = []
        self.miss = ""
        self.ceiling = 0.0
        self.is_out_of_reach = False
        """These three describe the pool's model: see `Sizing` and `Margin`."""
        self.limited_by: str | None = None
        self.is_short_of_replicas = False
        """A limit keeps some of its need from being met, here or elsewhere."""

    @property
    def loading(self) -> int:
        return max(0, self.count.replicas - self.count.ready)

    @property
    def spare(self) -> float:
        """Replicas beyond its need, or below zero those that it lacks. One that has no GPU is not spare."""
        return min(self.wanted - self.need, max(0.0, self.wanted - self.count.stuck - self.need))


class Pools:
    """The pools of one service. Every mapping here is by the pool's name."""

    def __init__(self, spec: Spec) -> None:
        self.states: dict[str, PoolState] = {}
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Pools that stay keep their state."""
        self.spec = spec
        self.specs = {pool.name: pool for pool in spec.pools}
        self.slots = {pool.name: spec.slots_of(pool) for pool in spec.pools}
        self.gpus = {pool.name: spec.gpus_of(pool) for pool in spec.pools}
        # The service's own model goes by no name, so that what is known of its traffic outlives a rollout.
        self.models = {
            pool.name: "" if spec.model_of(pool) == spec.model else pool.model or "" for pool in spec.pools
        }
        kinds = {
            pool.name: (spec.model_of(pool), spec.context_of(pool), spec.speculates(pool))
            for pool in spec.pools
        }
        self.alike = {name: [other for other in kinds if kinds[other] == kinds[name]] for name in kinds}
        """The pools that can serve all of a pool's requests, itself among them."""
        self.states = {name: pool for name, pool in self.states.items() if name in self.specs}
