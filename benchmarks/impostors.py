"""What stands on a worker's port for a while in a chaos run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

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


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()


@contextlib.asynccontextmanager
async def partition(port: int, to_port: int, key: str) -> AsyncIterator[list[asyncio.StreamWriter]]:
    """Passes connections on, but never answers those that show `key`. The list gets those."""
    dropped: list[asyncio.StreamWriter] = []
    passed: list[asyncio.StreamWriter] = []

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            if key.encode() in (head := await reader.read(1 << 16)):
                dropped.append(writer)
                return
            passed.append(writer)
            back, onward = await asyncio.open_connection("127.0.0.1", to_port)
            onward.write(head)
            await asyncio.gather(_copy(reader, onward), _copy(back, writer))

    server = await asyncio.start_server(connected, "127.0.0.1", port)
    try:
        yield dropped
    finally:
        server.close()
        for writer in dropped + passed:
            writer.close()
