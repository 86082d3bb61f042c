"""The OpenAI API."""

import contextlib
import functools
import math
from collections.abc import Mapping

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.http.compression import decompress
from tailcut.core.http.server import EVENT_STREAM, JSON, Connection, Request
from tailcut.core.spec.section import seconds
from tailcut.router.admit.bodies import COUNTED_FROM_BYTES
from tailcut.router.admit.routes import DESCRIBING, RESPONSES, ROUTES, Route
from tailcut.router.api.cors import Cors
from tailcut.router.api.keepalive import KeepAlive
from tailcut.router.api.ownevents import own_events_for
from tailcut.router.api.pacing import PacedStream, Pacer
from tailcut.router.api.readiness import Readiness
from tailcut.router.relay.backpressure import Backpressure
from tailcut.router.request.client import Client
from tailcut.router.request.path import RequestPath
from tailcut.router.telemetry.record import Record


def _text(request: Request) -> dict[str, str]:
    return {
        name.decode("latin-1"): value.decode("latin-1").strip() for name, value in request.headers.items()
    }


def _timeout_s(headers: Mapping[str, str]) -> float | None:
    if (given := headers.get("x-tailcut-timeout")) is None:
        return None
    try:
        if 0 < (value := float(given)) < math.inf:
            return min(value, 1e6)
    except ValueError:
        pass
    raise RequestError(Ending.INVALID, "x-tailcut-timeout must be a positive number of seconds")


def _headers(record: Record) -> bytes:
    lines = f"x-request-id: {record.id}\r\n"
    lines += "".join([f"{name}: {value}\r\n" for name, value in record.allowance])
    if record.pool:
        lines += f"x-tailcut-pool: {record.pool}\r\nx-tailcut-tier: {record.tier}\r\n"
    if record.revision:
        lines += f"x-tailcut-revision: {record.revision}\r\n"
    if record.prediction:
        stages = ", ".join(
            [f"{stage};dur={ms}" for stage, ms in record.timings_ms().items() if ms is not None]
        )
        lines += f"x-tailcut-predicted-tokens: {record.prediction.tokens}\r\nserver-timing: {stages}\r\n"
    return lines.encode()


class HttpApi:
    """Answers the router's own routes, and sends those in `ROUTES` down the request path."""

    def __init__(self, path: RequestPath, readiness: Readiness) -> None:
        self._path = path
        self._readiness = readiness
        self._client_timeout_s = seconds(path.routing.client_timeout)
        self._cors = Cors(path.routing.cors_origins or ())
        self._keep_alive = KeepAlive()
        self._pacer = Pacer()

    def vet(self, request: Request) -> None:
        """A stranger's large body is refused unread."""
        request.reply_headers = self._cors.headers(request)
        large = int(request.headers.get(b"content-length", 0)) > COUNTED_FROM_BYTES
        if large or request.headers.keys() & {b"transfer-encoding", b"content-encoding"}:
            key = self._path.access.authenticate(_text(request)).key
            request.charge = functools.partial(self._path.bodies.charge, key)

    async def handle(self, request: Request, client: Connection) -> None:
        path = request.path
        if preflight := self._cors.preflight(request):
            client.send(200, preflight, b"")
        elif route := ROUTES.get(path):
            if request.method != b"POST":
                raise RequestError(Ending.INVALID, f"{path.decode()} takes POST", status=405)
            if client.opened_at > self._readiness.closed_at:
                raise RequestError(Ending.UNAVAILABLE, "this router is shutting down", retry_after_s=1)
            await decompress(request)
            await self._relay(request, client, route)
        elif path == b"/v1/models":
            cards = [*self._path.directory.cards(self._path.access.authenticate(_text(request))).values()]
            client.send(200, JSON, msgspec.json.encode({"object": "list", "data": cards}))
        elif path in DESCRIBING:
            await self._describe(request, client)
        elif path in (b"/health", b"/ping"):
            if problem := self._readiness.problem:
                raise RequestError(Ending.UNAVAILABLE, problem, retry_after_s=1)
            client.send(200, JSON, b'{"status":"ok"}')
        else:
            raise request.no_route()

    async def _describe(self, request: Request, client: Connection) -> None:
        """Where there are several models, `?model=` says which."""
        caller = self._path.access.authenticate(_text(request))
        service, _ = self._path.directory.find(request.query.get("model"), caller)
        serving = (w for r in service.revisions for w in r.backend.workers.serving(r.config.target))
        if (worker := next(serving, None)) is None:
            raise RequestError(Ending.UNAVAILABLE, "no worker is serving", retry_after_s=5)
        try:
            reply = await worker.origin.fetch(request.path)
        except TransportError as error:
            raise RequestError(Ending.WORKER_FAILED, f"a worker failed: {error}") from None
        client.send(reply.status, JSON, bytes(reply.body))

    async def _relay(self, request: Request, connection: Connection, route: Route) -> None:
        record = Record("http", _text(request), connection.address, request.started_at, route)
        backpressure = Backpressure(self._client_timeout_s)
        connection.on_backpressure = backpressure.set_paused

        own = own_events_for(record)

        def opened() -> None:
            if not connection.is_streaming:
                connection.start(EVENT_STREAM + _headers(record), with_first_write=True)

        def nudge() -> None:
            opened()
            paced.flush()
            connection.write(own.keep_alive())

        def write(events: bytes) -> None:
            paced.write(own.passing(events))

        streams = functools.partial(self._keep_alive.watch, connection, nudge)
        try:
            with contextlib.closing(PacedStream(self._pacer, connection.write)) as paced:
                writer = write if route is RESPONSES else paced.write  # a call less for each chunk
                client = Client(backpressure, _timeout_s(record.headers), writer, opened, streams)
                unstreamed = await self._path.serve(record, request.body, route.path.decode(), client)
        except RequestError as error:
            connection.fail(error, _headers(record), own.failure(error))
            return
        finally:
            self._keep_alive.forget(connection)
        if connection.is_streaming:
            connection.end()
        else:
            connection.send(200, record.reply_headers + _headers(record), unstreamed)
