"""Keeps a connection to every other router, and follows the oldest that answers and reaches the workers."""

import asyncio
import functools
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.peers import messages
from tailcut.router.peers.following import Follower
from tailcut.router.peers.leading import Leader
from tailcut.router.peers.link import SILENCE_S, Hello, Link, Party
from tailcut.router.peers.view import View
from tailcut.router.schedule.dispatcher import Dispatcher

Peer = tuple[str, int]
_REDIAL_S = 0.25
_SIDECAR = ("127.0.0.6", "::6")
"""Where all calls seem to come from under Istio, whose own policies must then say who may call."""

log = logging.getLogger(__name__)


class Listener(Protocol):
    """What else uses a mesh's links. It is told only of routers that can share the queue."""

    def opened(self, link: Link) -> None: ...
    def heard(self, link: Link, message: messages.Aside) -> None: ...
    def closed(self, link: Link) -> None: ...


class Mesh:
    """One queue's. Each router dials every other. It follows over a link that it dialled, and leads over
    the others."""

    def __init__(self, config: RouterConfig, dispatcher: Dispatcher, suspect: Callable[[str], None]) -> None:
        """`suspect` takes a worker that another router has seen fail."""
        self.hello = Hello.of(config, (time.time(), os.urandom(8).hex()))
        self._suspect = suspect
        self.follower = Follower(dispatcher)
        self._leader = Leader(dispatcher)
        self.view = View(config)
        self.apart: dict[Peer, str] = {}
        """The routers that answer but cannot share a queue with this one, and why."""
        self.listeners: list[Listener] = []
        self.reached: set[Peer] = set()
        self.lost: set[Peer] = set()
        """The routers that may well be serving, though this one cannot work with them. One that has said it
        was leaving is not among them, nor is one that has never yet listened."""
        self._dialers: dict[Peer, asyncio.Task[None]] = {}
        self._addresses: dict[Peer, set[str]] = {}
        self._links: dict[Link, tuple[float, str]] = {}
        """Those that it dialled, with the rank of the router at the other end."""

    def update(self, peers: Iterable[Peer]) -> None:
        """Takes the whole list of routers, which may include this one."""
        wanted = set(peers)
        for peer in self._dialers.keys() - wanted:
            self._dialers.pop(peer).cancel()
            self._addresses.pop(peer, None)
            self.apart.pop(peer, None)
            self.lost.discard(peer)
        for peer in wanted - self._dialers.keys():
            self._dialers[peer] = asyncio.create_task(self._dial(peer))

    @property
    def has_peers(self) -> bool:
        return bool(self._dialers)

    @property
    def as_leader(self) -> Party:
        return Party(self.hello, self._beat, self._as_leader)

    def _beat(self) -> messages.Beat:
        return self.view.beat

    def review(self, pools: Mapping[str, str], reaches: int, now: float) -> None:
        """Call it about once a second, with the pool of each worker by URL, and how many of them serve."""
        if self._dialers:
            others = {f"{link.address} ({rank[1]})": link.beat for link, rank in self._links.items()}
            self.view.review(pools, reaches, others, now)
            self._follow_oldest()

    def tell_of_adapters(self, loading_at: str, lost: dict[str, str]) -> None:
        self.view.beat = replace(self.view.beat, loading_at=loading_at, lost_adapters=lost)

    def tell_of_leaving(self) -> None:
        self.view.beat = replace(self.view.beat, is_leaving=True)

    @property
    def others_loading_at(self) -> set[str]:
        return {link.beat.loading_at for link in self._links} - {""}

    def tell_leader_of(self, url: str) -> None:
        if self.follower.leader:
            self.follower.leader.send(messages.Suspect(url))

    async def _dial(self, peer: Peer) -> None:
        loop = asyncio.get_running_loop()
        party = Party(self.hello, self._beat, functools.partial(self._as_follower, peer))
        while True:
            try:
                async with asyncio.timeout(SILENCE_S):
                    found = await loop.getaddrinfo(*peer, type=socket.SOCK_STREAM)
                    self._addresses[peer] = {str(entry[4][0]) for entry in found}
                    _, link = await loop.create_connection(lambda: Link.dialled_by(party), *peer)
            except ConnectionRefusedError:
                pass
            except OSError:
                self.lost.add(peer)
            else:
                try:
                    await link.closed
                finally:
                    link.transport.abort()
            await asyncio.sleep(_REDIAL_S)

    def is_listed(self, address: str) -> bool:
        is_proxied = address in _SIDECAR and self.has_peers
        return is_proxied or any(address in known for known in self._addresses.values())

    def _tell_listeners(self, link: Link, message: Hello | messages.Aside | None) -> None:
        if link.other is None or link.disagreement or link.other.rank == self.hello.rank:
            return
        for listener in self.listeners:
            if message is None:
                listener.closed(link)
            elif isinstance(message, Hello):
                listener.opened(link)
            else:
                listener.heard(link, message)

    def _as_leader(self, link: Link, message: Hello | messages.Message | None) -> None:
        match message:
            case Hello():
                self._leader.joined(link)
                self._tell_listeners(link, message)
            case None:
                self._leader.lost(link)
                self._tell_listeners(link, message)
            case messages.Aside():
                self._tell_listeners(link, message)
            case messages.Suspect(url):
                self._suspect(url)
            case _:
                self._leader.heard(link, message)

    def _as_follower(self, peer: Peer, link: Link, message: Hello | messages.Message | None) -> None:
        match message:
            case Hello() if link.disagreement:
                if self.apart.get(peer) != link.disagreement:
                    log.error(
                        "the router at %s schedules apart, so each gives out every slot: %s",
                        link.address,
                        link.disagreement,
                    )
                self.apart[peer] = link.disagreement
                self.lost.add(peer)
            case Hello():
                self.apart.pop(peer, None)
                self.lost.discard(peer)
                self.reached.add(peer)
                self._links[link] = message.rank
                self._follow_oldest()
                self._tell_listeners(link, message)
            case None:
                self.reached.discard(peer)
                if peer in self._dialers and not link.beat.is_leaving:
                    self.lost.add(peer)
                self._links.pop(link, None)
                self._follow_oldest()
                self._tell_listeners(link, message)
            case messages.Aside():
                self._tell_listeners(link, message)
            case _ if link is self.follower.leader:
                self.follower.heard(message)

    def _follow_oldest(self) -> None:
        own = self.view.beat
        fit = {link: rank for link, rank in self._links.items() if not link.beat.is_cut_off}
        if not own.is_cut_off:
            fit = {link: rank for link, rank in fit.items() if rank < self.hello.rank}
        elif not own.reaches:
            fit = {}  # it could use no slot that it was given
        leader = min(fit, key=fit.__getitem__, default=None)
        if leader is not self.follower.leader:
            log.info(
                "the queue is now run by %s", f"the router at {leader.address}" if leader else "this router"
            )
            self.follower.follow(leader)

    def close(self) -> None:
        self._links.clear()
        self.update([])
        self._leader.close()
