"""The server's end of an HTTP/1.1 connection. Each request runs as a task, cancelled if its client leaves."""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http.client import responses
from typing import TYPE_CHECKING, cast
from urllib.parse import parse_qsl

import httptools

from tailcut.core.endings import Ending, RequestError

if TYPE_CHECKING:
    from tailcut.core.http.listener import Server

MAX_BODY_BYTES = 64 << 20
MAX_CONNECTIONS = 20_000
MAX_HEAD_BYTES = 64 << 10
_UNREAD_FOR_S = 60
JSON = b"content-type: application/json\r\n"
EVENT_STREAM = (
    b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
)
TEXT = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
_scheme_and_host = re.compile(rb"^https?://[^/?]*/?", re.IGNORECASE).sub
"""A client that takes the server for a proxy sends a whole URL."""

log = logging.getLogger(__name__)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(Ending.TOO_LARGE, f"the body is over the limit of {MAX_BODY_BYTES} bytes")


@dataclass(slots=True)
class Request:
    """One HTTP request, read to its end."""

    method: bytes = b""
    url: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    """Names are in lower case."""
    body: list[bytes] = field(default_factory=list)
    """In the pieces that arrived: joining a large body would stall every other stream."""
    size: int = 0
    started_at: float = 0.0
    keep_alive: bool = True
    chunked_reply: bool = True
    reply_headers: bytes = b""
    """For whatever reply it gets. The server's `vet` may set this and `charge`."""
    charge: Callable[[int], None] | None = None
    """Takes the size of each piece of the body, and may raise. In the end it takes their sum, negated."""
    refusal: RequestError | None = None
    """Set where it could not be read. Its turn still comes, since replies go in order."""

    def add_to_body(self, piece: bytes) -> None:
        _check_size(self.size + len(piece))
        if self.charge:
            self.charge(len(piece))
        self.body.append(piece)
        self.size += len(piece)

    def take_body(self) -> bytes:
        """Leaves the request with none."""
        body, self.body = b"".join(self.body), []
        if self.charge:
            self.charge(-self.size)
        self.size = 0
        return body

    def release(self) -> None:
        if self.charge:
            self.charge(-self.size)
            self.charge = None

    @property
    def path(self) -> bytes:
        return self.url.partition(b"?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.url.partition(b"?")[2].decode(errors="replace")))

    def no_route(self) -> RequestError:
        route = (self.method + b" " + self.path[:100]).decode(errors="replace")
        return RequestError(Ending.NOT_FOUND, f"there is no route {route}")


Handler = Callable[[Request, "Connection"], Awaitable[None]]


class Connection(asyncio.Protocol):
    """One client. A handler answers with `send`, or with `start`, `write` and `end`, or by raising.

    `headers` arguments are whole lines, each ending in CRLF.
    """

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._incoming = Request()
        self._head_bytes = 0
        self._in_head = True
        self._pending: deque[Request] = deque()
        self._current = Request()
        self._refused = False
        self._drained: asyncio.Event | None = None
        self.is_streaming = False
        self._chunked = True
        self._unsent_head = b""
        self.has_written = False
        """Set by each `write`, for whoever watches for silence and clears it."""
        self.opened_at = self.active_at = time.monotonic()
        self.task: asyncio.Task[None] | None = None
        self.on_backpressure: Callable[[bool], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._send = self.transport.write
        self._server.connections.add(self)
        self.address = str((transport.get_extra_info("peername") or [""])[0]).removeprefix("::ffff:")
        if len(self._server.connections) > MAX_CONNECTIONS:
            message = f"connections are over the limit of {MAX_CONNECTIONS}"
            self._refuse(RequestError(Ending.QUEUE_FULL, message, retry_after_s=1))

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._send = lambda data: None
        for request in (self._incoming, self._current, *self._pending):
            request.release()
        del self._parser  # it refers back to this object
        if self.task:
            self.task.cancel()

    def pause_writing(self) -> None:
        self._drained = asyncio.Event()
        if self.on_backpressure:
            self.on_backpressure(True)

    def resume_writing(self) -> None:
        if self._drained:
            self._drained.set()
        self._drained = None
        if self.on_backpressure:
            self.on_backpressure(False)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if not self._in_head:  # a head that trickles in does not keep a connection open
            self.active_at = time.monotonic()
        try:
            incoming = self._incoming
            self._parser.feed_data(data)
            # The parser gathers an unfinished header silently, so count what it has been given. Data that
            # ended an earlier request is left out, since most of it may have been that one's body.
            is_all_head = self._in_head and self._incoming is incoming
            self._head_bytes = self._head_bytes + len(data) if is_all_head else 0
            if self._head_bytes > MAX_HEAD_BYTES:
                raise self._head_too_large()
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except RequestError as error:
            self._refuse(error)
        except httptools.HttpParserError as error:
            cause = error.__context__
            malformed = RequestError(Ending.INVALID, f"malformed HTTP request: {error}")
            self._refuse(cause if isinstance(cause, RequestError) else malformed)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers h2c with every request, and the parser then skips the body. Parse it again."""
        request, self._incoming = self._incoming, Request()
        if request.headers.pop(b"upgrade", None) is None:
            self._refuse(request.no_route())
            return
        request.headers.pop(b"expect", None)
        head = b"".join(b"%b: %b\r\n" % header for header in request.headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (request.method, request.url, head, rest))

    def _refuse(self, error: RequestError) -> None:
        """Answers, then discards what still comes: closing now would reset and lose the answer."""
        self._refused = True
        refused, self._incoming = self._incoming, Request()
        refused.release()
        request = Request(keep_alive=False, reply_headers=refused.reply_headers, refusal=error)
        if self.task:
            self._pending.append(request)
        else:
            self._send_refusal(request, error)

    def _send_refusal(self, request: Request, error: RequestError) -> None:
        self._current, self.is_streaming = request, False
        self.fail(error)
        self.transport.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        asyncio.get_running_loop().call_later(5, self.transport.close)

    @staticmethod
    def _head_too_large() -> RequestError:
        return RequestError(
            Ending.TOO_LARGE, f"headers are over the limit of {MAX_HEAD_BYTES} bytes", status=431
        )

    def on_url(self, url: bytes) -> None:
        self._incoming.url += url
        self._incoming.started_at = self._incoming.started_at or time.monotonic()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:
            self._incoming.headers[name.lower()] = value
            self._incoming.size += len(name) + len(value)

    def on_headers_complete(self) -> None:
        request, self._in_head = self._incoming, False
        if request.size + len(request.url) > MAX_HEAD_BYTES:
            raise self._head_too_large()
        request.size = 0
        request.method = self._parser.get_method()
        request.chunked_reply = self._parser.get_http_version() == "1.1"
        request.keep_alive = request.chunked_reply and self._parser.should_keep_alive()
        request.url = _scheme_and_host(b"/", request.url)
        _check_size(int(request.headers.get(b"content-length", 0)))
        self.active_at = request.started_at
        self._server.vet(request)
        if request.headers.get(b"expect", b"").lower() == b"100-continue" and not self.task:
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._incoming.add_to_body(body)

    def on_message_complete(self) -> None:
        self._in_head = True
        if self._parser.should_upgrade():
            return
        self._pending.append(self._incoming)
        self._incoming = Request()
        if self.task is None:
            self.task = asyncio.get_running_loop().create_task(self._serve())
        elif len(self._pending) > 1:
            self.transport.pause_reading()

    async def _serve(self) -> None:
        try:
            while self._pending:
                if self._drained:  # a client that does not read its answers gets no more of them
                    async with asyncio.timeout(_UNREAD_FOR_S):
                        await self._drained.wait()
                self._current = self._pending.popleft()
                if self._current.refusal:
                    self._send_refusal(self._current, self._current.refusal)
                    return
                self.is_streaming = False
                try:
                    await self._server.handler(self._current, self)
                except RequestError as error:
                    self.fail(error)
                except Exception:
                    log.exception("request failed")
                    self.fail(RequestError(Ending.INTERNAL, "internal error"))
                self.on_backpressure = None
                self._current.release()
                if not self._current.keep_alive or self.transport.is_closing():
                    self.transport.close()
                    return
            self.transport.resume_reading()
        except TimeoutError:
            self.transport.abort()
        finally:
            self.task, self._current, self.active_at = None, Request(), time.monotonic()

    def _head(self, status: int, headers: bytes) -> bytes:
        headers += self._current.reply_headers
        if self._server.closing:
            self._current.keep_alive = False
        if not self._current.keep_alive:
            headers += b"connection: close\r\n"
        return b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, responses.get(status, "").encode(), headers)

    def send(self, status: int, headers: bytes, body: bytes) -> None:
        head = self._head(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
        if not self.transport.is_closing():
            self._send(head if self._current.method == b"HEAD" else head + body)

    def start(self, headers: bytes, *, with_first_write: bool = False) -> None:
        self.is_streaming, self._chunked = True, self._current.chunked_reply
        self._unsent_head = self._head(200, headers + b"transfer-encoding: chunked\r\n" * self._chunked)
        if not with_first_write:
            self._send_after_head(b"")

    def _send_after_head(self, data: bytes) -> None:
        head, self._unsent_head = self._unsent_head, b""
        try:
            self._send(head + data)
        except RuntimeError:  # the transport has just closed, and `connection_lost` is on its way
            self._send = lambda data: None

    def write(self, data: bytes) -> None:
        """Sends `data`, which must not be empty."""
        self.has_written = True
        self._send_after_head(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end(self) -> None:
        self._send_after_head(b"0\r\n\r\n" * self._chunked)

    def fail(self, error: RequestError, headers: bytes = b"", event: bytes = b"") -> None:
        """Ends the reply with `error`: as the status if none has been sent, otherwise as a last event."""
        if self.is_streaming:
            self.write(event or error.event)
            self.end()
            return
        if error.retry_after_s:
            headers += b"retry-after: %d\r\n" % error.retry_after_s
        if error.forbids_retry:
            headers += b"x-should-retry: false\r\n"
        self.send(error.status, JSON + headers, error.body)
