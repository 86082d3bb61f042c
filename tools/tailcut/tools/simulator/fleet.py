"""The simulated replicas: what the operator and Kubernetes do to them, and what they cost."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tailcut.core.scaling.loop import ScalingLoop
from tailcut.core.scaling.pools import Count
from tailcut.core.spec.service import Spec
from tailcut.core.stats import RouterStats
from tailcut.core.target import Target
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.tools.simulator.engines import Batching, Continuous, Padded, World
from tailcut.workers.sim.profile import profile_of


@dataclass(frozen=True)
class Scaling:
    """A service's scaling loop, and how long its replicas take to start."""

    loop: ScalingLoop
    startup_s: float
    every_s: int = 2

    @classmethod
    def of(cls, spec: Spec, startup_s: float) -> "Scaling":
        """Decisions are applied even in recommend mode, since their effect is what is being asked about."""
        acting = spec.model_copy(update={"scaling": spec.scaling.model_copy(update={"mode": "auto"})})
        return cls(ScalingLoop(acting), startup_s)


@dataclass(eq=False)
class _Pod:
    replica: Replica
    engine: Continuous | Padded
    ready_at: float
    leaving: bool = False


class Fleet:
    """The replicas of one run."""

    def __init__(
        self,
        world: World,
        spec: Spec,
        replicas: Sequence[int],
        batching: Batching,
        scaling: Scaling | None,
        scheduler: Scheduler,
        ledger: Ledger,
    ) -> None:
        self._world, self._batching, self._scaling = world, batching, scaling
        self._scheduler, self._ledger = scheduler, ledger
        self._spec = spec
        self._slots = {pool.name: spec.slots_of(pool) for pool in spec.pools}
        self._pools = {pool.name: pool for pool in spec.pools}
        self._profiles = {pool.name: profile_of(spec.engine_of(pool)) for pool in spec.pools}
        self._pods: dict[str, _Pod] = {}
        self._numbers = itertools.count()
        self.gpu_s = 0.0
        self._slot_s = self._busy_slot_s = 0.0
        self.history: list[tuple[int, ...]] = []
        """The replicas of each pool after every decision."""
        for pool, count in zip(self._pools, replicas, strict=True):
            for _ in range(count):
                self._add(pool, 0)

    @property
    def gpus(self) -> int:
        """With those of replicas that load or drain."""
        return sum(self._profiles[pod.replica.pool].gpus for pod in self._pods.values())

    def engine_at(self, url: str) -> Continuous | Padded:
        return self._pods[url].engine

    def continuous_at(self, url: str) -> Continuous:
        """For a leg of a hand-off, which no other kind of engine is given."""
        engine = self.engine_at(url)
        assert isinstance(engine, Continuous)
        return engine

    def _add(self, pool: str, ready_at: float) -> None:
        profile, slots, url = self._profiles[pool], self._slots[pool], str(next(self._numbers))
        context = self._spec.context_of(self._pools[pool])
        serves = frozenset([Target(self._spec.name_in(self._pools[pool]))])
        engine: Continuous | Padded
        if self._batching.kind == "continuous":
            engine = Continuous(self._world, profile, slots, self._batching)
            replica = Replica(
                url, pool, slots, serves, context_tokens=context, kv_tokens=profile.kv_tokens, exact=engine
            )
        else:
            engine = Padded(self._world, profile, slots, self._batching)
            replica = Replica(url, pool, slots * Padded.DEPTH, serves, context_tokens=context)
        self._pods[url] = _Pod(replica, engine, ready_at)

    def each_second(self, second: int) -> None:
        now = self._world.now
        for url, pod in list(self._pods.items()):
            replica = pod.replica
            slots = self._slots[replica.pool]
            self.gpu_s += self._profiles[replica.pool].gpus
            self._slot_s += slots
            self._busy_slot_s += min(slots, replica.in_flight)
            if isinstance(pod.engine, Padded):
                pod.engine.consider(0)
            if replica.serving:
                waiting, kv_tokens = pod.engine.load()
                kv_used = kv_tokens / (replica.kv_tokens or 1)
                self._scheduler.report(url, Report(waiting, kv_used, deferred=pod.engine.receiving), now)
            elif pod.leaving and not replica.in_flight:
                del self._pods[url]
            elif not pod.leaving and now >= pod.ready_at:
                replica.ramp_from = now if second else None
                self._scheduler.add_replica(replica, now)
        self._scheduler.each_second(1, now)
        if self._scaling and not second % self._scaling.every_s:
            self._scale(self._scaling, now)

    def _scale(self, scaling: Scaling, now: float) -> None:
        staying = [pod for pod in self._pods.values() if not pod.leaving]
        asked = Counter(pod.replica.pool for pod in staying)
        ready = Counter(pod.replica.pool for pod in staying if pod.replica.serving)
        counts = {pool: Count(asked[pool], ready[pool]) for pool in self._pools}
        pools = self._ledger.snapshot(now)
        self._scheduler.add_figures(pools)
        sizes = scaling.loop.step(now, counts, [RouterStats("", now, pools, [])]).sizes
        for pool, count in sizes.items():
            for _ in range(count - asked[pool]):
                self._add(pool, now + scaling.startup_s)
            if count < asked[pool]:
                members = [pod for pod in staying if pod.replica.pool == pool]
                members.sort(key=lambda pod: (pod.replica.serving, pod.replica.in_flight, -pod.ready_at))
                for pod in members[: asked[pool] - count]:
                    pod.leaving = True
                    self._scheduler.remove_replica(pod.replica.url)
        self.history.append(tuple(sizes.values()))

    def totals(self) -> dict[str, float]:
        """A replica is paid for while it loads and while it drains."""
        return {
            "utilisation": round(self._busy_slot_s / max(1, self._slot_s), 4),
            "gpu_hours": round(self.gpu_s / 3600, 3),
        }
