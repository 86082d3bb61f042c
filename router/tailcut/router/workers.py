"""Follows each known worker, and keeps it in the scheduler for as long as it is fit to serve."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.core.routing import RouterConfig
from tailcut.router.dispatcher import Dispatcher
from tailcut.router.ticket import Replica

PROBE_EVERY_S = 1.0
_PROBES_PER_S = 100
"""Of the whole fleet: a large one is probed less often."""
_FAILED_PROBES = 2
_FAILED_REQUESTS = 5
_WARM_UP_TIMEOUT_S = 120.0
_WARM_UP_WORDS = (4, 200)
_KV_SIZE = re.compile(rb'\nvllm:cache_config_info\{[^\n]*?kv_cache_size_tokens="(\d+)"')
_WAITING = re.compile(rb"\nvllm:num_requests_waiting(?:\{[^\n]*\})? (\d[\d.e+-]*)")
_KV_USED = re.compile(rb"\nvllm:kv_cache_usage_perc(?:\{[^\n]*\})? (\d[\d.e+-]*)")
_COUNTERS = re.compile(rb"\n(?:vllm|sglang):(?:generation|prompt)_tokens_total(?:\{[^\n]*\})? (\S+)")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    url: str
    pool: str
    zone: str = ""
    may_be_loading: bool = False
    """Nobody has seen it ready, so silence at first is no fault."""


class _Card(msgspec.Struct):
    id: str
    max_model_len: int | None = None


@dataclass
class Worker:
    origin: Origin
    pool: int
    zone: str
    probed: asyncio.Event
    task: asyncio.Task[None] | None = None
    model: str = ""
    serving_since: float | None = None
    failed_requests: int = 0
    """In a row."""
    counters: object = None
    counters_moved_at: float | None = None


class Workers:
    def __init__(self, config: RouterConfig, dispatcher: Dispatcher) -> None:
        self._config = config
        self._key = os.environ.get("TAILCUT_WORKER_KEY", "").strip()
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._first_list = True
        self.known: dict[str, Worker] = {}
        self.models: dict[str, dict[str, Any]] = {}
        """What /v1/models lists. Kept while there is no worker, so that a request can wait for one."""
        for name in filter(None, [config.model, *(pool.model for pool in config.pools)]):
            self.models[name] = {"id": name, "object": "model", "created": 0, "owned_by": "tailcut"}

    def update(self, addresses: Iterable[Address]) -> None:
        """Takes the whole list of workers that may be sent work."""
        pools = {pool.name: index for index, pool in enumerate(self._config.pools)}
        wanted = {address.url: address for address in addresses if address.pool in pools}
        for url, worker in list(self.known.items()):
            if url not in wanted or worker.pool != pools[wanted[url].pool]:
                self._drop(url)
        for url in [url for url in wanted if url not in self.known]:
            worker = self.known[url] = Worker(
                Origin(url, self._key), pools[wanted[url].pool], wanted[url].zone, asyncio.Event()
            )
            worker.task = asyncio.create_task(self._follow(wanted[url], worker, cold=not self._first_list))
        self._first_list = False

    async def probed(self, timeout_s: float = 2.0) -> None:
        """Returns once each known worker has been tried."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for worker in list(self.known.values()):
                    await worker.probed.wait()

    def origin(self, url: str) -> Origin:
        return self.known[url].origin if url in self.known else Origin(url, self._key)

    def age_s(self, url: str, now: float) -> float | None:
        since = self.known[url].serving_since if url in self.known else None
        return since and round(now - since, 1)

    def counters_moved_at(self, url: str) -> float | None:
        """None for a worker that publishes no token counters."""
        return self.known[url].counters_moved_at if url in self.known else None

    def serves(self, model: str) -> bool:
        return any(self._config.pools[r.pool].model == model for r in self._scheduler.replicas.values())

    def any_serving(self, but: Collection[str]) -> bool:
        return any(url not in but for url in self._scheduler.replicas)

    def eject(self, url: str, reason: str) -> None:
        """It comes back when it has answered warm-up requests."""
        if url in self._scheduler.replicas:
            log.warning("worker %s gets no requests: %s", url, reason)
            self._scheduler.remove_replica(url)

    def keeps_failing(self, url: str, *, failed: bool) -> bool:
        """Notes how a request went. A worker that fails at once is always empty, and would draw all
        traffic."""
        if (worker := self.known.get(url)) is None:
            return False
        worker.failed_requests = worker.failed_requests + 1 if failed else 0
        return worker.failed_requests >= _FAILED_REQUESTS and self.any_serving(but=[url])

    async def _try(self, worker: Worker, words: int, tokens: int, timeout_s: float) -> int:
        body = {
            "model": worker.model,
            "messages": [{"role": "user", "content": "hi " * words}],
            "max_tokens": tokens,
        }
        return (
            await worker.origin.fetch(b"/v1/chat/completions", [msgspec.json.encode(body)], timeout_s)
        ).status

    async def generates(self, url: str, timeout_s: float) -> bool:
        try:
            return url in self.known and await self._try(self.known[url], 1, 1, timeout_s) == 200
        except TransportError:
            return False

    def close(self) -> None:
        self.update([])

    def _drop(self, url: str) -> None:
        worker = self.known.pop(url)
        assert worker.task is not None
        worker.task.cancel()
        worker.origin.close()
        self._scheduler.remove_replica(url)

    async def _follow(self, address: Address, worker: Worker, cold: bool) -> None:
        url, failures, told = address.url, _FAILED_PROBES * address.may_be_loading, ""
        while True:
            is_up = False
            try:
                if (status := (await worker.origin.fetch(b"/health")).status) != 200:
                    raise TransportError(f"/health answered {status}")
                is_up = True
                if url not in self._scheduler.replicas:
                    await self._bring_in(url, worker, cold)
                await self._read_metrics(url, worker)
                failures = 0
            except (TransportError, ValueError) as error:
                failures += 1
                if failures == _FAILED_PROBES or (is_up and str(error) != told):
                    told = str(error)
                    log.warning("worker %s gets no requests: %s", url, error)
                    self._scheduler.remove_replica(url)
            cold = True
            worker.probed.set()
            self._dispatcher.dispatch()
            await asyncio.sleep(max(PROBE_EVERY_S, len(self.known) / _PROBES_PER_S))

    async def _bring_in(self, url: str, worker: Worker, cold: bool) -> None:
        reply = await worker.origin.fetch(b"/v1/models")
        listing = msgspec.json.decode(reply.body, type=dict) if reply.status == 200 else {}
        if not listing.get("data"):
            raise TransportError(f"/v1/models answered {reply.status} and named no model")
        cards = msgspec.convert(listing["data"], list[_Card])
        # Pools lend, so every worker must be able to answer what any is asked.
        expected = (
            self._config.pools[worker.pool].model
            or self._config.model
            or next(iter(self.models), cards[0].id)
        )
        if expected not in {card.id for card in cards}:
            raise TransportError(f"it serves the model {cards[0].id!r}, and this pool needs {expected!r}")
        worker.model, worker.failed_requests = expected, 0
        for words in _WARM_UP_WORDS if cold else ():
            # A 4xx is a model with no chat template, which may serve completions.
            if (status := await self._try(worker, words, 4, _WARM_UP_TIMEOUT_S)) >= 500:
                raise TransportError(f"a warm-up request was answered {status}")
        self.models |= {card["id"]: card for card in listing["data"]}
        now, pool = time.monotonic(), self._config.pools[worker.pool]
        replica = Replica(url, worker.pool, pool.slots, worker.zone, cards[0].max_model_len)
        # A gradual start guards against a flood, and an idle service has none to send.
        replica.ramp_from = now if cold and (self._scheduler.running or self._scheduler.queue) else None
        worker.serving_since = now
        self._scheduler.add_replica(replica, now)
        log.info("worker %s serves pool %s", url, pool.name)

    async def _read_metrics(self, url: str, worker: Worker) -> None:
        """vLLM's figures, where the engine has them."""
        try:
            text = b"\n" + (await worker.origin.fetch(b"/metrics")).body
        except TransportError:
            text = b""
        # KV use moves during a long prefill, before any counter does.
        counters = (counted := _COUNTERS.findall(text)) and counted + _KV_USED.findall(text)
        if counters != worker.counters:
            worker.counters, worker.counters_moved_at = counters, time.monotonic() if counters else None
        if replica := self._scheduler.replicas.get(url):
            replica.kv_tokens = sum(map(int, _KV_SIZE.findall(text))) or None
            used = [float(value) for value in _KV_USED.findall(text)]
            waiting = round(sum(map(float, _WAITING.findall(text))))
            self._scheduler.report(url, waiting, sum(used) / len(used) if used else None, time.monotonic())
