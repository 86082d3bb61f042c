"""Which workers there are, and which of them are fit to serve.

Each has a task that probes it every second. A worker joins once it answers /health, lists the right model
and, if it is cold, answers warm-up requests. It leaves when two probes in a row fail, or when it is ejected.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.core.target import Target
from tailcut.router.fleet.catalog import Catalog, Offer
from tailcut.router.fleet.engine_metrics import parse_metrics
from tailcut.router.fleet.events import Ejected, Event, Joined, Left, Measured

PROBE_EVERY_S = 1.0
_PROBES_PER_S = 100
"""Of the fleet together: a large one is probed less often."""
_FAILED_PROBES = 2
_FAILED_REQUESTS = 5
_WARM_UP_TIMEOUT_S = 120.0
_WARM_UP_WORDS = (4, 200)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    """Where a worker is."""

    url: str
    pool: str
    zone: str = ""
    may_be_loading: bool = False
    """Nobody has seen it ready, so silence at first is no fault."""


@dataclass
class Worker:
    """What has been seen of one server."""

    address: Address
    origin: Origin
    probed: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None
    offer: Offer | None = None
    """None while it does not serve."""
    serving_since: float | None = None
    failed_requests: int = 0
    """In a row."""
    progress: tuple[bytes, ...] = ()
    progress_at: float | None = None
    """When its token counters last moved. None if it has none."""


async def _generate(worker: Worker, model: str, words: int, tokens: int, timeout_s: float) -> int:
    body = {"model": model, "messages": [{"role": "user", "content": "hi " * words}], "max_tokens": tokens}
    return (await worker.origin.fetch(b"/v1/chat/completions", [msgspec.json.encode(body)], timeout_s)).status


class Workers:
    """Follows every worker that it is given, and tells `emit` of each change."""

    def __init__(self, pools: Collection[str], catalog: Catalog, emit: Callable[[Event], None]) -> None:
        self._pools = pools
        self._catalog = catalog
        self._emit = emit
        self._key = os.environ.get("TAILCUT_WORKER_KEY", "").strip()
        self._first_list = True
        self.known: dict[str, Worker] = {}

    def update(self, addresses: Iterable[Address]) -> None:
        """Takes the full list of workers that may be sent work."""
        wanted = {address.url: address for address in addresses if address.pool in self._pools}
        for url, worker in list(self.known.items()):
            if url not in wanted or worker.address.pool != wanted[url].pool:
                self._drop(worker)
        for url in [url for url in wanted if url not in self.known]:
            worker = self.known[url] = Worker(wanted[url], Origin(url, self._key))
            worker.task = asyncio.create_task(self._follow(worker, cold=not self._first_list))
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

    def progress_at(self, url: str) -> float | None:
        return self.known[url].progress_at if url in self.known else None

    def serves(self, target: Target) -> bool:
        return any(worker.offer and worker.offer.target == target for worker in self.known.values())

    def any_serving(self, but: Collection[str]) -> bool:
        return any(worker.offer and url not in but for url, worker in self.known.items())

    def eject(self, url: str, reason: str) -> None:
        """It comes back when it has answered warm-up requests."""
        if (worker := self.known.get(url)) and worker.offer:
            log.warning("worker %s gets no requests: %s", url, reason)
            self._leave(worker)
        self._emit(Ejected(url))

    def request_succeeded(self, url: str) -> None:
        if worker := self.known.get(url):
            worker.failed_requests = 0

    def request_failed(self, url: str) -> None:
        """A worker that fails at once is always the emptiest, and would draw all traffic."""
        if worker := self.known.get(url):
            worker.failed_requests += 1
            if worker.failed_requests >= _FAILED_REQUESTS and self.any_serving(but=[url]):
                self.eject(url, "it fails one request after another")

    async def gives_a_token(self, url: str, timeout_s: float) -> bool:
        worker = self.known.get(url)
        if worker is None or worker.offer is None:
            return False
        try:
            return await _generate(worker, worker.offer.name, 1, 1, timeout_s) == 200
        except TransportError:
            return False

    def close(self) -> None:
        self.update([])

    def _leave(self, worker: Worker) -> None:
        worker.offer = None
        self._emit(Left(worker.address.url))

    def _drop(self, worker: Worker) -> None:
        del self.known[worker.address.url]
        assert worker.task is not None
        worker.task.cancel()
        worker.origin.close()
        self._leave(worker)

    async def _follow(self, worker: Worker, cold: bool) -> None:
        failures = _FAILED_PROBES if worker.address.may_be_loading else 0
        logged = ""
        while True:
            is_up = False
            try:
                if (status := (await worker.origin.fetch(b"/health")).status) != 200:
                    raise TransportError(f"/health answered {status}")
                is_up = True
                if worker.offer is None:
                    await self._join(worker, cold)
                await self._measure(worker)
                failures = 0
            except (TransportError, ValueError) as error:
                failures += 1
                if failures == _FAILED_PROBES or (is_up and str(error) != logged):
                    logged = str(error)
                    log.warning("worker %s gets no requests: %s", worker.address.url, error)
                    self._leave(worker)
            cold = True
            worker.probed.set()
            await asyncio.sleep(max(PROBE_EVERY_S, len(self.known) / _PROBES_PER_S))

    async def _join(self, worker: Worker, cold: bool) -> None:
        address = worker.address
        offer = await self._catalog.offer_of(worker.origin, address.pool)
        for words in _WARM_UP_WORDS if cold else ():
            # A 4xx is a model with no chat template, which may serve completions.
            if (status := await _generate(worker, offer.name, words, 4, _WARM_UP_TIMEOUT_S)) >= 500:
                raise TransportError(f"a warm-up request was answered {status}")
        self._catalog.add(offer)
        worker.offer = offer
        worker.failed_requests = 0
        worker.serving_since = time.monotonic()
        log.info("worker %s serves pool %s", address.url, address.pool)
        serves = frozenset([offer.target])
        self._emit(Joined(address.url, address.pool, address.zone, serves, offer.context_tokens, cold))

    async def _measure(self, worker: Worker) -> None:
        try:
            metrics = parse_metrics(bytes((await worker.origin.fetch(b"/metrics")).body))
        except TransportError:
            metrics = parse_metrics(b"")
        if metrics.progress != worker.progress:
            worker.progress = metrics.progress
            worker.progress_at = time.monotonic() if metrics.progress else None
        self._emit(Measured(worker.address.url, metrics))
