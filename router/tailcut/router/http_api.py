"""The OpenAI API."""

import math

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.server import EVENT_STREAM, JSON, Connection, Request
from tailcut.router.exchange import Exchange, request_id
from tailcut.router.service import Service

_IS_CHAT = {b"/v1/chat/completions": True, b"/v1/completions": False}


def _timeout_s(request: Request) -> float | None:
    if (given := request.headers.get(b"x-tailcut-timeout")) is None:
        return None
    try:
        if 0 < (value := float(given)) < math.inf:
            return min(value, 1e6)
    except ValueError:
        pass
    raise RequestError(Ending.INVALID, "x-tailcut-timeout must be a positive number of seconds")


def _headers(exchange: Exchange) -> bytes:
    lines = f"x-request-id: {exchange.id}\r\n"
    if exchange.pool:
        lines += f"x-tailcut-pool: {exchange.pool}\r\n"
    if exchange.prediction:
        stages = ", ".join([f"{stage};dur={ms}" for stage, ms in exchange.timings_ms().items()])
        lines += f"x-tailcut-predicted-tokens: {exchange.prediction.tokens}\r\nserver-timing: {stages}\r\n"
    return lines.encode()


class HttpApi:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def handle(self, request: Request, client: Connection) -> None:
        path = request.path
        if path in _IS_CHAT:
            if request.method != b"POST":
                raise RequestError(Ending.INVALID, f"{path.decode()} takes POST", status=405)
            await self._generate(request, client, _IS_CHAT[path])
        elif path == b"/v1/models":
            listing = {"object": "list", "data": list(self._service.workers.models.values())}
            client.send(200, JSON, msgspec.json.encode(listing))
        elif path == b"/health":
            if not self._service.ready:
                raise RequestError(Ending.UNAVAILABLE, "the workers are not ready yet", retry_after_s=1)
            client.send(200, JSON, b'{"status":"ok"}')
        else:
            raise request.no_route()

    async def _generate(self, request: Request, client: Connection, chat: bool) -> None:
        identity = request_id(request.headers.get(b"x-request-id", b"").decode("latin-1"))
        exchange = Exchange(self._service, identity, "http")
        client.on_backpressure = exchange.backpressure
        try:
            whole = await exchange.run(
                request.body,
                chat=chat,
                opened=lambda: client.start(EVENT_STREAM + _headers(exchange)),
                write=client.write,
                timeout_s=_timeout_s(request),
            )
        except RequestError as error:
            client.fail(error, _headers(exchange))
        else:
            client.end() if exchange.first_token_at else client.send(200, JSON + _headers(exchange), whole)
