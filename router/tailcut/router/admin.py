"""The admin port: statistics for the autoscaler, metrics, probes, and the live page. It changes nothing."""

import msgspec

from tailcut.core.http.server import JSON, TEXT, Connection, Request
from tailcut.router.livepage import LivePage
from tailcut.router.service import Service


class Admin:
    def __init__(self, service: Service) -> None:
        self._service, self._page = service, LivePage(service)

    async def handle(self, request: Request, client: Connection) -> None:
        service = self._service
        match request.path:
            case b"/":
                client.send(200, b"content-type: text/html; charset=utf-8\r\n", await self._page.html())
            case b"/stats":
                client.send(200, JSON, msgspec.json.encode(service.stats()))
            case b"/metrics":
                client.send(200, TEXT, service.metrics.text())
            case b"/requests":
                client.send(200, b"content-type: application/jsonl\r\n", b"".join(service.log.recent))
            case b"/health":
                client.send(200, JSON, b'{"status":"ok"}')
            case b"/ready":
                client.send(200 if service.ready else 503, b"", b"")
            case _:
                raise request.no_route()
