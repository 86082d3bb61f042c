"""What routers say to each other: length-prefixed MessagePack, with a heartbeat in both directions."""

import asyncio
import struct
import time
from collections.abc import Callable
from typing import Any, cast

import msgspec

PROTOCOL = 1
BEAT_S = 0.25
SILENCE_S = 2.5
_LENGTH = struct.Struct("!I")
_MAX_BYTES = 1 << 20


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Hello(_Message):
    """Also the heartbeat."""

    rank: tuple[float, str]
    """The lowest leads."""
    group: str
    """Routers share a queue only when they have the same protocol and pools."""


class Submit(_Message):
    number: int
    age_s: float
    ticket: dict[str, Any]
    running_on: str


class Prefilled(_Message):
    number: int


class Finish(_Message):
    number: int
    tokens: int


class Granted(_Message):
    number: int
    url: str
    pool: int


class Refused(_Message):
    number: int
    reason: str


class Move(_Message):
    number: int


class Suspect(_Message):
    url: str


Message = Hello | Submit | Prefilled | Finish | Granted | Refused | Move | Suspect
_decode = msgspec.msgpack.Decoder(Message).decode


class Link(asyncio.Protocol):
    """One connection. It closes itself when the other end falls silent or makes no sense."""

    def __init__(
        self,
        hello: Hello,
        heard: Callable[["Link", Message | None], None],
        admits: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """`heard` gets each message, and None when the connection has gone. `admits` takes an address."""
        self._hello, self._heard, self._admits = hello, heard, admits
        self._buffer = bytearray()
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.other: Hello | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._heard_at = time.monotonic()
        if not self._admits((transport.get_extra_info("peername") or [""])[0]):
            self.transport.abort()  # before any hello, so that it does not take this router for its leader
        self._beat()

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(BEAT_S, self._beat)
        if time.monotonic() - self._heard_at > SILENCE_S:
            self.transport.abort()
        self.send(self._hello)

    def send(self, message: Message) -> None:
        if not self.transport.is_closing():
            data = msgspec.msgpack.encode(message)
            self.transport.write(_LENGTH.pack(len(data)) + data)

    def data_received(self, data: bytes) -> None:
        self._heard_at, buffer = time.monotonic(), self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size and not self.transport.is_closing():
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end <= _MAX_BYTES:
                return
            try:
                message = _decode(bytes(buffer[_LENGTH.size : end]))
            except ValueError:
                self.transport.abort()
                return
            del buffer[:end]
            if isinstance(message, Hello):
                if self.other is None and message.group == self._hello.group:
                    self.other = message
                    self._heard(self, message)
            elif self.other:
                self._heard(self, message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.other = None
        if not self.closed.done():
            self.closed.set_result(None)
        self._heard(self, None)
