"""The `sim` engine's side of a hand-off, by vLLM's protocol (`core/handoff.py`).

Its side channel is a route on its own HTTP port, and its "KV" is the tag that the answer's words carry. As in
vLLM, a consumer checks nothing: given another prompt's blocks, or blocks whose lease is over, it answers from
them. The tag then shows it.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from tailcut.core import handoff
from tailcut.core.http.client import Origin, TransportError
from tailcut.core.ports import url_of
from tailcut.workers.sim.link import Link

SIDE_CHANNEL = b"/simulated-kv"
FREED_TAG = "freed"
_PULL_TIMEOUT_S = 300.0

Params = dict[str, Any]


def params_for(request: dict[str, Any], part: str) -> Params | None:
    """A request's parameters for a hand-off, if they ask for that part of it."""
    params = request.get(handoff.FIELD)
    return params if isinstance(params, dict) and params.get(part) else None


@dataclass
class _Kept:
    tag: str
    free: Callable[[], None]
    expiry: asyncio.TimerHandle


class Connector:
    """Keeps first legs' KV for their lease, and pulls that of second legs."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.port = 0
        """The engine's own, once it listens."""
        self.transfers = 0
        self._engine_id = os.urandom(8).hex()
        """As in vLLM, a pull fails if the producer has restarted since it kept the KV."""
        self._kept: dict[str, _Kept] = {}
        self._releases: set[asyncio.Task[object]] = set()

    def _expiry(self, request_id: str, after_s: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(after_s, self._free, request_id)

    def _free(self, request_id: str) -> str:
        if (kept := self._kept.pop(request_id, None)) is None:
            return FREED_TAG
        kept.expiry.cancel()
        kept.free()
        return kept.tag

    def keep(self, tag: str, cached_tokens: int, free: Callable[[], None]) -> Params:
        """Returns what the second leg must be given."""
        request_id = os.urandom(8).hex()
        self._kept[request_id] = _Kept(tag, free, self._expiry(request_id, handoff.LEASE_S))
        return {
            "do_remote_prefill": True,
            "remote_engine_id": self._engine_id,
            "remote_request_id": request_id,
            "remote_host": os.environ.get(handoff.HOST_VARIABLE, "127.0.0.1"),
            "remote_port": self.port,
            "remote_prefill_cached_tokens": cached_tokens,
        }

    def answer(self, message: dict[str, Any]) -> str:
        """Answers a consumer on the side channel, with the KV's tag or with nothing."""
        if message.get("remote_engine_id") != self._engine_id:
            return ""
        request_id = str(message.get("remote_request_id"))
        if not message.get("renews"):
            return self._free(request_id)
        if kept := self._kept.get(request_id):
            left_s = kept.expiry.when() - asyncio.get_running_loop().time()
            kept.expiry.cancel()
            kept.expiry = self._expiry(request_id, max(left_s, handoff.RENEWED_LEASE_S))
        return ""

    async def _ask(self, params: Params, *, renews: bool = False) -> str | None:
        """None if the producer gives no KV."""
        message = msgspec.json.encode(params | {"renews": renews})
        producer = Origin(url_of(str(params.get("remote_host")), params.get("remote_port") or 0))
        with contextlib.closing(producer), contextlib.suppress(TransportError):
            return (await producer.fetch(SIDE_CHANNEL, [message], _PULL_TIMEOUT_S)).body.decode() or None
        return None

    async def _renew(self, params: Params) -> None:
        while True:
            await asyncio.sleep(handoff.RENEWS_EVERY_S)
            await self._ask(params, renews=True)

    async def pull(self, params: Params, tokens: asyncio.Future[int]) -> str | None:
        """Returns the KV's tag, or None if it was lost. `tokens` comes when the engine has room for them."""
        renewing = asyncio.create_task(self._renew(params))
        try:
            await asyncio.sleep(self._link.transfer(await tokens, time.monotonic()) - time.monotonic())
            tag = await self._ask(params)
        except asyncio.CancelledError:
            self.release(params)
            raise
        finally:
            renewing.cancel()
        self.transfers += tag is not None
        return tag

    def release(self, params: Params) -> None:
        """Tells the producer that its KV will not be pulled."""
        self._releases.add(task := asyncio.create_task(self._ask(params)))
        task.add_done_callback(self._releases.discard)
