"""A router: what all its services share, and the services themselves."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tailcut.core.spec.lineup import Lineup
from tailcut.core.spec.router import Routing
from tailcut.router.admit.access import Access
from tailcut.router.admit.bodies import Bodies
from tailcut.router.admit.largebody import Admitter
from tailcut.router.api.readiness import Readiness
from tailcut.router.api.tls import Tls
from tailcut.router.peers.mesh import Mesh
from tailcut.router.peers.quotas import Quotas
from tailcut.router.request.directory import Directory
from tailcut.router.request.path import RequestPath
from tailcut.router.telemetry.descriptors import Descriptors
from tailcut.router.telemetry.recorder import Recorder
from tailcut.router.telemetry.requestlog import RequestLog
from tailcut.router.telemetry.usage import Usage
from tailcut.router.wiring.hosted import Belongings, Hosted
from tailcut.router.wiring.parts import Parts

_UPKEEP_EVERY_S = 1.0


@dataclass(frozen=True)
class Files:
    """The files that a router may be given."""

    predictor: Path | None = None
    state: Path | None = None
    keys: Sequence[Path] = ()
    tls: Path | None = None
    request_log: Path | None = None
    log_features: bool = False

    @property
    def belongings(self) -> Belongings:
        return Belongings(self.predictor, self.state)


class Router:
    """Everything but the ports, which `serving` opens. Of `routing` it takes what concerns clients."""

    def __init__(self, routing: Routing, files: Files, *, is_endpoints: bool = False) -> None:
        self.routing = routing
        self.access = Access(files.keys)
        self.tls = Tls(files.tls) if files.tls else None
        directory = self.directory = Directory()
        log = RequestLog(files.request_log, files.log_features)
        usage = Usage(lambda: directory.accounts(self.access))
        self.recorder = Recorder(lambda: [each.overview for each in directory.revisions], usage, log)
        self.quotas = Quotas(self._meshes, is_endpoints=is_endpoints)
        self.readiness = Readiness(directory)
        self.path = RequestPath(
            routing, self.access, self.quotas, Bodies(self.access), Admitter(), directory, self.recorder
        )
        self.hosted: list[Hosted] = []
        """With those that have left the directory, and still have requests."""

    @property
    def parts(self) -> list[Parts]:
        """Those that take requests first."""
        every = [parts for hosted in self.hosted for parts in hosted.parts.values()]
        return sorted(every, key=lambda parts: parts.revision not in self.directory.revisions)

    def _meshes(self) -> list[Mesh]:
        return [parts.mesh for hosted in self.hosted for parts in hosted.parts.values()]

    def host(self, lineup: Lineup, belongings: Belongings) -> Hosted:
        """It takes no requests until it is published."""
        self.hosted.append(hosted := Hosted(lineup, belongings, self.quotas))
        return hosted

    def publish(self, services: list[Hosted]) -> None:
        """Takes all that are to be served, and retires any other. The earlier has the better claim to a
        name."""
        for hosted in self.hosted:
            if hosted in services:
                hosted.publish()
            else:
                hosted.retire()
        self.directory.services = [hosted.service for hosted in services]

    async def upkeep(self) -> None:
        descriptors, span_s = Descriptors(), 0.0
        while True:
            now = time.monotonic()
            for hosted in list(self.hosted):
                hosted.upkeep(span_s, now)
                if not hosted.parts:
                    self.hosted.remove(hosted)
                    await hosted.close()
            if self.recorder.usage.is_exported:
                self.recorder.usage.open_accounts()
            if not descriptors.are_out(now):
                self.access.reload()
                if self.tls:
                    self.tls.reload()
            await asyncio.sleep(min([_UPKEEP_EVERY_S, *(p.stall_s / 4 for p in self.parts if p.stall_s)]))
            span_s = time.monotonic() - now

    async def close(self) -> None:
        await self.path.admitter.close()
        await self.recorder.close()
        for hosted in self.hosted:
            await hosted.close()
