"""One revision's present state, for the autoscaler, the metrics and the live page."""

import os
import time
from collections import Counter
from dataclasses import dataclass, field

from tailcut.core.ranks import worker_and_rank
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.stats import ReplicaStats, RouterStats
from tailcut.router.fleet.adapters import Adapters
from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.peers.mesh import Mesh
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.size import Sizes
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.router.telemetry.outcomes import OutcomeBook
from tailcut.router.telemetry.punctuality import Punctuality


@dataclass
class Overview:
    """The parts that telemetry reads. It changes none of them."""

    config: RouterConfig
    scheduler: Scheduler
    ledger: Ledger
    workers: Workers
    adapters: Adapters
    watchdog: Watchdog
    predictor: LivePredictor
    sizes: Sizes
    mesh: Mesh
    service: str
    revision: str
    outcomes: OutcomeBook = field(default_factory=OutcomeBook)
    punctuality: Punctuality = field(default_factory=Punctuality)
    identity: str = field(default_factory=lambda: os.urandom(8).hex())

    def stats(self) -> RouterStats:
        now = time.monotonic()
        slots = self.scheduler.costs.slots
        sessions: Counter[str] = Counter()
        for name, count in self.scheduler.sessions.live().items():
            sessions[worker_and_rank(name)[0]] += count
        replicas = []
        for url, worker in self.workers.known.items():
            pool = worker.address.pool
            stats = ReplicaStats(url, pool, slots[pool], self.watchdog.in_flight(url), bool(worker.offer))
            stats.sessions = sessions[url]
            stats.problem, stats.adapters = worker.problem, self.adapters.states_at(worker)
            if stats.serving:
                stats.serving_s = self.workers.age_s(url, now)
            replicas.append(stats)
        scheduled = len(self.scheduler.queue) + len(self.scheduler.running)
        pools = self.ledger.snapshot(now)
        self.scheduler.add_figures(pools)
        predictor, outcomes = self.predictor.stats(now), self.outcomes.snapshot()
        tenants = self.punctuality.tenants
        return RouterStats(
            self.identity, now, pools, replicas, predictor, scheduled, self.revision, outcomes, tenants
        )
