"""One try at an answer: a lease, and a call to its replica under the watchdog.

Cancelling `run` frees the slot and closes the connection, which ends the answer in the engine.
"""

import asyncio
import functools
import time
from dataclasses import dataclass

from tailcut.core.endings import RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.spec.service import Routing
from tailcut.router.admit.body import Asked
from tailcut.router.fleet.watchdog import Watch, Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.hold import Hold
from tailcut.router.relay.reply import Relay
from tailcut.router.relay.transcript import Transcript
from tailcut.router.request.client import Client
from tailcut.router.request.ending import error_for
from tailcut.router.schedule.lease import Lease, Lessor, State
from tailcut.router.schedule.ledger import Ledger
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record


@dataclass(frozen=True)
class Backend:
    """What every attempt uses."""

    routing: Routing
    lessor: Lessor
    ledger: Ledger
    workers: Workers
    watchdog: Watchdog


def _open_client(record: Record, client: Client) -> None:
    record.first_token_at = time.monotonic()
    client.opened()


def _first_token(lease: Lease, record: Record, client: Client, is_held: bool) -> None:
    """Not a method: a relay that referred to its attempt would keep both until a garbage collection."""
    lease.prefilled()
    client.backpressure.reapply()
    if record.first_token_at is None and not is_held:
        _open_client(record, client)


class Attempt:
    """After `run` has raised, `was_refused` and `was_recalled` say whether that was the scheduler's doing."""

    def __init__(
        self,
        backend: Backend,
        ticket: Ticket,
        asked: Asked,
        record: Record,
        client: Client,
        transcript: Transcript | None,
    ) -> None:
        self._backend = backend
        self._record = record
        self._transcript = transcript
        self._decided = asyncio.Event()
        self._patience: asyncio.Timeout | None = None
        """Set while a call runs."""
        self.was_refused = False
        self.was_recalled = False
        self.lease = Lease(ticket, backend.lessor, backend.ledger, time.monotonic, self._lease_changed)
        continues = record.first_token_at is not None
        self._hold = None
        if ticket.flex and not continues:
            self._hold = Hold(transcript, functools.partial(_open_client, record, client), client.write)
        self._relay = Relay(
            stream=asked.stream,
            wants_usage=asked.wants_usage,
            opened=functools.partial(_first_token, self.lease, record, client, bool(self._hold)),
            write=self._hold.write if self._hold else client.write,
            choices=asked.prompt.choices if record.route.has_choices else 0,
            transcript=transcript,
            continues=continues,
        )
        client.backpressure.follow(self._relay)

    async def run(self, body: list[bytes], headers: bytes) -> bytes:
        """Streams the answer to the client, or returns an unstreamed one."""
        lease, record = self.lease, self._record
        try:
            await self._wait_for_replica()
            answer = await self._call(body, headers)
            self._backend.workers.request_succeeded(lease.url)
            if self._hold:
                self._hold.release()
            return answer
        finally:
            if self._relay.done and record.route.generates:
                summary = record.summary
                tokens = summary.output_tokens or 0
                lease.complete(tokens, record.first_token_at, summary.cached_share, summary.engine_wait_s)
            lease.end()

    def finish_at_cap(self, transcript: Transcript) -> None:
        """Ends an answer that broke off with all its tokens given."""
        self._relay.write_finish(transcript.last_event())
        self._relay.write_ending()
        self._record.summary = self._relay.summary()

    async def _wait_for_replica(self) -> None:
        lease, queued_at = self.lease, time.monotonic()
        try:
            lease.open()
            await self._decided.wait()
        finally:
            now = time.monotonic()
            self._record.waited(now - queued_at)
        if self.was_refused:
            raise error_for(lease.refusal, self._backend.routing, flex=lease.ticket.flex)
        if self.was_recalled:
            raise TransportError("it was recalled before it was sent")
        self._record.sent(lease.url, lease.pool, self._backend.workers.age_s(lease.url, now), now)

    async def _call(self, body: list[bytes], headers: bytes) -> bytes:
        """Whatever happens, the record gets what is known of the reply."""
        url, relay, watchdog = self.lease.url, self._relay, self._backend.watchdog
        watch = Watch(relay, self.lease.ticket, self._give_up)
        watchdog.watch(url, watch)
        try:
            try:
                async with asyncio.timeout(None) as self._patience:
                    origin = self._backend.workers.origin(url)
                    await origin.request(self._record.route.path, relay, body, headers)
            except TimeoutError:
                raise TransportError("it has hung") from None
            return relay.result()
        except (TransportError, RequestError):
            if not relay.has_every_finish:
                raise
            relay.write_ending()
            return b""
        finally:
            self._patience = None
            watchdog.forget(url, watch)
            relay.transport = None  # it may be another request's by now
            self._record.take_reply(relay)

    def _give_up(self) -> None:
        if self._patience and not self._patience.expired():
            self._patience.reschedule(0)

    def _lease_changed(self, lease: Lease) -> None:
        self._decided.set()
        self.was_refused = lease.state is State.REFUSED
        if lease.state is State.RECALLED and self._can_leave_off():
            self.was_recalled = True
            self._give_up()

    def _can_leave_off(self) -> bool:
        if self._record.first_token_at is None:
            return True
        return bool(self._transcript and self._transcript.can_continue())
