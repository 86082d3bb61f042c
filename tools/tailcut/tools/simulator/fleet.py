"""The simulated replicas: what the operator and Kubernetes do to them, and what they cost."""

import itertools
import math
import random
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
class SpotLoss:
    """Once an hour, a cloud takes a share of each spot pool's replicas, and has no more for a while."""

    share: float
    away_s: float = 1200
    notice_s: float = 30
    every_s: int = 3600


@dataclass(frozen=True)
class Scaling:
    """A service's scaling loop, and how long its replicas take to start."""

    loop: ScalingLoop
    startup_s: float
    every_s: int = 2
    spot_loss: SpotLoss | None = None

    @classmethod
    def of(cls, spec: Spec, startup_s: float, spot_loss: SpotLoss | None = None) -> "Scaling":
        """Decisions are applied even in recommend mode, since their effect is what is being asked about."""
        acting = spec.model_copy(update={"scaling": spec.scaling.model_copy(update={"mode": "auto"})})
        return cls(ScalingLoop(acting), startup_s, spot_loss=spot_loss)


@dataclass(eq=False)
class _Pod:
    replica: Replica
    engine: Continuous | Padded
    ready_at: float
    leaving: bool = False
    dies_at: float = math.inf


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
        self._gpu_s = dict.fromkeys(self._pools, 0.0)
        self._random = random.Random(0)
        self._nodes: dict[str, int] = {}
        """The most replicas that each spot pool can have, until `_nodes_return_at`."""
        self._nodes_return_at = 0.0
        self._asked = dict(zip(self._pools, replicas, strict=True))
        self._slot_s = self._busy_slot_s = 0.0
        self.history: list[tuple[int, ...]] = []
        """The replicas of each pool after every decision."""
        for pool, count in zip(self._pools, replicas, strict=True):
            for _ in range(count):
                self._add(pool, 0)

    @property
    def gpu_s(self) -> float:
        return sum(self._gpu_s.values())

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
            self._gpu_s[replica.pool] += self._profiles[replica.pool].gpus
            self._slot_s += slots
            self._busy_slot_s += min(slots, replica.in_flight)
            if isinstance(pod.engine, Padded):
                pod.engine.consider(0)
            if replica.serving:
                self._scheduler.roster.report(url, self._report_of(pod), now)
            elif pod.leaving and not replica.in_flight:
                del self._pods[url]
            elif now >= pod.dies_at:
                self.continuous_at(url).die()
            elif not pod.leaving and now >= pod.ready_at:
                replica.ramp_from = now if second else None
                self._scheduler.roster.add(replica, now)
        self._scheduler.each_second(1, now)
        if self._scaling and (loss := self._scaling.spot_loss) and second % loss.every_s == loss.every_s // 2:
            self._lose_spot(loss, now)
        if self._scaling and not second % self._scaling.every_s:
            self._scale(self._scaling, now)

    def _report_of(self, pod: _Pod) -> Report:
        """What a router would read in the engine's metrics."""
        engine, (waiting, kv_tokens) = pod.engine, pod.engine.load()
        report = Report(waiting, kv_tokens / (pod.replica.kv_tokens or 1), deferred=engine.receiving)
        if self._profiles[pod.replica.pool].host_cache_tokens and isinstance(engine, Continuous):
            return report._replace(host_loads=(engine.host.loaded_tokens, engine.host.loaded_s))
        return report

    def _staying(self, pool: str) -> list[_Pod]:
        return [pod for pod in self._pods.values() if pod.replica.pool == pool and not pod.leaving]

    def _drain(self, pod: _Pod) -> None:
        pod.leaving = True
        self._scheduler.roster.remove(pod.replica.name)

    def _lose_spot(self, loss: SpotLoss, now: float) -> None:
        self._nodes_return_at = now + loss.away_s
        for name in (name for name, pool in self._pools.items() if pool.spot):
            pods = self._staying(name)
            count = math.floor(loss.share * len(pods) + self._random.random())  # right on average
            self._nodes[name] = len(pods) - count
            for pod in self._random.sample(pods, count):
                pod.dies_at = now + loss.notice_s
                self._drain(pod)

    def _scale(self, scaling: Scaling, now: float) -> None:
        if now >= self._nodes_return_at:
            self._nodes = {}
        staying = {pool: self._staying(pool) for pool in self._pools}
        counts = {}
        for pool, asked in self._asked.items():
            ready = sum(pod.replica.serving for pod in staying[pool])
            counts[pool] = Count(asked, ready, stuck=max(0, asked - self._nodes.get(pool, asked)))
        pools = self._ledger.snapshot(now)
        self._scheduler.add_figures(pools)
        self._asked = scaling.loop.step(now, counts, [RouterStats("", now, pools, [])]).sizes
        for pool, asked in self._asked.items():
            pods, placed = staying[pool], min(asked, self._nodes.get(pool, asked))
            for _ in range(placed - len(pods)):
                self._add(pool, now + scaling.startup_s)
            if placed < len(pods):
                live = self._scheduler.sessions.live()
                pods.sort(
                    key=lambda p: (p.replica.serving, p.replica.in_flight + live[p.replica.name], -p.ready_at)
                )
                for pod in pods[: len(pods) - placed]:
                    self._drain(pod)
        self.history.append(tuple(self._asked.values()))

    def totals(self) -> dict[str, float]:
        """A replica is paid for while it loads and while it drains. A cost needs every pool's price."""
        totals = {
            "utilisation": round(self._busy_slot_s / max(1, self._slot_s), 4),
            "gpu_hours": round(self.gpu_s / 3600, 3),
        }
        prices = {name: self._spec.gpu_price_of(pool) for name, pool in self._pools.items()}
        if None not in prices.values():
            totals["cost"] = round(sum(self._gpu_s[name] * (prices[name] or 0) for name in prices) / 3600, 2)
        return totals
