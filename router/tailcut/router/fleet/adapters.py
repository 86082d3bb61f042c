"""Loads and unloads one engine's adapters, through vLLM's routes.

Every router does this for every worker. Whichever comes second is refused, and then finds the work done.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.router.fleet.catalog import Offer
from tailcut.router.relay.errors import worker_error

RETRY_AFTER_S = 30.0
_LOAD_TIMEOUT_S = 600.0
"""An engine may have to download it."""

log = logging.getLogger(__name__)


class Adapters:
    """One worker's. Each call runs apart, so that a slow one holds up nothing."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[tuple[str, str | None], tuple[float, str]] = {}
        """When and why, by name and source. A source of None is an unloading."""
        self.states: dict[str, str] = {}
        """As in `ReplicaStats.adapters`."""

    def review(self, offer: Offer, wanted: Mapping[str, str]) -> None:
        """Call it with each fresh offer. `wanted` has the source of each, by name."""
        loaded = {name: card.get("root") for name, card in offer.cards.items() if card.get("parent")}
        self.states = {}
        for name in {*wanted, *loaded}:
            source = wanted.get(name)
            if source and source == loaded.get(name):
                self.states[name] = ""
                self._failures.pop((name, source), None)
                continue
            failed_at, problem = self._failures.get((name, source), (-math.inf, ""))
            if source and problem:
                self.states[name] = problem
            if name not in self._calls and time.monotonic() - failed_at > RETRY_AFTER_S:
                self._calls[name] = asyncio.create_task(self._change(name, source, name in loaded))

    async def _change(self, name: str, source: str | None, is_there: bool) -> None:
        path = b"/v1/load_lora_adapter" if source else b"/v1/unload_lora_adapter"
        body = {"lora_name": name} | ({"lora_path": source, "load_inplace": is_there} if source else {})
        try:
            reply = await self._origin.fetch(path, [msgspec.json.encode(body)], _LOAD_TIMEOUT_S)
            problem = "" if reply.status == 200 else str(worker_error(reply.status, bytes(reply.body)))
        except TransportError as error:
            problem = str(error)
        finally:
            del self._calls[name]
        if problem and "already been loaded" not in problem:
            log.warning("worker %s: adapter %s: %s", self._origin.url, name, problem[:300])
            self._failures[name, source] = time.monotonic(), problem[:300]

    def close(self) -> None:
        for call in self._calls.values():
            call.cancel()
