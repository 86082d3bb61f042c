"""One connection between two routers: length-prefixed MessagePack, with a heartbeat in both directions.

The end that dialled sends a `Hello`, whose shape every version reads, and the other answers with its own.
Routers that share no protocol, or that differ in pools or model, say so and schedule apart.
"""

import asyncio
import contextlib
import struct
import time
from collections.abc import Callable
from typing import NamedTuple, cast

import msgspec

from tailcut.core.spec.routing import RouterConfig
from tailcut.core.target import DISCOVERED
from tailcut.router.peers.messages import Beat, Message

BEAT_S = 0.25
SILENCE_S = 2.5
_PROTOCOLS = (2,)
_decode = msgspec.msgpack.Decoder(Message).decode
_LENGTH = struct.Struct("!I")
_MAX_BYTES = 1 << 20

RouterRank = tuple[bool, float, str]
"""Whether a router serves only one service's address, when it started, and a random name."""


class Hello(msgspec.Struct, array_like=True, tag="Hello"):
    """Who a router is. Later versions may add fields at the end."""

    rank: tuple[float, str]
    """The lowest leads."""
    shape: str
    """Its pools and model. Routers compare it as text, so its spelling must not change."""
    protocols: tuple[int, ...] = ()
    queue: str = ""
    """Which of the router's queues this link is for."""
    router: RouterRank | None = None
    """It is the same on all of a router's links."""

    @classmethod
    def of(cls, config: RouterConfig, rank: tuple[float, str]) -> "Hello":
        model = None if config.target == DISCOVERED else config.target.weights
        return cls(rank, f"1 {[pool.name for pool in config.pools]} {model}", _PROTOCOLS)

    def disagreement(self, other: "Hello") -> str | None:
        if not set(self.protocols) & set(other.protocols):
            return f"it speaks protocols {other.protocols}, and this router {self.protocols}"
        if other.shape != self.shape:
            return f"its pools and model are {other.shape[2:500]!r}, and this router's {self.shape[2:]!r}"
        return None


class Party(NamedTuple):
    """This router's end of a link."""

    hello: Hello
    beat: Callable[[], Beat]
    heard: Callable[["Link", Hello | Message | None], None]
    """Gets the hello, each message, and None at the end."""


class Link(asyncio.Protocol):
    """It closes itself when the other end falls silent or makes no sense."""

    def __init__(self, party_for: Callable[[str, Hello], Party | None], party: Party | None = None) -> None:
        """One that is dialled has its party. One that is accepted finds it by the other's address and
        hello."""
        self._party_for = party_for
        self._party = party
        self.is_dialled = party is not None
        self._buffer = bytearray()
        self._is_agreed = False
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.other: Hello | None = None
        self.beat = Beat()
        """The other end's latest."""
        self.disagreement: str | None = None

    @classmethod
    def dialled_by(cls, party: Party) -> "Link":
        return cls(lambda *_: party, party)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.address = str((transport.get_extra_info("peername") or [""])[0]).removeprefix("::ffff:")
        self._heard_at = time.monotonic()
        if self._party:
            self._write(msgspec.msgpack.encode(self._party.hello))
        self._beat()

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(BEAT_S, self._beat)
        if time.monotonic() - self._heard_at > SILENCE_S:
            self.transport.abort()
        if self._party:
            self.send(self._party.beat())

    def send(self, message: Message) -> None:
        if self._is_agreed:
            self._write(msgspec.msgpack.encode(message))

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(_LENGTH.pack(len(data)) + data)

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and not self.transport.is_closing():
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end <= _MAX_BYTES:
                return
            frame = bytes(buffer[_LENGTH.size : end])
            del buffer[:end]
            try:
                self._read(frame)
            except msgspec.DecodeError:
                self.transport.abort()

    def _read(self, frame: bytes) -> None:
        message: Message | None = None
        if self.other is None:
            self._greeted(msgspec.msgpack.decode(frame, type=Hello))
        elif self._is_agreed:
            with contextlib.suppress(msgspec.ValidationError):  # a message of a later version
                message = _decode(frame)
        if isinstance(message, Beat):
            self.beat = message
        elif message and self._party:
            self._party.heard(self, message)

    def _greeted(self, other: Hello) -> None:
        self.other = other
        party = self._party_for(self.address, other)
        # A caller that lists no protocol, as the first release's, would follow this router in vain.
        if party is None or not (self._party or other.protocols):
            self.transport.abort()  # with no hello, so that it does not take this router for its leader
            return
        if self._party is None:
            self._party = party
            self._write(msgspec.msgpack.encode(party.hello))
        self.disagreement = party.hello.disagreement(other)
        self._is_agreed = not self.disagreement
        party.heard(self, other)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if not self.closed.done():
            self.closed.set_result(None)
        if self._party:
            self._party.heard(self, None)
