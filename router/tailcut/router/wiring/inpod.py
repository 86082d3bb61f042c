"""The router as the operator starts it: for one service, or for an endpoint's.

It follows lineups and workers through the API server, so it needs neither the operator nor a restart.
"""

import asyncio
import logging
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tailcut.core import ports
from tailcut.core.http.listener import any_host
from tailcut.core.kube import resources
from tailcut.core.kube.client import Kube
from tailcut.core.kube.resources import COMPONENT_LABEL, SERVICE_LABEL, Json, annotation, label
from tailcut.core.lifetime import background, stop_signal
from tailcut.core.spec.lineup import Lineup, Roster
from tailcut.core.spec.router import Routing
from tailcut.router.fleet.discovery import routers_in, watch, workers_in
from tailcut.router.wiring.hosted import Belongings, Hosted
from tailcut.router.wiring.router import Files, Router
from tailcut.router.wiring.serving import Ports, serving

_Told = TypeVar("_Told", bound=BaseModel)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pod:
    """Who this router is."""

    namespace: str
    owner: str
    """The value of its service label."""
    address: str
    is_endpoints: bool


def _told(body: Json, key: str, kind: type[_Told]) -> _Told | None:
    try:
        return kind.model_validate_json(text) if (text := annotation(body, key)) else None
    except ValidationError as error:
        log.error("%s of %s is unreadable, so the last one stands: %s", key, body["metadata"]["name"], error)
        return None


class Following:
    """Makes a router serve what the API server says. What is missing there for a moment stays as it was."""

    def __init__(self, router: Router, pod: Pod, belongings: Belongings) -> None:
        self._router = router
        self._pod = pod
        self._members = None if pod.is_endpoints else {pod.owner: belongings}
        self._lineups: dict[str, Lineup] = {}
        self._slices: dict[str, list[Json]] | None = None
        self._hosted: dict[str, Hosted] = {}
        self._changed = asyncio.Event()
        self.has_begun = asyncio.Event()

    def take_services(self, services: list[Json]) -> None:
        for body in services:
            if lineup := _told(body, resources.LINEUP, Lineup):
                self._lineups[lineup.service] = lineup
            is_own = label(body, SERVICE_LABEL) == self._pod.owner
            if is_own and (roster := _told(body, resources.ROSTER, Roster)):
                self._take_roster(roster)
        self._changed.set()

    def _take_roster(self, roster: Roster) -> None:
        """A pod that was started before a service joined lacks that service's Secrets, and will soon be
        replaced. Until then it leaves the service out, unless it already serves it."""
        self._members = {}
        for member in roster.members:
            keys = list(map(Path, member.keys))
            has_keys = all(path.parent.exists() for path in keys)
            if has_keys:
                self._router.access.guard(member.service, keys)
            has_workers_key = not member.key_variable or member.key_variable in os.environ
            if (has_keys and has_workers_key) or member.service in self._hosted:
                predictor = Path(member.predictor) if member.predictor else None
                self._members[member.service] = Belongings(predictor, None, member.key_variable)

    def take_slices(self, slices: list[Json]) -> None:
        is_first, self._slices = self._slices is None, defaultdict(list)
        for piece in slices:
            self._slices[label(piece, SERVICE_LABEL)].append(piece)
        for name in self._hosted:
            self._connect(name)
        if is_first:
            self._changed.set()

    def _connect(self, name: str) -> None:
        slices, own = (self._slices or {}).get(name, []), self._pod.address
        zones = routers_in(slices)
        self._hosted[name].set_peers([(at, ports.PEER_PORT) for at in zones if at != own], zones.get(own, ""))
        self._hosted[name].set_workers(workers_in(slices))

    async def keep_following(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._members is None or self._slices is None:
                continue
            members = {name: given for name, given in self._members.items() if name in self._lineups}
            if members or self._pod.is_endpoints:
                await self._apply(members)
                self.has_begun.set()

    async def _apply(self, members: dict[str, Belongings]) -> None:
        for name, belongings in members.items():
            if name in self._hosted:
                self._hosted[name].prepare(self._lineups[name])
            else:
                self._hosted[name] = self._router.host(self._lineups[name], belongings)
                self._hosted[name].service.is_shared = self._pod.is_endpoints
                self._connect(name)
        await asyncio.gather(*(hosted.probed() for hosted in self._hosted.values()))
        self._hosted = {name: self._hosted[name] for name in members}
        self._router.publish(list(self._hosted.values()))


async def run(routing: Routing, files: Files, pod: Pod) -> None:
    router = Router(routing, files, is_endpoints=pod.is_endpoints)
    following = Following(router, pod, files.belongings)
    selector = SERVICE_LABEL if pod.is_endpoints else f"{SERVICE_LABEL}={pod.owner}"
    services, slices = (each.path(pod.namespace) for each in (resources.SERVICES, resources.ENDPOINT_SLICES))
    async with (
        Kube.connect() as kube,
        background(
            watch(kube, services, f"{selector},{COMPONENT_LABEL}=router", following.take_services),
            watch(kube, slices, selector, following.take_slices),
            following.keep_following(),
        ),
    ):
        await following.has_begun.wait()
        stop, host = stop_signal(), any_host()
        listening = Ports(host, ports.HTTP_PORT, ports.GRPC_PORT, ports.ADMIN_PORT, ports.PEER_PORT)
        async with serving(router, listening):
            await stop.wait()
