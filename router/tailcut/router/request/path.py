"""A request's path, for both APIs: admit, predict, lease a replica, relay, and try again if need be.

The task that runs `serve` owns the request. Cancelling it gives back the slot and aborts the engine.
"""

import asyncio
import dataclasses
import time
from dataclasses import dataclass

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.admit.access import Access
from tailcut.router.admit.body import Asked, with_model
from tailcut.router.admit.largebody import Admitter
from tailcut.router.admit.targets import check_listed
from tailcut.router.fleet.catalog import Catalog
from tailcut.router.relay.transcript import Transcript
from tailcut.router.request import retry
from tailcut.router.request.attempt import Attempt, Backend
from tailcut.router.request.client import Client
from tailcut.router.request.ending import named_ending
from tailcut.router.request.retry import Budget, Failure, Verdict
from tailcut.router.request.tickets import Tickets
from tailcut.router.schedule.lease import Lease
from tailcut.router.schedule.rebalance import rest_of
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record
from tailcut.router.telemetry.recorder import Recorder


@dataclass
class RequestPath:
    """The parts that every request passes through."""

    config: RouterConfig
    access: Access
    admitter: Admitter
    catalog: Catalog
    tickets: Tickets
    backend: Backend
    budget: Budget
    recorder: Recorder

    async def serve(self, record: Record, body: list[bytes], client: Client) -> bytes:
        """Streams the answer to `client`, or returns an unstreamed one. Raises what the client is told."""
        headers = self.recorder.began(record)
        try:
            async with named_ending(record, client, self.config.routing):
                # Admit.
                key = self.access.authenticate(record.headers)
                record.tenant = self.access.tenant(key, record.headers)
                asked, body = await self.admitter.admit(body, record.route)
                check_listed(asked.model, self.catalog.cards)
                priority = self.access.priority(key, asked)
                record.tier = self.access.tier(key, asked)
                record.receive_s = time.monotonic() - record.received_at
                with self.access.within_limits(key, asked, time.monotonic()):
                    # Predict.
                    ticket = self.tickets.write(record, asked, priority, client.timeout_s or 0)
                    record.repeated_share = self.recorder.repeats.note(ticket.prefix) / ticket.prompt_tokens
                    if ticket.target != self.config.target:
                        body = with_model(body, ticket.target.weights)
                    return await self._answer(ticket, asked, body, headers, record, client)
        finally:
            self.budget.earn()
            self.tickets.learn(record)
            self.recorder.ended(record)

    async def _answer(
        self, ticket: Ticket, asked: Asked, body: list[bytes], headers: bytes, record: Record, client: Client
    ) -> bytes:
        """Makes attempts until one gives the whole answer, or there is to be no other."""
        transcript = self._transcript_for(asked)
        failures: list[Failure] = []
        sent, prompt_tokens = body, ticket.prompt_tokens
        while True:
            attempt = Attempt(self.backend, ticket, asked, record, client, transcript)
            try:
                return await attempt.run(sent, headers)
            except (TransportError, RequestError) as error:
                if attempt.was_refused:
                    raise
                failed = error

            # What the client has not seen is thrown away. What it has seen must be continued.
            has_begun = record.first_token_at is not None
            transcript = transcript if has_begun else self._transcript_for(asked)
            so_far = transcript if transcript and transcript.can_continue() else None
            if so_far and so_far.is_at_cap:
                attempt.finish_at_cap(so_far)
                return b""
            if attempt.was_recalled and ticket.flex and (so_far or not has_begun):
                tokens = prompt_tokens + (so_far.tokens if so_far else 0)
                ticket = dataclasses.replace(ticket, requeued=True, has_begun=has_begun, prompt_tokens=tokens)
            elif attempt.was_recalled and so_far:
                ticket = rest_of(ticket, so_far.tokens or 1, self.config)
            else:
                await self._back_off_or_raise(failed, failures, attempt.lease, bool(so_far) or not has_begun)
                avoid = (*ticket.avoid, attempt.lease.url)
                ticket = dataclasses.replace(ticket, requeued=True, has_begun=has_begun, avoid=avoid)
            if so_far:
                sent = [so_far.continuation(b"".join(body))]

    async def predict(self, record: Record, body: list[bytes]) -> Ticket:
        """The first two steps alone."""
        record.tenant = self.access.tenant(self.access.authenticate(record.headers), record.headers)
        asked, _ = await self.admitter.admit(body, record.route)
        check_listed(asked.model, self.catalog.cards)
        return self.tickets.write(record, asked)

    def _transcript_for(self, asked: Asked) -> Transcript | None:
        if not asked.continuable:
            return None
        prompt = asked.prompt
        return Transcript(chat=prompt.chat, max_tokens=prompt.max_tokens, streams=self.recorder.in_progress)

    async def _back_off_or_raise(
        self, error: TransportError | RequestError, failures: list[Failure], lease: Lease, can_restart: bool
    ) -> None:
        """Counts the failure against the worker, and acts on what `retry.decide` says."""
        failure = Failure.of(error)
        failures.append(failure)
        if failure is Failure.UNREACHABLE:
            self.backend.workers.eject(lease.url, str(error))
        elif failure in retry.WORKERS_FAULT:
            self.backend.workers.request_failed(lease.url)
        verdict = retry.decide(
            failures,
            can_restart=can_restart,
            has_other_worker=self.backend.workers.any_serving(but=(*lease.ticket.avoid, lease.url)),
            in_budget=self.budget.allows(failure),
        )
        if verdict is Verdict.RETRY:
            self.budget.spend(failure)
            await asyncio.sleep(retry.backoff_s(len(failures)))
            return
        if isinstance(error, TransportError):
            error = RequestError(Ending.WORKER_FAILED, f"a worker in pool {lease.pool} failed: {error}")
        if verdict is Verdict.CANNOT_CONTINUE:
            error = RequestError(
                error.ending, f"{error}; an answer of this kind cannot be continued elsewhere"
            )
        error.forbids_retry = verdict is Verdict.HARMFUL
        raise error
