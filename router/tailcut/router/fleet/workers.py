"""Which workers there are, and which of them are fit to serve.

Each has a task that probes it every second. A worker joins once it answers /health, lists the right model
and, if it is cold, answers warm-up requests. It leaves when two probes in a row fail, or when it is ejected.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from tailcut.core.dialects import VLLM, Dialect
from tailcut.core.endings import RequestError
from tailcut.core.http.client import ConnectError, NoDescriptorError, Origin, TransportError
from tailcut.core.target import Target
from tailcut.router.fleet.catalog import Catalog, Offer, OtherModelError, WrongKeyError
from tailcut.router.fleet.engine_metrics import NO_METRICS, EngineMetrics, parse_metrics
from tailcut.router.fleet.events import Ejected, Event, Joined, Left, Measured, Offers, Stranger
from tailcut.router.relay.errors import check_whole

PROBE_EVERY_S = 1.0
_PROBES_PER_S = 100
"""Of the fleet together: a large one is probed less often."""
_FAILED_PROBES = 2
_LONGEST_REST_S = 60.0
_FORGIVEN_AFTER_S = 300.0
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
    group: str = ""
    """On Kubernetes, the Service that lists it."""


@dataclass
class Worker:
    """What has been seen of one server."""

    address: Address
    origin: Origin
    probed: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None
    offer: Offer | None = None
    """None while it does not serve."""
    last_offer: Offer | None = None
    changing: str = ""
    """The adapter that is being loaded or unloaded. Its offer leaves that one out."""
    problem: str = ""
    """Why it does not serve, though it is up."""
    serving_since: float | None = None
    failed_requests: int = 0
    """In a row."""
    faults: int = 0
    """Those of them that another worker then answered."""
    must_chat: bool = False
    """It has refused a chat that another worker of its model answered."""
    rest_s: float = 0.0
    rests_until: float = 0.0
    """One that passes a warm-up and still fails requests stays out for longer each time."""
    speculates: bool = False
    """It has refused a request because it decodes speculatively."""
    said_leaving_at: float = -math.inf
    """When it last turned a request away because it was shutting down."""
    metrics: EngineMetrics = NO_METRICS
    measured_at: float = 0.0
    measuring: asyncio.Lock = field(default_factory=asyncio.Lock)
    progress_at: float | None = None
    """When its token counters were last seen to have moved. None if it has none."""
    worked_after: float = 0.0
    """When the reading before that one was asked for. The work may have been done at any time since."""

    async def measure(self) -> None:
        """Reads its metrics. It raises only if the worker cannot be reached at all."""
        asked_at = time.monotonic()
        before, before_at = self.metrics.progress, self.measured_at
        try:
            self.metrics = parse_metrics(bytes((await self.origin.fetch(b"/metrics")).body))
        except ConnectError:
            raise
        except TransportError:
            self.metrics = NO_METRICS
        if before and self.metrics.progress and self.metrics.progress != before:
            self.worked_after = before_at
        self.measured_at = asked_at
        if self.metrics.progress != before:
            # The first reading is no movement.
            self.progress_at = (time.monotonic() if before else 0.0) if self.metrics.progress else None


class Trouble(NamedTuple):
    """Why a worker gave no token."""

    cause: str
    may_be_full: bool
    is_refusal: bool = False
    """A 4xx. A model with no chat template gives one, and may serve other routes."""


async def generate(worker: Worker, offer: Offer, words: int, tokens: int, timeout_s: float) -> Trouble | None:
    """Sends a request of the router's own."""
    messages = [{"role": "user", "content": "hi " * words}]
    body = {"model": offer.name, "messages": messages, "max_tokens": tokens} | offer.dialect.own_fields
    try:
        reply = await worker.origin.fetch(b"/v1/chat/completions", [msgspec.json.encode(body)], timeout_s)
        if 400 <= reply.status < 429:
            return Trouble(f"it answered {reply.status}", may_be_full=False, is_refusal=True)
        check_whole(reply.status, bytes(reply.body))
    except RequestError as error:
        return Trouble(f"{error.status}, {str(error)[:200]!r}", error.status in (429, 503))
    except TransportError as error:
        return Trouble(str(error), may_be_full=True)
    return None


