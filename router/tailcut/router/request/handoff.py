"""One hand-off, from its first leg to the moment when nobody needs the KV that it kept.

A consumer answers from whatever blocks it is pointed to. So it is told of them only if it has the same
weights as their producer, and only well within their lease. Otherwise it computes the prompt itself.

The router frees the blocks only if no consumer was sent them, or the consumer has answered with an error.
Otherwise that is left to the consumer, or to the lease: freed blocks may be overwritten while they are read.
"""

import asyncio
import contextlib
import logging
import math
import time
from typing import Any, Self

import msgspec

from tailcut.core import handoff
from tailcut.core.endings import RequestError
from tailcut.core.http.client import ConnectError, Origin, TransportError
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.target import Target
from tailcut.router.admit.body import with_field
from tailcut.router.fleet.kvlease import KvLease
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.reply import Relay
from tailcut.router.request.calls import Calls
from tailcut.router.request.legs import Kept, first_leg_body
from tailcut.router.request.retry import Failure
from tailcut.router.schedule.lease import Lease
from tailcut.router.telemetry.record import Record

_FAILURES_TO_PAUSE = 3
_PAUSE_S = 30.0
"""After that many hand-offs in a row have failed, requests are served whole for this long."""
_NO_SUCH_MODEL = "tailcut-releases-unused-kv"

log = logging.getLogger(__name__)


class NotSeparableError(TransportError):
    """A worker turned down one leg of a request that it might take whole. That is not held against it."""


class LapsedKvError(TransportError):
    """A second leg was given up because its KV may have been freed. The router's own stall can cause that, so
    it is not held against the consumer. But the consumer may have cached the wrong KV for this prompt."""


class HandOffs:
    """What the hand-offs of one revision share."""

    def __init__(self, config: RouterConfig, workers: Workers) -> None:
        self._workers = workers
        self._decode_pools = config.decode_pools
        self._failures_in_a_row = 0
        self._paused_until = -math.inf
        self._releases: set[asyncio.Task[None]] = set()

    @property
    def are_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def succeeded(self) -> None:
        self._failures_in_a_row = 0

    def failed(self, cause: str) -> None:
        """A fleet that cannot hand KV over would otherwise compute every prompt twice."""
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _FAILURES_TO_PAUSE and not self.are_paused:
            self._paused_until = time.monotonic() + _PAUSE_S
            log.warning("hand-offs fail, so requests are served whole for %.0f s: %s", _PAUSE_S, cause)

    def source_at(self, url: str, target: Target) -> object:
        """What a worker says that it loaded. One name can stand for two adapters while they are changed."""
        worker = self._workers.known.get(url)
        if not (offer := worker and worker.last_offer):
            return None
        return [offer.cards.get(name, {}).get("root") for name in (offer.name, target.adapter) if name]

    def cannot_pull(self, url: str) -> bool:
        """Such a server would ignore the KV, and leave it held."""
        return url in self._workers.known and self._workers.known[url].metrics.lacks_nixl

    def release(self, params: dict[str, Any], *, not_through: str) -> None:
        """Frees kept KV sooner than its lease would.

        vLLM has no route for that. But a consumer tells the producer when it refuses a second leg, so one is
        sent a request that it must refuse.
        """
        body = msgspec.json.encode({"model": _NO_SUCH_MODEL, "prompt": "-", handoff.FIELD: params})
        known = (worker for url, worker in self._workers.known.items() if url != not_through)
        if consumer := next((w for w in known if w.offer and w.address.pool in self._decode_pools), None):
            self._releases.add(task := asyncio.create_task(_send_release(consumer.origin, body)))
            task.add_done_callback(self._releases.discard)


async def _send_release(consumer: Origin, body: bytes) -> None:
    with contextlib.suppress(TransportError):
        await consumer.fetch(b"/v1/completions", [body])


class HandOff:
    """Both legs run inside its `with` block."""

    def __init__(self, shared: HandOffs, lease: Lease, record: Record) -> None:
        self._shared = shared
        self._lease = lease
        self._record = record
        self._producer = lease.url
        self._source = shared.source_at(lease.url, lease.ticket.target)
        self._kept: Kept | None = None
        self.kv_lease: KvLease | None = None
        """It is None until a consumer is told of the KV."""

    def __enter__(self) -> Self:
        self._record.hand_off = "failed"
        return self

    async def first_leg(self, calls: Calls, body: list[bytes]) -> Kept:
        relay, sent_at = Relay(None, lambda: None, lambda _: None), time.monotonic()
        await calls.make(self._lease, first_leg_body(body, self._record.route), relay)
        kept = self._kept = Kept.of(relay.result(), sent_at)
        if kept.params is None:
            self._shared.failed(
                f"{self._producer} kept no KV: give it a --kv-transfer-config, as a kv_producer"
            )
        self._record.first_leg_ended(kept.summary, kept.usage)
        return kept

    def second_leg_body(self, kept: Kept, body: list[bytes]) -> list[bytes]:
        url = self._lease.url
        if url == self._producer or not kept.is_usable:
            return body
        if (source := self._shared.source_at(url, self._lease.ticket.target)) != self._source:
            self._shared.failed(f"{self._producer} has loaded {self._source}, and {url} has loaded {source}")
            return body
        if self._shared.cannot_pull(url):
            self._shared.failed(
                f"{url} has no NIXL metrics: give it a --kv-transfer-config, as a kv_consumer"
            )
            return body
        self.kv_lease = KvLease(kept.since)
        # A client may have sent the field as null. Of two fields with one name, the last counts.
        return with_field(body, handoff.FIELD, kept.params)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        kept, record = self._kept, self._record
        is_unreachable = isinstance(error, ConnectError)
        was_sent = self.kv_lease is not None and not is_unreachable
        has_lapsed = self.kv_lease is not None and self.kv_lease.may_be_over(time.monotonic())
        failure = Failure.of(error) if isinstance(error, RequestError) else None
        if kept and kept.params and (not was_sent or (failure and not record.first_token_at)):
            self._shared.release(kept.params, not_through=self._lease.url if is_unreachable else "")
        if record.is_whole or record.first_token_at:
            record.hand_off = "moved" if was_sent else "stayed"
            if was_sent:
                self._shared.succeeded()
        elif isinstance(error, asyncio.CancelledError):
            record.hand_off = "cancelled"
        elif isinstance(error, TransportError) and has_lapsed:
            raise LapsedKvError(str(error))
        elif failure is Failure.BAD_REQUEST and not kept:
            raise NotSeparableError(str(error))
        elif failure is Failure.ERROR and (was_sent or not kept):
            self._shared.failed(f"{self._lease.url} answered its leg with an error: {error}")
            raise NotSeparableError(str(error))
