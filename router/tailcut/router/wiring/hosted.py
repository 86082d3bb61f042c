"""One service in a router: its predictor, and the parts of each revision that is, or lately was, in its
lineup.

A revision whose settings change gets new parts too. New parts take requests once their workers have been
probed, and those that they replace are closed once their requests have ended.
"""

import asyncio
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tailcut.core.ports import GENERATED_KEY_VARIABLE, WORKER_KEY_VARIABLE
from tailcut.core.spec.lineup import Lineup, RevisionRoute, digest
from tailcut.router.fleet.workers import Address
from tailcut.router.peers.mesh import Peer
from tailcut.router.peers.quotas import Quotas
from tailcut.router.predict.live import LivePredictor
from tailcut.router.request.service import Service
from tailcut.router.wiring.parts import Parts


@dataclass(frozen=True)
class Belongings:
    """What a router is given for one service."""

    predictor: Path | None = None
    state: Path | None = None
    key_variable: str = WORKER_KEY_VARIABLE

    def among_several(self, service: str) -> "Belongings":
        """Each service then keeps what it learns in a folder of its own."""
        return replace(self, state=self.state and self.state / digest(service))


def _identity(route: RevisionRoute) -> tuple[str, str]:
    return route.name, digest([route.config.model_dump(mode="json"), route.groups])


class Hosted:
    """Give it a lineup with `prepare`, and then `publish` it."""

    def __init__(self, lineup: Lineup, belongings: Belongings, quotas: Quotas) -> None:
        self.service = Service(lineup.service, lineup.revisions[0].config.goal)
        self._quotas = quotas
        self.belongings = belongings
        first = lineup.revisions[0].config.model_copy(deep=True)
        self.predictor = LivePredictor(first, belongings.predictor, belongings.state)
        own, generated = (
            os.environ.get(name, "").strip() for name in (belongings.key_variable, GENERATED_KEY_VARIABLE)
        )
        self._worker_keys = [own, generated] if generated else [own]
        self.parts: dict[tuple[str, str], Parts] = {}
        self._addresses: list[Address] | None = None
        self._peers: list[Peer] = []
        self._zone = ""
        self._chores: list[asyncio.Task[None]] = []
        self.prepare(lineup)

    def prepare(self, lineup: Lineup) -> None:
        self._lineup = lineup
        for route in lineup.revisions:
            if _identity(route) not in self.parts:
                parts = Parts(self.service, route, self.predictor, self._worker_keys, self._quotas)
                for (name, _), earlier in self.parts.items():
                    if name == route.name:
                        parts.learn_from(earlier)
                self.parts[_identity(route)] = parts
                self.predictor.move_to(parts.config)
                # Not by its settings, whose spelling may differ between versions.
                parts.mesh.hello.queue = route.name and f"{lineup.service} {route.name}"
                self._connect(parts)

    async def probed(self) -> None:
        await asyncio.gather(*(self.parts[_identity(route)].workers.probed() for route in self._unpublished))

    @property
    def _unpublished(self) -> list[RevisionRoute]:
        return [
            r
            for r in self._lineup.revisions
            if self.parts[_identity(r)].revision not in self.service.revisions
        ]

    def publish(self) -> None:
        service, routes = self.service, self._lineup.revisions
        is_another_set = [each.name for each in service.revisions] != [route.name for route in routes]
        service.revisions = [self.parts[_identity(route)].revision for route in routes]
        service.share, service.goal = self._lineup.share, routes[0].config.goal
        self.predictor.move_to(service.revisions[0].config)
        for route, revision in zip(routes, service.revisions, strict=True):
            revision.catalog.follow(route)
            if is_another_set:
                revision.overview.outcomes.reset()
        for parts in self.parts.values():
            parts.turn_back()

    def retire(self) -> None:
        self.prepare(Lineup(service=self.service.name, revisions=[]))
        self.service.revisions = []

    def set_workers(self, addresses: Iterable[Address]) -> None:
        self._addresses = list(addresses)
        for parts in self.parts.values():
            self._connect(parts)

    def set_peers(self, peers: Iterable[Peer], zone: str = "") -> None:
        self._peers, self._zone = list(peers), zone
        for parts in self.parts.values():
            self._connect(parts)

    def _connect(self, parts: Parts) -> None:
        groups = parts.catalog.route.groups
        parts.revision.tickets.zone = self._zone
        parts.mesh.update(self._peers)
        if self._addresses is not None:
            parts.workers.update(each for each in self._addresses if each.group == groups.get(each.pool, ""))

    def upkeep(self, span_s: float, now: float) -> None:
        """Call it about once a second. It raises whatever has stopped the predictor's chores."""
        if not self._chores:
            chores = self.predictor.keep_current(), self.predictor.keep_training()
            self._chores = [asyncio.create_task(chore) for chore in chores]
        for chore in self._chores:
            if chore.done():
                chore.result()
        wanted = {_identity(route) for route in self._lineup.revisions}
        for identity, parts in list(self.parts.items()):
            parts.upkeep(span_s, now, {url for each in self.parts.values() for url in each.loading_at})
            is_in_use = parts.revision.in_progress or parts.revision in self.service.revisions
            if identity not in wanted and not is_in_use:
                self.parts.pop(identity).close()

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        for parts in self.parts.values():
            parts.close()
        await self.predictor.save()
