"""The parts that a router has for each revision of a service, and how they are connected."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from tailcut.core.spec.lineup import RevisionRoute
from tailcut.core.spec.section import seconds
from tailcut.router.fleet import events
from tailcut.router.fleet.adapters import Adapters
from tailcut.router.fleet.catalog import Catalog
from tailcut.router.fleet.failures import Failures
from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.peers.lessons import Lessons
from tailcut.router.peers.mesh import Mesh
from tailcut.router.peers.quotas import Quotas
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.size import Sizes
from tailcut.router.request.attempt import Backend
from tailcut.router.request.continuing import Continuing
from tailcut.router.request.cpuwork import CpuWork
from tailcut.router.request.handoff import HandOffs
from tailcut.router.request.retry import Budget
from tailcut.router.request.service import Revision, Service
from tailcut.router.request.tickets import Tickets
from tailcut.router.schedule.dispatcher import Dispatcher
from tailcut.router.schedule.learned import Learned
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.router.telemetry.metering import Metering
from tailcut.router.telemetry.overview import Overview
from tailcut.router.wiring.replicas import Replicas


def _call_later(delay_s: float, action: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(delay_s, action)


class Parts:
    """One queue, with its workers and its peers."""

    def __init__(
        self,
        service: Service,
        route: RevisionRoute,
        predictor: LivePredictor,
        worker_keys: Sequence[str],
        quotas: Quotas,
    ) -> None:
        config = self.config = route.config.model_copy(deep=True)  # the predictor moves its bounds
        self._service = service
        slots = {pool.name: pool.slots for pool in config.pools}
        self.stall_s = seconds(config.routing.stall_timeout)
        self.on_event: Callable[[events.Event], None] = lambda _: None
        sizes = Sizes()
        self.scheduler = Scheduler(config)
        self._replicas = Replicas(self.scheduler)
        self._dispatcher = Dispatcher(self.scheduler, time.monotonic, _call_later)
        ledger = Ledger(config, self.scheduler.costs)
        self.catalog = Catalog(route)
        workers = self.workers = Workers(self.catalog, self._on_fleet_event, worker_keys)
        self._adapters = Adapters(self.catalog, workers, self._on_loading)
        watchdog = self._watchdog = Watchdog(workers, self.stall_s)
        failures = self._failures = Failures(workers, watchdog)
        mesh = self.mesh = Mesh(config, self._dispatcher, failures.suspect)
        self._lessons = Lessons(self.scheduler, mesh.follower, predictor, sizes)
        mesh.hello.router, mesh.listeners = quotas.rank, [quotas, self._lessons]
        self.overview = Overview(
            config,
            self.scheduler,
            ledger,
            workers,
            self._adapters,
            watchdog,
            predictor,
            sizes,
            mesh,
            service.name,
            route.name,
        )
        self.revision = Revision(
            config=config,
            catalog=self.catalog,
            tickets=Tickets(config, predictor, workers, sizes),
            backend=Backend(
                config.routing,
                mesh.follower,
                ledger,
                workers,
                watchdog,
                failures,
                Continuing(workers),
                HandOffs(config, workers),
            ),
            cpu_work=CpuWork(workers),
            budget=Budget(max(slots.values())),
            overview=self.overview,
            metering=Metering(config, self.scheduler.costs, self.scheduler.pools.kv_tokens),
        )

    def learn_from(self, earlier: "Parts") -> None:
        """Takes what was learned of the same workers under other settings."""
        Learned.by(earlier.scheduler).teach(self.scheduler)
        self.overview.sizes.fit.restore(earlier.overview.sizes.fit.state())

    def _on_fleet_event(self, event: events.Event) -> None:
        match event:
            case events.Joined():
                self._replicas.add(event, time.monotonic())
            case events.Offers():
                self._replicas.set_targets(event)
            case events.Measured():
                self._replicas.report(event, time.monotonic())
                self._dispatcher.dispatch()
            case events.Left(url):
                self._replicas.remove(url)
                self.turn_back()
                self._dispatcher.dispatch()
            case events.Ejected(url):
                self.mesh.tell_leader_of(url)
        self.on_event(event)

    def _on_loading(self, url: str, is_loading: bool) -> None:
        for replica in self._replicas.of(url):
            replica.stands_still = is_loading
        self._share_adapters()

    def _share_adapters(self) -> None:
        """Only the leader loads adapters, and the other routers learn from it what came of that."""
        leader = self.mesh.follower.leader
        self.workers.lost_adapters = leader.beat.lost_adapters if leader else self._adapters.lost()
        self.mesh.tell_of_adapters(self._adapters.loading_at, {} if leader else self.workers.lost_adapters)

    @property
    def loading_at(self) -> set[str]:
        """The workers that any router is loading an adapter on."""
        return self.mesh.others_loading_at | ({self._adapters.loading_at} - {""})

    def turn_back(self) -> None:
        """Ends the wait of requests that should go elsewhere."""
        now = time.monotonic()
        self.mesh.follower.refuse_waiting(lambda ticket: self._service.refusal_of(self.revision, ticket, now))

    def upkeep(self, span_s: float, now: float, loading_at: Collection[str]) -> None:
        """Call it about once a second, with the service's workers that are loading an adapter."""
        self._watchdog.check(now, loading_at)
        pools = {url: worker.address.pool for url, worker in self.workers.known.items()}
        self.mesh.review(pools, len(self._replicas.serving), now)
        if self.mesh.follower.leader is None:
            self.scheduler.each_second(span_s, now)
            self._dispatcher.recall_stalled_transfers()
            if not loading_at and self.revision in self._service.revisions:
                self._adapters.give_a_turn()
        else:
            self.scheduler.sessions.end_idle(now)  # it may have led before
        self._lessons.upkeep(now, is_stable=self.revision in self._service.revisions[:1])
        self.overview.punctuality.fade(span_s)
        self._share_adapters()
        self.turn_back()

    def close(self) -> None:
        self.mesh.close()
        self._lessons.close()
        self._adapters.close()
        self._watchdog.close()
        self._failures.close()
        self.workers.close()
