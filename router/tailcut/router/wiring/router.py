"""A router's parts, and how they are connected."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.router.admit.access import Access
from tailcut.router.admit.bodies import Bodies
from tailcut.router.admit.largebody import Admitter
from tailcut.router.api.readiness import Readiness
from tailcut.router.api.tls import Tls
from tailcut.router.fleet import events
from tailcut.router.fleet.catalog import Catalog
from tailcut.router.fleet.failures import Failures
from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.peers.mesh import Mesh
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.size import Sizes
from tailcut.router.request.attempt import Backend
from tailcut.router.request.continuing import Continuing
from tailcut.router.request.cpuwork import CpuWork
from tailcut.router.request.path import RequestPath
from tailcut.router.request.retry import Budget
from tailcut.router.request.tickets import Tickets
from tailcut.router.schedule.dispatcher import Dispatcher
from tailcut.router.schedule.ledger import Ledger
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.telemetry.descriptors import Descriptors
from tailcut.router.telemetry.overview import Overview
from tailcut.router.telemetry.recorder import Recorder
from tailcut.router.telemetry.requestlog import RequestLog

_UPKEEP_EVERY_S = 1.0


@dataclass(frozen=True)
class Files:
    """The files that a router may be given."""

    predictor: Path | None = None
    state: Path | None = None
    keys: Path | None = None
    tls: Path | None = None
    request_log: Path | None = None
    log_features: bool = True


def _call_later(delay_s: float, action: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(delay_s, action)


class Router:
    """Everything but the ports, which `serving` opens."""

    def __init__(self, config: RouterConfig, files: Files | None = None) -> None:
        files = files or Files()
        self.config = config
        self._slots = {pool.name: pool.slots for pool in config.pools}
        self._stall_s = seconds(config.routing.stall_timeout)
        self.access = Access(files.keys)
        self.tls = Tls(files.tls) if files.tls else None
        log = RequestLog(files.request_log, files.log_features)
        self.predictor = LivePredictor(config, files.predictor, files.state)

        sizes = Sizes()

        self.scheduler = Scheduler(config)
        self._dispatcher = Dispatcher(config, self.scheduler, time.monotonic, _call_later)
        ledger = Ledger(config, self.scheduler.costs)
        self.catalog = Catalog(config)
        self.workers = Workers(self._slots.keys(), self.catalog, self._on_fleet_event)
        self._watchdog = Watchdog(self.workers, self._stall_s)
        self.failures = Failures(self.workers, self._watchdog)
        self.mesh = Mesh(config, self._dispatcher, self.failures.suspect)

        self.overview = Overview(
            config, self.scheduler, ledger, self.workers, self._watchdog, self.predictor, sizes, self.mesh
        )
        self.recorder = Recorder(self.overview, log)
        self.readiness = Readiness(self.catalog, None if config.outage_s is None else self.workers)
        self.path = RequestPath(
            config=config,
            access=self.access,
            bodies=Bodies(self.access),
            admitter=Admitter(),
            catalog=self.catalog,
            tickets=Tickets(config, self.predictor, self.workers, self.catalog, sizes),
            backend=Backend(
                config.routing,
                self.mesh.follower,
                ledger,
                self.workers,
                self._watchdog,
                self.failures,
                Continuing(self.workers),
            ),
            cpu_work=CpuWork(self.workers),
            budget=Budget(max(self._slots.values())),
            recorder=self.recorder,
        )

    def _on_fleet_event(self, event: events.Event) -> None:
        scheduler, now = self.scheduler, time.monotonic()
        match event:
            case events.Joined(url, pool, zone, serves, context_tokens, cold):
                replica = Replica(url, pool, self._slots[pool], serves, zone, context_tokens)
                # A gradual start guards against a flood, and an idle service has none to send.
                if cold and (scheduler.running or scheduler.queue):
                    replica.ramp_from = now
                scheduler.add_replica(replica, now)
            case events.Measured(url, metrics):
                scheduler.report(url, metrics.waiting, metrics.kv_used, now, metrics.kv_tokens)
                self._dispatcher.dispatch()
            case events.Left(url):
                scheduler.remove_replica(url)
                self.mesh.follower.give_back(self.workers.one_serving)
                self._dispatcher.dispatch()
            case events.Ejected(url):
                self.mesh.tell_leader_of(url)

    async def upkeep(self) -> None:
        descriptors = Descriptors()
        while True:
            before = time.monotonic()
            await asyncio.sleep(min(_UPKEEP_EVERY_S, self._stall_s / 4) or _UPKEEP_EVERY_S)
            now = time.monotonic()
            self._watchdog.check(now)
            pools = {url: worker.address.pool for url, worker in self.workers.known.items()}
            self.mesh.review(pools, len(self.scheduler.replicas), now)
            if self.mesh.follower.leader is None:
                self.scheduler.each_second(now - before, now)
            if descriptors.are_out(now):
                continue
            self.access.reload()
            if self.tls:
                self.tls.reload()

    async def close(self) -> None:
        self.mesh.close()
        self._watchdog.close()
        self.failures.close()
        self.workers.close()
        await self.path.admitter.close()
        await self.predictor.save()
        await self.recorder.close()
