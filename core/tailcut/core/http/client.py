"""An HTTP/1.1 client that hands over a body as it arrives. Cancelling a call closes its connection."""

import asyncio
import base64
import errno
import time
from collections.abc import Callable, Sequence
from typing import Protocol, cast
from urllib.parse import unquote, urlsplit

import httptools

from tailcut.core.errors import InputError
from tailcut.core.http.timeouts import timeout_without_stalls

CONNECT_TIMEOUT_S = 3.0
_KEEP_IDLE_S = 3.0  # vLLM's server closes an idle connection after five
_MAX_FETCH_BYTES = 32 << 20


class TransportError(Exception):
    """The server could not be reached, or its reply broke off or made no sense."""


class ConnectError(TransportError):
    """Nothing was sent."""


class NoDescriptorError(ConnectError):
    """This process has too many open files. It says nothing about the server."""


class Receiver(Protocol):
    """What takes a reply as it arrives."""

    def begin(
        self, status: int, headers: dict[bytes, bytes], transport: asyncio.Transport
    ) -> Callable[[bytes], None]:
        """Takes the reply's head, and returns what takes each piece of its body."""


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # so that the parser's hottest callback runs no Python
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None
        self.idle_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def request(self, pieces: Sequence[bytes], receiver: Receiver) -> asyncio.Future[None]:
        self._receiver = receiver
        self._headers: dict[bytes, bytes] = {}
        self._complete = self.answered = self.reusable = False
        self._done = asyncio.get_running_loop().create_future()
        self.transport.writelines(pieces)
        return self._done

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.answered = True
            self._feed = self._receiver.begin(status, self._headers, self.transport)

    def on_message_complete(self) -> None:
        self._complete = self.answered
        self.reusable = self._parser.should_keep_alive()

    def data_received(self, data: bytes) -> None:
        if self._done is None or self._done.done():
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
            if parts := self._parts:
                body = b"".join(parts)
                parts.clear()
                self._feed(body)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._finish(TransportError(f"malformed HTTP reply: {error}"))
        except Exception as error:
            self._finish(error)
        else:
            if self._complete:
                self._finish(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.reusable = False
        del self._parser  # it refers back to this object
        if self._done is not None:
            framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
            ended = self.answered and not framed and exc is None
            self._finish(None if ended else TransportError("the connection closed before the reply ended"))

    def _finish(self, error: Exception | None) -> None:
        done, self._done = self._done, None
        if done is not None and not done.done():
            done.set_exception(error) if error else done.set_result(None)
        self.__dict__.pop("_receiver", None)
        self.__dict__.pop("_feed", None)


class Fetched:
    """A receiver that keeps the reply."""

    def __init__(self) -> None:
        self.status = 0
        self.body = bytearray()

    def begin(
        self, status: int, headers: dict[bytes, bytes], transport: asyncio.Transport
    ) -> Callable[[bytes], None]:
        self.status = status
        return self._feed

    def _feed(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > _MAX_FETCH_BYTES:
            raise TransportError(f"the reply is over the limit of {_MAX_FETCH_BYTES} bytes")


class Origin:
    """One server, with its idle connections. A trailing /v1 on the URL is ignored."""

    def __init__(self, url: str, key: str = "") -> None:
        try:
            parts = urlsplit(url if "//" in url else f"http://{url}")
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or url.split() != [url]:
                raise ValueError
        except ValueError:
            raise InputError(f"{url!r} is not a URL such as http://127.0.0.1:8000") from None
        authority = parts.netloc.rpartition("@")[2]
        base = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{authority}{base}"
        self._host, self._tls, self._base = parts.hostname, parts.scheme == "https", base.encode()
        self._headers = self._host_header = b"host: %b\r\n" % authority.encode()
        if parts.username:
            credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers += b"authorization: Basic %b\r\n" % base64.b64encode(credentials)
        elif key:
            self.use_key(key)
        self._idle: list[_Connection] = []

    def use_key(self, key: str) -> None:
        """An empty one is not sent."""
        self._headers = self._host_header + b"authorization: Bearer %b\r\n" % key.encode() * bool(key)

    async def _connect(self) -> _Connection:
        try:
            async with timeout_without_stalls(CONNECT_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                return (
                    await loop.create_connection(_Connection, self._host, self._port, ssl=self._tls or None)
                )[1]
        except OSError as error:
            kind = NoDescriptorError if error.errno in (errno.EMFILE, errno.ENFILE) else ConnectError
            raise kind(f"cannot connect: {error.strerror or 'timed out'}") from None

    def _take_idle(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if (
                not connection.transport.is_closing()
                and time.monotonic() - connection.idle_since < _KEEP_IDLE_S
            ):
                return connection
            connection.transport.close()
        return None

    async def request(
        self,
        path: bytes,
        receiver: Receiver,
        body: Sequence[bytes] = (),
        headers: bytes = b"",
        *,
        may_resend: bool = True,
    ) -> None:
        """GET, or POST when there is a `body`. Returns when `receiver` has had the whole reply.

        The body is JSON, unless `headers` begins with another content-type. Without `may_resend`, the server
        never gets the request twice.
        """
        if body:
            kind = b"" if headers.startswith(b"content-type:") else b"content-type: application/json\r\n"
            headers += b"%bcontent-length: %d\r\n" % (kind, sum(map(len, body)))
        method = b"POST" if body else b"GET"
        head = b"%b %b%b HTTP/1.1\r\n%b%b\r\n" % (method, self._base, path, self._headers, headers)
        connection = idle = self._take_idle()
        while True:
            try:
                connection = idle or await self._connect()
            except ConnectError:
                if connection:  # the first try was sent, and may be what stopped the server
                    raise TransportError("the connection closed before the reply began") from None
                raise
            try:
                await connection.request([head, *body], receiver)
                break
            except BaseException as error:
                connection.transport.abort()
                # A server may close an idle connection just as it is reused: that says nothing about it.
                if not (
                    may_resend and idle and isinstance(error, TransportError) and not connection.answered
                ):
                    raise
                idle = None
        if connection.reusable and not connection.transport.is_closing():
            connection.transport.resume_reading()
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.transport.close()

    async def fetch(
        self, path: bytes, body: Sequence[bytes] = (), timeout_s: float = 5.0, headers: bytes = b""
    ) -> Fetched:
        reply = Fetched()
        try:
            async with timeout_without_stalls(timeout_s):
                await self.request(path, reply, body, headers)
        except TimeoutError:
            raise TransportError(f"no reply within {timeout_s:g} s") from None
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.close()
