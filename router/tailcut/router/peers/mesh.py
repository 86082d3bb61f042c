"""Keeps a connection to every other router, and follows the oldest that answers."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable

from tailcut.core.errors import InputError
from tailcut.core.routing import RouterConfig
from tailcut.router.dispatcher import Dispatcher
from tailcut.router.peers import wire
from tailcut.router.peers.following import SETTLE_S, SharedQueue
from tailcut.router.peers.leading import Guests

Peer = tuple[str, int]
_REDIAL_S = 0.25

log = logging.getLogger(__name__)


class Mesh:
    def __init__(self, config: RouterConfig, dispatcher: Dispatcher, suspect: Callable[[str], None]) -> None:
        """`suspect` takes a worker that another router has seen fail."""
        group = f"{wire.PROTOCOL} {[pool.name for pool in config.pools]} {config.model}"
        self._hello = wire.Hello((time.time(), os.urandom(8).hex()), group)
        self._dispatcher, self._suspect = dispatcher, suspect
        self.queue, self._guests = SharedQueue(dispatcher), Guests(dispatcher)
        self._dialers: dict[Peer, asyncio.Task[None]] = {}
        self._addresses: dict[Peer, set[str]] = {}
        self._links: set[wire.Link] = set()
        self._listener: asyncio.Server | None = None

    def update(self, peers: Iterable[Peer]) -> None:
        """Takes the whole list of routers, which may include this one."""
        wanted = set(peers)
        for peer in self._dialers.keys() - wanted:
            self._dialers.pop(peer).cancel()
            self._addresses.pop(peer, None)
        for peer in wanted - self._dialers.keys():
            self._dialers[peer] = asyncio.create_task(self._dial(peer))

    async def listen(self, host: str, port: int) -> int:
        """Returns the port, once routers that already run have had time to answer."""
        loop = asyncio.get_running_loop()
        try:
            self._listener = await loop.create_server(
                lambda: wire.Link(self._hello, self._as_host, self._is_listed), host, port
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        await asyncio.sleep(SETTLE_S if self._dialers else 0)
        return int(self._listener.sockets[0].getsockname()[1])

    def tell_leader_of(self, url: str) -> None:
        if self.queue.leader:
            self.queue.leader.send(wire.Suspect(url))

    async def _dial(self, peer: Peer) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(wire.SILENCE_S):
                    found = await loop.getaddrinfo(*peer, type=socket.SOCK_STREAM)
                    self._addresses[peer] = {str(entry[4][0]) for entry in found}
                    _, link = await loop.create_connection(
                        lambda: wire.Link(self._hello, self._as_guest), *peer
                    )
                try:
                    await link.closed
                finally:
                    link.transport.abort()
            await asyncio.sleep(_REDIAL_S)

    def _is_listed(self, address: str) -> bool:
        return any(address.removeprefix("::ffff:") in known for known in self._addresses.values())

    def _as_host(self, link: wire.Link, message: wire.Message | None) -> None:
        if isinstance(message, wire.Suspect):
            self._suspect(message.url)
        else:
            self._guests.heard(link, message)

    def _as_guest(self, link: wire.Link, message: wire.Message | None) -> None:
        if message is None or isinstance(message, wire.Hello):
            self._links.add(link) if message else self._links.discard(link)
            older = {k.other.rank: k for k in self._links if k.other and k.other.rank < self._hello.rank}
            if (leader := older[min(older)] if older else None) is not self.queue.leader:
                where = leader.transport.get_extra_info("peername") if leader else None
                log.info(
                    "the queue is now run by %s", f"the router at {where[0]}" if where else "this router"
                )
                self.queue.follow(leader)
        elif link is self.queue.leader:
            self.queue.heard(message)

    def close(self) -> None:
        self._links.clear()
        self.update([])
        self._guests.close()
        if self._listener:
            self._listener.close()
