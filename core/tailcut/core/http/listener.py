"""Accepts connections, closes the idle ones, and drains."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable

from tailcut.core.errors import InputError
from tailcut.core.http.server import Connection, Handler, Request

IDLE_TIMEOUT_S = 650.0
"""Over a cloud load balancer's 600 s: it would send a request down a connection just as that was closed."""


def any_host() -> str:
    """The address that listens on IPv6 and IPv4 at once, unless the kernel has no IPv6."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


async def open_port(
    accept: Callable[[], asyncio.Protocol], host: str, port: int, tls: ssl.SSLContext | None = None
) -> asyncio.Server:
    """A host of :: takes IPv4 too."""
    loop = asyncio.get_running_loop()
    try:
        if host == "::":
            both = socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
            return await loop.create_server(accept, sock=both, backlog=4096, ssl=tls)
        return await loop.create_server(accept, host, port, backlog=4096, ssl=tls)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None


class Server:
    """One port, and its connections."""

    def __init__(
        self,
        handler: Handler,
        vet: Callable[[Request], object] = lambda _: None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`vet` sees a request before its body is read, and may raise."""
        self.handler, self.vet, self._tls = handler, vet, tls
        self.connections: set[Connection] = set()
        self.closing = False

    async def listen(self, host: str, port: int) -> int:
        """Starts to accept connections, and returns the port, which matters when `port` is 0."""
        self._listener = await open_port(lambda: Connection(self), host, port, self._tls)
        self._sweep()
        return int(self._listener.sockets[0].getsockname()[1])

    def _sweep(self) -> None:
        idle_since = time.monotonic() - IDLE_TIMEOUT_S
        for connection in [c for c in self.connections if c.task is None and c.active_at < idle_since]:
            connection.transport.abort()
        self._sweeper = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_S / 20, self._sweep)

    async def close(self, grace_s: float) -> None:
        """Stops accepting, and gives running requests `grace_s` to finish and be sent."""
        self.closing = True
        self._listener.close()
        self._sweeper.cancel()
        deadline = time.monotonic() + grace_s
        try:
            while self.connections and time.monotonic() < deadline:
                for connection in [c for c in self.connections if c.task is None]:
                    connection.transport.close()
                await asyncio.sleep(0.02)
        finally:
            for connection in list(self.connections):
                connection.transport.abort()
        await asyncio.sleep(0)
