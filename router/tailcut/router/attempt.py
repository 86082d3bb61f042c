"""One stay in the queue, and then on one worker. It gives its slot and its connection back in `finally`, so
that cancelling the task that runs it frees the slot and aborts the engine."""

import asyncio
import time
from typing import TYPE_CHECKING

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.router import shedding
from tailcut.router.record import Record, stalls_s
from tailcut.router.relay import Relay
from tailcut.router.ticket import Ticket
from tailcut.router.transcript import Transcript
from tailcut.router.watchdog import Call

if TYPE_CHECKING:
    from tailcut.router.service import Service

_ASSUMED_PREFILL_TOKENS_PER_S = 80_000
"""For an answer that is not streamed. On the fast side, so that no engine is left idle on a guess."""


class HungError(TransportError):
    pass


class Attempt:
    def __init__(
        self, service: "Service", record: Record, ticket: Ticket, relay: Relay, keep: Transcript | None
    ) -> None:
        self._service, self._record, self._keep = service, record, keep
        self.ticket, self.relay = ticket, relay
        self._grant: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Empty, or the reason for a refusal."""
        self.is_moving = False

    def granted(self, url: str, pool: int) -> None:
        if not self._grant.done():
            self._record.worker, self._record.pool = url, self._service.config.pools[pool].name
            self._grant.set_result("")

    def refused(self, reason: str) -> None:
        if not self._grant.done():
            self._grant.set_result(reason)

    def asked_to_move(self) -> None:
        if self.relay.transport and self._keep and self._keep.can_continue():
            self.is_moving = True
            self.relay.transport.abort()

    def _refusal(self, reason: str) -> RequestError:
        routing = self._service.config.routing
        ending, message, retry_after_s = {
            shedding.FULL: (Ending.QUEUE_FULL, f"the queue is full ({routing.max_queue} waiting)", 1),
            shedding.LATE: (Ending.SHED, "the queue is too long for this request to meet its deadline", 1),
            shedding.TIMED_OUT: (Ending.UNAVAILABLE, f"no worker was free within {routing.queue_timeout}", 5),
            shedding.OUTAGE: (Ending.UNAVAILABLE, "no worker is serving", 5),
        }[reason]
        return RequestError(ending, message, retry_after_s=retry_after_s)

    async def run(self, body: list[bytes], headers: bytes) -> bytes:
        """Returns an unstreamed answer. `relay.transport` is None afterwards."""
        service, record, ticket, tokens = self._service, self._record, self.ticket, 0
        queued_at, self.sent = time.monotonic(), False
        service.ledger.queued(ticket, queued_at)
        try:
            service.queue.submit(ticket, self)
            try:
                refusal = await self._grant
            finally:
                now = time.monotonic()
                record.queue_s += now - queued_at
                record.requeued_s += now - queued_at if record.first_token_at else 0
            if refusal:
                raise self._refusal(refusal)
            service.ledger.started(ticket, now)
            self.sent, record.attempts = True, record.attempts + 1
            if not record.first_token_at:
                record.sent_at, record.worker_age_s = now, service.workers.age_s(record.worker, now)
            return await self._call(record.worker, body, headers)
        finally:
            now = time.monotonic()
            if self.relay.done and record.route.generates:
                tokens = record.summary.output_tokens or 0
                service.ledger.completed(ticket, now, record.first_token_at, tokens)
            service.ledger.stopped(ticket, now)
            service.queue.finish(ticket, tokens if record.attempts == 1 else 0)

    async def _call(self, url: str, body: list[bytes], headers: bytes) -> bytes:
        service, record, relay, timer = self._service, self._record, self.relay, None
        if not relay.stream:
            prefill_s = self.ticket.prompt_tokens / _ASSUMED_PREFILL_TOKENS_PER_S + 0.02
            timer = asyncio.get_running_loop().call_later(prefill_s, service.queue.prefilled, self.ticket)
        patience = asyncio.timeout(None)
        call = Call(relay, self.ticket, lambda: None if patience.expired() else patience.reschedule(0))
        service.watchdog.watch(url, call)
        try:
            try:
                async with patience:
                    await service.workers.origin(url).request(record.route.path, relay, body, headers)
            except TimeoutError:
                raise HungError("it has hung") from None
            return relay.result()
        except (TransportError, RequestError):
            if relay.salvaged():
                return b""
            raise
        finally:
            service.watchdog.forget(url, call)
            relay.transport = None  # it may be another request's by now
            if (summary := relay.summary()).output_tokens is not None or relay.done:
                record.summary = summary
            if relay.is_flowing:
                record.stalls_s = (record.stalls_s or 0) + stalls_s(relay.reads)
            if timer:
                timer.cancel()