class Workers:
    """Follows every worker that it is given, and tells `emit` of each change."""

    def __init__(self, catalog: Catalog, emit: Callable[[Event], None], keys: Sequence[str] = ("",)) -> None:
        """Each worker is shown the first of `keys` that it accepts."""
        self._pools = {pool.name for pool in catalog.route.config.pools}
        self._catalog = catalog
        self._emit = emit
        self._keys = keys
        self._first_list = True
        self.known: dict[str, Worker] = {}
        self.lost_adapters: dict[str, str] = {}
        """Why every worker has failed to load an adapter, by its name."""

    def update(self, addresses: Iterable[Address]) -> None:
        """Takes the full list of workers that may be sent work."""
        wanted = {address.url: address for address in addresses if address.pool in self._pools}
        for url, worker in list(self.known.items()):
            if url not in wanted or worker.address.pool != wanted[url].pool:
                self._drop(worker)
        for url in [url for url in wanted if url not in self.known]:
            origin = Origin(url, self._keys[0])
            worker = self.known[url] = Worker(wanted[url], origin)
            worker.task = asyncio.create_task(self._follow(worker, cold=not self._first_list))
        self._first_list = False

    async def probed(self, timeout_s: float = 2.0) -> None:
        """Returns once each known worker has been tried."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for worker in list(self.known.values()):
                    await worker.probed.wait()

    def origin(self, url: str) -> Origin:
        return self.known[url].origin if url in self.known else Origin(url, self._keys[0])

    def age_s(self, url: str, now: float) -> float | None:
        since = self.known[url].serving_since if url in self.known else None
        return since and round(now - since, 1)

    def name_at(self, url: str) -> str | None:
        """What a worker calls its model. None unless it serves."""
        offer = self.known[url].offer if url in self.known else None
        return offer.name if offer else None

    def dialect_at(self, url: str) -> Dialect:
        offer = self.known[url].last_offer if url in self.known else None
        return offer.dialect if offer else VLLM

    def name_for(self, url: str, target: Target) -> str | None:
        """What to ask a worker for. None unless it serves that target."""
        offer = self.known[url].offer if url in self.known else None
        return (target.adapter or offer.name) if offer and offer.has(target) else None

    def serving(self, target: Target) -> list[Worker]:
        return [worker for worker in self.known.values() if worker.offer and worker.offer.has(target)]

    def largest_context(self, target: Target) -> int:
        """Among a model's known workers, whether or not they serve just now. It is 0 if none has said."""
        offers = (worker.last_offer for worker in self.known.values() if worker.last_offer)
        return max((offer.context_tokens or 0 for offer in offers if offer.target == target.base), default=0)

    @property
    def speculating(self) -> list[str]:
        return [url for url, worker in self.known.items() if worker.speculates]

    def one_serving(self, target: Target) -> str | None:
        return next((url for url, w in self.known.items() if w.offer and w.offer.has(target)), None)

    def adapter_problem(self, target: Target) -> str | None:
        """Why every worker that should have an adapter has failed to load it, if they all have."""
        return None if self.one_serving(target) else self.lost_adapters.get(target.adapter)

    @contextlib.asynccontextmanager
    async def changing(self, worker: Worker, adapter: str) -> AsyncIterator[None]:
        """Inside the block, a worker gets no request for that adapter. Then its offer is read again."""
        worker.changing = adapter
        if worker.offer:
            self._change_offer(worker, worker.offer)
        try:
            yield
        finally:
            worker.changing = ""
        with contextlib.suppress(OtherModelError):  # its next probe sees to that
            await self._reread_offer(worker)

    def any_serving(self, but: Collection[str]) -> bool:
        return any(worker.offer and url not in but for url, worker in self.known.items())

    def eject(self, url: str, reason: str, *, rest: bool = False) -> None:
        """It comes back when it has answered warm-up requests, and with `rest`, not at once."""
        if (worker := self.known.get(url)) and worker.offer:
            log.warning("worker %s gets no requests: %s", url, reason)
            if rest:
                now = time.monotonic()
                is_forgiven = now - (worker.serving_since or now) > _FORGIVEN_AFTER_S
                worker.rest_s = 2.0 if is_forgiven else min(_LONGEST_REST_S, max(2.0, 2 * worker.rest_s))
                worker.rests_until = now + worker.rest_s
            self._leave(worker)
        self._emit(Ejected(url))

    async def trouble_at(self, url: str, timeout_s: float) -> Trouble | None:
        """Asks it for one token."""
        if not (worker := self.known.get(url)) or worker.offer is None:
            return Trouble("it does not serve", may_be_full=False)
        return await generate(worker, worker.offer, 1, 1, timeout_s)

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
        self._note_offers()
        self._leave(worker)

    def _note_offers(self) -> None:
        self._catalog.note({url: w.last_offer for url, w in self.known.items() if w.last_offer})

    async def _follow(self, worker: Worker, cold: bool) -> None:
        failures = _FAILED_PROBES if worker.address.may_be_loading else 0
        logged = ""
        while True:
            is_up = False
            try:
                if (status := (await worker.origin.fetch(b"/health")).status) != 200:
                    raise TransportError(f"/health answered {status}")
                is_up = True
                await worker.measure()
                if worker.metrics.is_asleep:
                    raise TransportError("it is asleep")
                if worker.offer:
                    await self._reread_offer(worker)
                elif time.monotonic() >= worker.rests_until:
                    await self._join(worker, cold)
                self._emit(Measured(worker.address.url, worker.metrics))
                failures, logged = 0, ""
            except NoDescriptorError:
                pass  # the router's own trouble
            except (TransportError, ValueError) as error:
                failures += 1
                worker.problem = str(error) if is_up else ""
                if isinstance(error, OtherModelError):
                    self._emit(Stranger(worker.address.url, error.model))
                if self.known.get(worker.address.url) is not worker:  # it was taken for that model
                    worker.probed.set()
                    return
                if failures == _FAILED_PROBES or (is_up and str(error) != logged):
                    logged = str(error)
                    log.warning("worker %s gets no requests: %s", worker.address.url, error)
                    self._leave(worker)
            cold = True
            worker.probed.set()
            await asyncio.sleep(max(PROBE_EVERY_S, len(self.known) / _PROBES_PER_S))

    async def _first_offer(self, worker: Worker) -> Offer:
        for key in self._keys[:-1]:
            worker.origin.use_key(key)
            with contextlib.suppress(WrongKeyError):
                return await self._catalog.offer_of(worker.origin, worker.address.pool)
        worker.origin.use_key(self._keys[-1])
        return await self._catalog.offer_of(worker.origin, worker.address.pool)

    async def _join(self, worker: Worker, cold: bool) -> None:
        address = worker.address
        offer = await self._first_offer(worker)
        worker.speculates = False  # it may have been started again with other flags
        for words in _WARM_UP_WORDS if cold else ():
            trouble = await generate(worker, offer, words, 4, _WARM_UP_TIMEOUT_S)
            if trouble and (worker.must_chat or not trouble.is_refusal):
                raise TransportError(f"a warm-up request failed: {trouble.cause}")
        self._take_offer(worker, offer)
        worker.problem = ""
        worker.failed_requests = worker.faults = 0
        worker.serving_since = time.monotonic()
        log.info("worker %s serves pool %s", address.url, address.pool)
        ranks = len(worker.metrics.reports)
        self._emit(
            Joined(address.url, address.pool, address.zone, offer.serves, offer.context_tokens, cold, ranks)
        )

    async def _reread_offer(self, worker: Worker) -> None:
        """A list that cannot be read says nothing. One with another model in it does."""
        try:
            offer = await self._catalog.offer_of(worker.origin, worker.address.pool)
        except OtherModelError:
            raise
        except (TransportError, ValueError):
            return
        self._change_offer(worker, offer)

    def _change_offer(self, worker: Worker, offer: Offer) -> None:
        offer = replace(
            offer, cards={name: card for name, card in offer.cards.items() if name != worker.changing}
        )
        if before := worker.offer:  # it may have been ejected meanwhile
            self._take_offer(worker, offer)
            if offer.cards.keys() != before.cards.keys():
                self._emit(Offers(worker.address.url, offer.serves))

    def _take_offer(self, worker: Worker, offer: Offer) -> None:
        is_news = not worker.offer or worker.offer.cards.keys() != offer.cards.keys()
        worker.offer = worker.last_offer = offer
        if is_news:
            self._note_offers()
