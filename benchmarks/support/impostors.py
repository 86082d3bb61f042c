"""What stands on a worker's port for a while in a chaos run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from tailcut.core.http.listener import Server
from tailcut.core.http.server import JSON, Connection, Request

_FAILURES = [
    (429, b'{"error": {"message": "busy"}}'),
    (200, b'{"object": "error", "message": "out of memory"}'),
    (200, b"<html>Please sign in</html>"),
]


@contextlib.asynccontextmanager
async def failing(port: int, kind: int) -> AsyncIterator[None]:
    """It is healthy, passes the router's own requests, and fails every other at once."""

    async def answer(request: Request, client: Connection) -> None:
        if request.method == b"GET" or b'"hi ' in b"".join(request.body):
            client.send(200, JSON, b'{"data": [{"id": "simulated"}]}')
        else:
            status, body = _FAILURES[kind % len(_FAILURES)]
            client.send(status, JSON, body)

    server = Server(answer)
    await server.listen("127.0.0.1", port)
    try:
        yield
    finally:
        await server.close(0)


class Gate:
    """Passes connections on to another port, until it is told to lose some of what they carry."""

    def __init__(self, port: int, to_port: int) -> None:
        self.port = port
        self._to_port = to_port
        self._writers: set[asyncio.StreamWriter] = set()
        self._loses: bytes | None = None
        self._damaged: set[asyncio.StreamWriter] = set()

    async def __aenter__(self) -> "Gate":
        self._server = await asyncio.start_server(self._connected, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for writer in self._writers:
            writer.close()

    @contextlib.contextmanager
    def losing(self, mark: str = "") -> Iterator[set[asyncio.StreamWriter]]:
        """Callers that show `mark` are not heard, though they still hear. The set gets their connections."""
        self._loses, self._damaged = mark.encode(), set()
        try:
            yield self._damaged
        finally:
            self._loses = None
            for writer in self._damaged:
                writer.close()

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            self._writers.add(writer)
            back, onward = await asyncio.open_connection("127.0.0.1", self._to_port)
            await asyncio.gather(self._copy(reader, onward, writer), self._copy(back, writer, None))
        self._writers.discard(writer)

    async def _copy(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, caller: asyncio.StreamWriter | None
    ) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(1 << 16):
                if caller and self._loses is not None and self._loses in data:
                    self._damaged.add(caller)
                if caller not in self._damaged:
                    writer.write(data)
        writer.close()
