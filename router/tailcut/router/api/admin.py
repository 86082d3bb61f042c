"""The admin port: statistics for the autoscaler, metrics, probes, and the live page. It changes nothing."""

import time
from dataclasses import dataclass

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.server import JSON, TEXT, Connection, Request
from tailcut.router.admit.access import Access
from tailcut.router.api.livepage import LivePage
from tailcut.router.api.readiness import Readiness
from tailcut.router.request.directory import Directory
from tailcut.router.request.service import Service
from tailcut.router.telemetry.recorder import Recorder


@dataclass
class Admin:
    """The routes of the admin port. Where a router has several services, `?service=` picks one."""

    access: Access
    directory: Directory
    recorder: Recorder
    readiness: Readiness
    page: LivePage

    def _service(self, request: Request) -> Service:
        name = request.query.get("service")
        if found := next((each for each in self.directory.services if name in (None, each.name)), None):
            return found
        raise RequestError(Ending.NOT_FOUND, "this router has no such service")

    def _requests(self, request: Request) -> list[bytes]:
        lines = list(self.recorder.log.recent)
        if len(self.directory.services) == 1:
            return lines
        mark = b'"service":%b' % msgspec.json.encode(self._service(request).name)
        return [line for line in lines if mark in line]

    def _scraped(self, request: Request, client: Connection) -> bytes:
        caller = client.address, request.headers.get(b"user-agent")
        is_prometheus = b"x-prometheus-scrape-timeout-seconds" in request.headers
        self.recorder.scrapers.note(caller, time.monotonic(), is_prometheus=is_prometheus)
        return self.recorder.metrics.text() + self.recorder.usage.text()

    async def handle(self, request: Request, client: Connection) -> None:
        match request.path:
            case b"/":
                html = await self.page.html(self._service(request), self._requests(request))
                client.send(200, b"content-type: text/html; charset=utf-8\r\n", html)
            case b"/stats":
                client.send(
                    200, JSON, msgspec.json.encode(self._service(request).revisions[0].overview.stats())
                )
            case b"/revisions":
                services = [
                    each for each in self.directory.services if each.name == request.query.get("service")
                ]
                stats = [revision.overview.stats() for each in services for revision in each.revisions]
                client.send(200, JSON, msgspec.json.encode(stats))
            case b"/metrics":
                client.send(200, TEXT, self._scraped(request, client))
            case b"/requests":
                lines = self._requests(request) if "service" in request.query else self.recorder.log.recent
                client.send(200, b"content-type: application/jsonl\r\n", b"".join(lines))
            case b"/keys":
                client.send(200, JSON, msgspec.json.encode({"problem": self.access.problem}))
            case b"/health":
                client.send(200, JSON, b'{"status":"ok"}')
            case b"/ready":
                client.send(200 if self.readiness.ready else 503, b"", b"")
            case _:
                raise request.no_route()
