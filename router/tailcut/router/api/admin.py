"""The admin port: statistics for the autoscaler, metrics, probes, and the live page. It changes nothing."""

from dataclasses import dataclass

import msgspec

from tailcut.core.http.server import JSON, TEXT, Connection, Request
from tailcut.router.api.livepage import LivePage
from tailcut.router.api.readiness import Readiness
from tailcut.router.telemetry.overview import Overview
from tailcut.router.telemetry.recorder import Recorder


@dataclass
class Admin:
    """The routes of the admin port."""

    overview: Overview
    recorder: Recorder
    readiness: Readiness
    page: LivePage

    async def handle(self, request: Request, client: Connection) -> None:
        match request.path:
            case b"/":
                client.send(200, b"content-type: text/html; charset=utf-8\r\n", await self.page.html())
            case b"/stats":
                client.send(200, JSON, msgspec.json.encode(self.overview.stats()))
            case b"/metrics":
                client.send(200, TEXT, self.recorder.metrics.text())
            case b"/requests":
                client.send(200, b"content-type: application/jsonl\r\n", b"".join(self.recorder.log.recent))
            case b"/health":
                client.send(200, JSON, b'{"status":"ok"}')
            case b"/ready":
                client.send(200 if self.readiness.ready else 503, b"", b"")
            case _:
                raise request.no_route()
