"""Admits large bodies in a helper process. Parsing holds the GIL, so a thread would stall every stream too.

Run as a module, this is the helper.
"""

import asyncio
import signal
import struct
import sys

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.router.admit.body import Asked, admit
from tailcut.router.admit.routes import ROUTES, Route

INLINE_BYTES = 256 << 10
_ASK = struct.Struct("!32pQ")
_ANSWER = struct.Struct("!QQ")
_Verdict = Asked | str
"""A string is the reason for a refusal."""


class Admitter:
    """Reads a small body in place, and large ones one at a time in the helper."""

    def __init__(self) -> None:
        self._helper: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def admit(self, pieces: list[bytes], route: Route) -> tuple[Asked, list[bytes]]:
        if sum(map(len, pieces)) <= INLINE_BYTES:
            asked, body = admit(b"".join(pieces), route)
            return asked, [body]
        await self._turn.acquire()
        # A conversation with the helper runs to its end even if the client leaves.
        asking = asyncio.create_task(self._ask(pieces, route))
        asking.add_done_callback(lambda _: self._turn.release())
        verdict, pieces = await asyncio.shield(asking)
        if isinstance(verdict, str):
            raise RequestError(Ending.INVALID, verdict)
        return verdict, pieces

    async def _ask(self, pieces: list[bytes], route: Route) -> tuple[_Verdict, list[bytes]]:
        if self._helper is None or self._helper.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._helper = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
            )
        to, back = self._helper.stdin, self._helper.stdout
        assert to
        assert back
        to.write(_ASK.pack(route.path, sum(map(len, pieces))))
        for piece in pieces:
            to.write(piece)
            await to.drain()
        verdict_bytes, left = _ANSWER.unpack(await back.readexactly(_ANSWER.size))
        verdict = msgspec.json.decode(await back.readexactly(verdict_bytes), type=_Verdict)
        changed = []
        while left:
            changed.append(await back.readexactly(min(left, INLINE_BYTES)))
            left -= len(changed[-1])
        return verdict, changed or pieces

    async def close(self) -> None:
        if self._helper and self._helper.returncode is None:
            self._helper.kill()
            await self._helper.wait()


def _help() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input, after the router has drained
    while ask := sys.stdin.buffer.read(_ASK.size):
        path, size = _ASK.unpack(ask)
        body = sys.stdin.buffer.read(size)
        verdict: _Verdict
        try:
            verdict, changed = admit(body, ROUTES[path])
        except RequestError as error:
            verdict, changed = str(error), body
        encoded, changed = msgspec.json.encode(verdict), b"" if changed is body else changed
        sys.stdout.buffer.writelines((_ANSWER.pack(len(encoded), len(changed)), encoded, changed))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
