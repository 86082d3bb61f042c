"""One request from its prediction to its ending. Both APIs come through here.

An exchange owns its ticket and its worker connection, and gives both back in `finally`, so that cancelling
the task that runs it frees the slot and aborts the engine.
"""

import asyncio
import dataclasses
import os
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import ConnectError, TransportError
from tailcut.router.admit import Admitted
from tailcut.router.predict.model import Prediction
from tailcut.router.relay import Relay, Summary
from tailcut.router.ticket import Ticket
from tailcut.router.transcript import Transcript

if TYPE_CHECKING:
    from tailcut.router.service import Service

MAX_ATTEMPTS = 3
_ASSUMED_PREFILL_TOKENS_PER_S = 80_000
"""For an answer that is not streamed. On the fast side, so that no engine is left idle on a guess."""
_safe_id = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII).fullmatch


def request_id(given: str) -> str:
    """The caller's id if it is fit for a header and a log, otherwise a new one."""
    return given if _safe_id(given) else os.urandom(12).hex()


class Exchange:
    def __init__(self, service: "Service", identity: str, api: str) -> None:
        self._service = service
        self.id = identity
        self.api = api
        self.received_at = time.monotonic()
        self.request: Admitted | None = None
        self.prediction: Prediction | None = None
        self.home = self.pool = self.worker = ""
        self.ending = Ending.INTERNAL
        self.summary = Summary()
        self.predict_s = self.queue_s = 0.0
        self.dispatched_at: float | None = None
        self.first_token_at: float | None = None
        self.ended_at: float | None = None
        self._relay: Relay | None = None
        self._transcript: Transcript | None = None
        self._moving = self._paused = False

    async def run(
        self,
        body: list[bytes],
        *,
        chat: bool,
        opened: Callable[[], None],
        write: Callable[[bytes], None],
        timeout_s: float | None = None,
    ) -> bytes:
        """Streams whole events to `write`, after one call of `opened`; or returns an unstreamed answer."""
        self._opened, self._write = opened, write
        try:
            async with asyncio.timeout(timeout_s):
                whole = await self._serve(body, chat)
            self.ending = Ending.COMPLETED
            return whole
        except TimeoutError:
            self.ending = Ending.DEADLINE
            raise RequestError(self.ending, f"the deadline of {timeout_s:.3g} s has passed") from None
        except RequestError as error:
            self.ending = error.ending
            raise
        except asyncio.CancelledError:
            if self._relay and self._relay.done:  # clients hang up as soon as they have read [DONE]
                self.ending = Ending.COMPLETED
            else:
                late = timeout_s is not None and time.monotonic() - self.received_at > timeout_s - 0.05
                self.ending = Ending.DEADLINE if late else Ending.CANCELLED
            raise
        finally:
            self.ended_at, self._relay = time.monotonic(), None
            del self._opened, self._write
            self._service.ended(self)

    async def _serve(self, body: list[bytes], chat: bool) -> bytes:
        service = self._service
        request, body = await service.admit(body, chat=chat)
        self.request, prompt = request, request.prompt
        before = time.monotonic()
        self.prediction = prediction = service.predictor.predict(prompt)
        now = time.monotonic()
        self.predict_s = now - before
        self._ticket = Ticket(
            arrival=now,
            home=service.config.home(prediction.tokens),
            predicted=prediction.tokens,
            p90=prediction.p90,
            prompt_tokens=prompt.tokens,
            priority=request.priority,
            width=prompt.choices,
            max_tokens=prompt.max_tokens or 0,
            prefix=prompt.prefix,
            zone=service.zone,
            movable=request.continuable and service.config.routing.rebalance,
        )
        self.home = service.config.pools[self._ticket.home].name
        self._transcript = Transcript() if self._ticket.movable else None
        while True:
            try:
                return await self._attempt(request, body)
            except TransportError as error:
                if self._moving and self._transcript:
                    self._moving = False
                    body = [self._transcript.continuation(b"".join(body), chat=chat)]
                    self._ticket = self._ticket.moved_to(
                        len(service.config.pools) - 1, self.output_tokens or 1
                    )
                    continue
                avoid = (*self._ticket.avoid, self.worker)
                unsent = isinstance(error, ConnectError)
                if unsent:
                    service.workers.unreachable(self.worker)
                if not unsent or len(avoid) >= MAX_ATTEMPTS or not service.workers.any_serving(but=avoid):
                    message = f"a worker in pool {self.pool} failed: {error}"
                    raise RequestError(Ending.WORKER_FAILED, message) from None
                self._again(avoid=avoid)

    def _again(self, **changes: object) -> None:
        self._ticket = dataclasses.replace(self._ticket, admitted=True, replica=None, **changes)  # type: ignore[arg-type]

    async def _attempt(self, request: Admitted, body: list[bytes]) -> bytes:
        service, ticket, tokens = self._service, self._ticket, 0
        self._grant: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        queued_at, refused = time.monotonic(), False
        service.ledger.queued(ticket, queued_at)
        try:
            service.dispatcher.submit(ticket, self)
            try:
                refused = not (self._grant.result() if self._grant.done() else await self._wait())
            finally:
                now = time.monotonic()
                self.queue_s += now - queued_at
            if refused:
                limit = service.config.routing.max_queue
                raise RequestError(Ending.QUEUE_FULL, f"the queue is full ({limit} waiting)", retry_after_s=1)
            service.ledger.started(ticket, now)
            self.dispatched_at = self.dispatched_at or now
            return await self._relay_from_worker(request, body)
        finally:
            now = time.monotonic()
            if self._relay and self._relay.done:
                tokens = self.output_tokens or 0
                service.ledger.completed(ticket, now, self.first_token_at, tokens)
            service.ledger.refused(ticket) if refused else service.ledger.stopped(ticket, now)
            service.dispatcher.finish(ticket, 0 if ticket.moved else tokens)

    async def _wait(self) -> bool:
        try:
            async with asyncio.timeout(self._service.queue_timeout_s):
                return await self._grant
        except TimeoutError:
            message = f"no worker was free within {self._service.config.routing.queue_timeout}"
            raise RequestError(Ending.UNAVAILABLE, message, retry_after_s=5) from None

    async def _relay_from_worker(self, request: Admitted, body: list[bytes]) -> bytes:
        ticket, service = self._ticket, self._service
        self._relay = relay = Relay(
            stream=request.stream,
            wants_usage=request.wants_usage,
            opened=self._first_token,
            write=self._write,
            keep=None if ticket.moved else self._transcript,
            continues=self._transcript if ticket.moved else None,
        )
        timer = None
        if not request.stream:
            prefill_s = ticket.prompt_tokens / _ASSUMED_PREFILL_TOKENS_PER_S
            timer = asyncio.get_running_loop().call_later(
                prefill_s + 0.02, service.dispatcher.prefilled, ticket
            )
        try:
            path = b"/v1/chat/completions" if request.prompt.chat else b"/v1/completions"
            await service.workers.origin(self.worker).request(path, relay, body)
            return relay.result()
        except TransportError:
            if relay.done:
                return b""
            raise
        finally:
            relay.transport = None  # it may be another request's by now
            self.summary = relay.summary()
            if timer:
                timer.cancel()

    def _first_token(self) -> None:
        self._service.dispatcher.prefilled(self._ticket)
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
            self._opened()
        elif self._paused:
            self.backpressure(True)

    def backpressure(self, paused: bool) -> None:
        """Stops reading from the worker while the client is not reading from us."""
        self._paused = paused
        if self._relay and (transport := self._relay.transport) and not transport.is_closing():
            transport.pause_reading() if paused else transport.resume_reading()

    def granted(self, url: str, pool: int) -> None:
        if not self._grant.done():
            self.worker, self.pool = url, self._service.config.pools[pool].name
            self._grant.set_result(True)

    def refused(self) -> None:
        if not self._grant.done():
            self._grant.set_result(False)

    def asked_to_move(self) -> None:
        relay, transcript = self._relay, self._transcript
        if relay and relay.transport and transcript and transcript.can_continue(self._ticket.max_tokens):
            self._moving = True
            relay.transport.abort()

    @property
    def output_tokens(self) -> int | None:
        return self.summary.usage.completion_tokens if self.summary.usage else None

    def timings_ms(self) -> dict[str, float]:
        """The stages that are known so far."""
        stages = {"predict": self.predict_s, "queue": self.queue_s}
        metrics = self.summary.metrics
        first_token_at = self.first_token_at
        if not first_token_at and self.ended_at and metrics and metrics.generation_time_ms is not None:
            first_token_at = self.ended_at - metrics.generation_time_ms / 1000
        if first_token_at and self.dispatched_at:
            stages["prefill"] = max(0, first_token_at - self.dispatched_at)
        if self.ended_at:
            if first_token_at:
                stages["decode"] = self.ended_at - first_token_at
            stages["total"] = self.ended_at - self.received_at
        if metrics and metrics.queue_time_ms is not None:
            stages["engine_queue"] = metrics.queue_time_ms / 1000
        return {name: round(value * 1000, 3) for name, value in stages.items()}
