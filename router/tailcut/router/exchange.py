"""One request from its arrival to its ending, through as many attempts as it takes. Both APIs come here."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import ConnectError, TransportError
from tailcut.router.admit import Admitted, with_model
from tailcut.router.attempt import Attempt
from tailcut.router.record import Record
from tailcut.router.relay import Relay
from tailcut.router.retry import MAX_STRIKES, Failures
from tailcut.router.ticket import Ticket
from tailcut.router.transcript import Transcript

if TYPE_CHECKING:
    from tailcut.router.service import Service

_DECLINED = (Ending.UNAVAILABLE, Ending.QUEUE_FULL)


class Exchange:
    def __init__(self, service: "Service", record: Record) -> None:
        self._service, self.record = service, record
        self._attempt: Attempt | None = None
        self._transcript: Transcript | None = None
        self._limit: asyncio.Timeout | None = None
        self._paused_at: float | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self._stalled = False

    async def run(
        self,
        body: list[bytes],
        opened: Callable[[], None] = lambda: None,
        write: Callable[[bytes], None] = lambda _: None,
        timeout_s: float | None = None,
    ) -> bytes:
        """Streams whole events to `write`, after one call of `opened`; or returns an unstreamed answer."""
        self._opened, self._write, record = opened, write, self.record
        headers = self._service.began(record)
        try:
            async with asyncio.timeout(timeout_s) as self._limit:
                whole = await self._admit(body, headers, timeout_s)
            record.ending = Ending.COMPLETED
            return whole
        except TimeoutError:
            if self._stalled:
                record.ending, limit = Ending.CLIENT_STALLED, self._service.config.routing.client_timeout
                raise RequestError(record.ending, f"the client has not read for {limit} in all") from None
            record.ending = Ending.DEADLINE
            raise RequestError(record.ending, f"the deadline of {timeout_s:.3g} s has passed") from None
        except RequestError as error:
            record.ending = error.ending
            raise
        except asyncio.CancelledError:
            if self._attempt and self._attempt.relay.done:  # clients hang up as soon as they have read [DONE]
                record.ending = Ending.COMPLETED
            else:
                late = timeout_s is not None and time.monotonic() - record.received_at > timeout_s - 0.05
                record.ending = Ending.DEADLINE if late else Ending.CANCELLED
            raise
        finally:
            self.backpressure(False)
            record.ended_at = time.monotonic()
            self._attempt = self._transcript = self._limit = None
            del self._opened, self._write
            self._service.ended(record)

    async def _admit(self, body: list[bytes], headers: bytes, timeout_s: float | None) -> bytes:
        service, record = self._service, self.record
        key = service.access.authenticate(record.headers)
        record.tenant = service.access.tenant(key, record.headers)
        request, body = await service.admit(body, record.route)
        priority, now = service.access.priority(key, request), time.monotonic()
        record.receive_s = now - record.received_at
        if key:
            service.access.enter(key, request, now)
        try:
            ticket = service.ticket(record, request)
            ticket.priority, ticket.deadline_s = priority, timeout_s or 0
            if ticket.model:
                body = with_model(body, ticket.model)
            if request.continuable:
                self._transcript = Transcript(
                    chat=request.prompt.chat,
                    max_tokens=request.prompt.max_tokens,
                    streams=service.in_progress,
                )
            return await self._serve(request, ticket, body, headers)
        finally:
            if key:
                service.access.leave(key)

    async def _serve(self, request: Admitted, ticket: Ticket, asked: list[bytes], headers: bytes) -> bytes:
        service, record, keep = self._service, self.record, self._transcript
        body, failures = asked, Failures()
        while True:
            relay = Relay(
                stream=request.stream,
                wants_usage=request.wants_usage,
                opened=self._first_token,
                write=self._write,
                choices=request.prompt.choices * record.route.has_choices,
                keep=keep,
                continues=bool(record.first_token_at),
            )
            self._attempt = attempt = Attempt(service, record, ticket, relay, keep)
            try:
                whole = await attempt.run(body, headers)
                service.workers.keeps_failing(record.worker, failed=False)
                return whole
            except (TransportError, RequestError) as error:
                if keep and keep.can_continue() and keep.is_at_cap and relay.salvaged(keep.last_event()):
                    record.summary = relay.summary()
                    return b""
                if not attempt.is_moving:
                    await asyncio.sleep(self._backoff_s(attempt, error, failures))
            if attempt.is_moving and keep:
                ticket = ticket.moved_to(len(service.config.pools) - 1, keep.tokens or 1)
            else:
                ticket = dataclasses.replace(
                    ticket, admitted=True, replica=None, avoid=(*ticket.avoid, record.worker)
                )
            if keep and record.first_token_at:
                body = [keep.continuation(b"".join(asked))]

    def _backoff_s(self, attempt: Attempt, error: TransportError | RequestError, failures: Failures) -> float:
        """Raises what the client is told, unless the request may be tried again."""
        service, record = self._service, self.record
        unsent = isinstance(error, ConnectError)
        if isinstance(error, RequestError):
            if not attempt.sent or error.ending not in (*_DECLINED, Ending.WORKER_FAILED):
                raise error
            final, declined, budget = error, error.ending in _DECLINED, service.error_budget
            elsewhere = service.workers.any_serving(but=(*attempt.ticket.avoid, record.worker))
        else:
            final = RequestError(Ending.WORKER_FAILED, f"a worker in pool {record.pool} failed: {error}")
            declined, budget, elsewhere = unsent, service.crash_budget, True
        is_busy = final.ending is Ending.QUEUE_FULL
        if unsent or (not is_busy and service.workers.keeps_failing(record.worker, failed=True)):
            service.eject(record.worker, str(error) if unsent else "it fails one request after another")
        if record.first_token_at and not (self._transcript and self._transcript.can_continue()):
            raise RequestError(final.ending, f"{final}; an answer of this kind cannot be continued elsewhere")
        backoff_s = (
            failures.backoff_s(declined=declined, budget=None if unsent else budget) if elsewhere else None
        )
        if backoff_s is None:
            final.final = failures.strikes >= MAX_STRIKES
            raise final
        return backoff_s

    def _first_token(self) -> None:
        assert self._attempt is not None
        self._service.queue.prefilled(self._attempt.ticket)
        if self.record.first_token_at is None:
            self.record.first_token_at = time.monotonic()
            self._opened()
        elif self._paused_at and (transport := self._attempt.relay.transport):
            transport.pause_reading()

    def backpressure(self, paused: bool) -> None:
        """Stops reading from the worker while the client is not reading from us."""
        if paused == (self._paused_at is not None) or self._attempt is None:
            return
        relay, now = self._attempt.relay, time.monotonic()
        if self._paused_at is None:
            left_s = self._service.client_timeout_s - self.record.send_s
            self._paused_at, self._stall_timer = (
                now,
                asyncio.get_running_loop().call_later(left_s, self._stall),
            )
        elif self._stall_timer:
            self._stall_timer.cancel()
            self.record.send_s += now - self._paused_at
            self._paused_at = self._stall_timer = None
            relay.reads += math.nan, now
        if relay.transport and not relay.transport.is_closing():
            relay.transport.pause_reading() if paused else relay.transport.resume_reading()

    def _stall(self) -> None:
        if self._limit and not self._limit.expired():
            self._stalled = True
            self._limit.reschedule(0)
