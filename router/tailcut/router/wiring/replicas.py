"""Turns what the fleet says of workers into the scheduler's replicas: one for each data-parallel rank."""

import dataclasses
import math

from tailcut.core.ranks import replica_names
from tailcut.router.fleet import events
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.replicas.slots import SlotFinder
from tailcut.router.schedule.scheduler import Scheduler


class Replicas:
    """Those of one revision."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.serving: dict[str, events.Joined] = {}
        """The workers, by URL."""

    def of(self, url: str) -> list[Replica]:
        names = replica_names(url, self.serving[url].ranks) if url in self.serving else []
        return [self._scheduler.replicas[name] for name in names]

    def add(self, worker: events.Joined, now: float) -> None:
        self.remove(worker.url)
        self.serving[worker.url] = worker
        scheduler, route = self._scheduler, self._scheduler.pools.routes[worker.pool]
        slots = route.slots if route.finds_slots else math.ceil(route.slots / worker.ranks)
        for name in replica_names(worker.url, worker.ranks):
            replica = Replica(name, worker.pool, slots, worker.serves, worker.zone, worker.context_tokens)
            replica.ranks = worker.ranks
            replica.slot_finder = SlotFinder(slots) if route.finds_slots else None
            # A gradual start guards against a flood, and an idle service has none to send.
            if worker.cold and (scheduler.running or scheduler.queue):
                replica.ramp_from = now
            scheduler.roster.add(replica, now)

    def remove(self, url: str) -> None:
        for replica in self.of(url):
            self._scheduler.roster.remove(replica.name)
        self.serving.pop(url, None)

    def set_targets(self, offers: events.Offers) -> None:
        for replica in self.of(offers.url):
            self._scheduler.roster.set_targets(replica.name, offers.serves)
            self.serving[offers.url] = dataclasses.replace(self.serving[offers.url], serves=offers.serves)

    def report(self, measured: events.Measured, now: float) -> None:
        """The ranks may show only now, if the metrics could not be read when the worker joined."""
        reports, worker = measured.metrics.reports, self.serving.get(measured.url)
        if worker and worker.ranks != len(reports) and measured.metrics.holds is not None:
            self.add(dataclasses.replace(worker, ranks=len(reports), cold=False), now)
        for number, replica in enumerate(self.of(measured.url)):
            self._scheduler.roster.report(replica.name, reports[min(number, len(reports) - 1)], now)
