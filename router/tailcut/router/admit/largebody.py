"""Admits large bodies in helper processes. Parsing holds the GIL, so a thread would stall every stream too.

Run as a module, this is the helper.
"""

import asyncio
import signal
import struct
import sys
from weakref import WeakValueDictionary

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.router.admit.body import Asked, admit
from tailcut.router.admit.grpcbody import GrpcCall, admit_message
from tailcut.router.admit.routes import ROUTES

INLINE_BYTES = 256 << 10
_INLINE_GRPC_BYTES = 64 << 10
"""A number in `extra` takes far longer to read than one in JSON."""
_HUGE_BYTES = 2 << 20
_PIECE_BYTES = 32 << 10
"""Small pieces fit the holes that earlier bodies have left in the heap."""
_SIZES = struct.Struct("!QQ")
Shape = str | GrpcCall
"""What a body is: a route's path, or a gRPC message."""
_Verdict = Asked | str
"""A string is the reason for a refusal."""


def _admit(body: bytes, shape: Shape) -> tuple[Asked, bytes]:
    return admit(body, ROUTES[shape.encode()]) if isinstance(shape, str) else admit_message(body, shape)


class Admitter:
    """Reads a small body in place. Huge ones have a helper of their own, so that they hold up no other."""

    def __init__(self) -> None:
        self._large = _Helper()
        self._huge = _Helper()

    async def admit(self, pieces: list[bytes], shape: Shape, tenant: str) -> Asked:
        """Replaces `pieces` with what a worker is sent, so that a request which waits is held only once."""
        size = sum(map(len, pieces))
        if size <= (INLINE_BYTES if isinstance(shape, str) else _INLINE_GRPC_BYTES):
            asked, body = _admit(b"".join(pieces), shape)
            pieces[:] = [body]
            return asked
        verdict, pieces[:] = await (self._huge if size > _HUGE_BYTES else self._large).ask(
            pieces, shape, tenant
        )
        if isinstance(verdict, str):
            raise RequestError(Ending.INVALID, verdict)
        return verdict

    async def close(self) -> None:
        await self._large.close()
        await self._huge.close()


class _Helper:
    """A process that is started when first needed, and reads one body at a time. Tenants take turns."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def ask(self, pieces: list[bytes], shape: Shape, tenant: str) -> tuple[_Verdict, list[bytes]]:
        async with self._lines.setdefault(tenant, asyncio.Lock()):
            await self._turn.acquire()
            # A conversation with the helper runs to its end even if the client leaves.
            asking = asyncio.create_task(self._ask(pieces, shape))
            asking.add_done_callback(lambda _: self._turn.release())
            return await asyncio.shield(asking)

    async def _ask(self, pieces: list[bytes], shape: Shape) -> tuple[_Verdict, list[bytes]]:
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
            )
        to, back = self._process.stdin, self._process.stdout
        assert to
        assert back
        encoded = msgspec.json.encode(shape)
        to.write(_SIZES.pack(len(encoded), sum(map(len, pieces))) + encoded)
        for piece in pieces:
            to.write(piece)
            await to.drain()
        verdict_bytes, left = _SIZES.unpack(await back.readexactly(_SIZES.size))
        verdict = msgspec.json.decode(await back.readexactly(verdict_bytes), type=_Verdict)
        changed = []
        while left:
            changed.append(await back.readexactly(min(left, _PIECE_BYTES)))
            left -= len(changed[-1])
        return verdict, changed or pieces

    async def close(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()


def _help() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input, after the router has drained
    while ask := sys.stdin.buffer.read(_SIZES.size):
        shape_bytes, size = _SIZES.unpack(ask)
        shape = msgspec.json.decode(sys.stdin.buffer.read(shape_bytes), type=Shape)
        body = sys.stdin.buffer.read(size)
        verdict: _Verdict
        try:
            verdict, changed = _admit(body, shape)
        except RequestError as error:
            verdict, changed = str(error), body
        encoded, changed = msgspec.json.encode(verdict), b"" if changed is body else changed
        sys.stdout.buffer.writelines((_SIZES.pack(len(encoded), len(changed)), encoded, changed))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
