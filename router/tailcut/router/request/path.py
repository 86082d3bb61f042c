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
from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.reply import Relay
from tailcut.router.relay.transcript import Transcript
from tailcut.router.request import retry
from tailcut.router.request.call import call_worker
from tailcut.router.request.client import Client
from tailcut.router.request.ending import error_for, named_ending
from tailcut.router.request.retry import Budget, Failure, Verdict
from tailcut.router.request.tickets import Tickets
from tailcut.router.schedule.lease import Lease, Lessor, State
from tailcut.router.schedule.ledger import Ledger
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
    lessor: Lessor
    ledger: Ledger
    workers: Workers
    watchdog: Watchdog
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
                record.receive_s = time.monotonic() - record.received_at
                with self.access.within_limits(key, asked, time.monotonic()):
                    # Predict.
                    ticket = self.tickets.write(record, asked, priority, client.timeout_s or 0)
                    record.repeated_share = self.recorder.repeats.note(ticket.prefix) / ticket.prompt_tokens
                    if ticket.target != self.config.target:
                        body = with_model(body, ticket.target.weights)
                    transcript = self._transcript_for(asked)
                    failures: list[Failure] = []
                    sent = body
                    while True:
                        # Lease a replica, and relay its reply.
                        lease, relay, decided = self._lease(ticket, record, asked, transcript, client)
                        try:
                            await self._wait_for_replica(lease, decided, record)
                            origin = self.workers.origin(lease.url)
                            answer = await call_worker(
                                origin, self.watchdog, lease, relay, record, sent, headers
                            )
                            self.workers.request_succeeded(lease.url)
                            return answer
                        except (TransportError, RequestError) as error:
                            if lease.state is State.REFUSED:
                                raise
                            failed, recalled = error, lease.state is State.RECALLED
                        finally:
                            if relay.done and record.route.generates:
                                summary = record.summary
                                lease.complete(
                                    summary.output_tokens or 0, record.first_token_at, summary.cached_share
                                )
                            lease.end()

                        # The call failed, and its slot is free. Finish the answer here, give up, or go round
                        # again.
                        so_far = transcript if transcript and transcript.can_continue() else None
                        if so_far and so_far.is_at_cap:
                            relay.write_finish(so_far.last_event())
                            relay.write_ending()
                            record.summary = relay.summary()
                            return b""
                        if so_far and recalled:
                            ticket = rest_of(ticket, so_far.tokens or 1, self.config)
                        else:
                            can_restart = bool(so_far) or not record.first_token_at
                            await self._back_off_or_raise(failed, failures, lease, can_restart)
                            ticket = dataclasses.replace(
                                ticket, requeued=True, avoid=(*ticket.avoid, lease.url)
                            )
                        if so_far:
                            sent = [so_far.continuation(b"".join(body))]
        finally:
            self.budget.earn()
            self.tickets.learn(record)
            self.recorder.ended(record)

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

    def _lease(
        self, ticket: Ticket, record: Record, asked: Asked, transcript: Transcript | None, client: Client
    ) -> tuple[Lease, Relay, asyncio.Event]:
        """A lease, the relay of its reply, and an event that is set when it is granted or refused."""
        decided = asyncio.Event()

        def changed(lease: Lease) -> None:
            decided.set()
            if lease.state is State.RECALLED and relay.transport and transcript and transcript.can_continue():
                relay.transport.abort()

        def first_token() -> None:
            lease.prefilled()
            client.backpressure.reapply()
            if record.first_token_at is None:
                record.first_token_at = time.monotonic()
                client.opened()

        lease = Lease(ticket, self.lessor, self.ledger, time.monotonic, changed)
        relay = Relay(
            stream=asked.stream,
            wants_usage=asked.wants_usage,
            opened=first_token,
            write=client.write,
            choices=asked.prompt.choices if record.route.has_choices else 0,
            transcript=transcript,
            continues=record.first_token_at is not None,
        )
        client.backpressure.follow(relay)
        return lease, relay, decided

    async def _wait_for_replica(self, lease: Lease, decided: asyncio.Event, record: Record) -> None:
        queued_at = time.monotonic()
        try:
            lease.open()
            await decided.wait()
        finally:
            now = time.monotonic()
            record.waited(now - queued_at)
        if lease.state is State.REFUSED:
            raise error_for(lease.refusal, self.config.routing)
        record.sent(lease.url, lease.pool, self.workers.age_s(lease.url, now), now)

    async def _back_off_or_raise(
        self, error: TransportError | RequestError, failures: list[Failure], lease: Lease, can_restart: bool
    ) -> None:
        """Counts the failure against the worker, and acts on what `retry.decide` says."""
        failure = Failure.of(error)
        failures.append(failure)
        if failure is Failure.UNREACHABLE:
            self.workers.eject(lease.url, str(error))
        elif failure in retry.WORKERS_FAULT:
            self.workers.request_failed(lease.url)
        verdict = retry.decide(
            failures,
            can_restart=can_restart,
            has_other_worker=self.workers.any_serving(but=(*lease.ticket.avoid, lease.url)),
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
