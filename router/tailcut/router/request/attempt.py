"""One try at an answer: a lease, and a call to its replica under the watchdog. A hand-off makes two calls.

Cancelling `run` frees the slot and closes the connection, which ends the answer in the engine.
"""

import asyncio
import functools
import time
from dataclasses import dataclass
from enum import Enum, auto

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.spec.router import Routing
from tailcut.router.admit.body import Asked
from tailcut.router.fleet.aborts import AbortCheck
from tailcut.router.fleet.failures import Failures
from tailcut.router.fleet.kvlease import KvLease
from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.chunks import Chunks
from tailcut.router.relay.events import Events
from tailcut.router.relay.hold import Hold
from tailcut.router.relay.reply import Relay
from tailcut.router.relay.seam import Seam
from tailcut.router.relay.transcript import Transcript
from tailcut.router.request.calls import Calls
from tailcut.router.request.client import Client
from tailcut.router.request.continuing import Continuing
from tailcut.router.request.ending import error_for
from tailcut.router.request.handoff import HandOff, HandOffs
from tailcut.router.request.legs import Kept
from tailcut.router.request.phrasing import Phrasing
from tailcut.router.schedule.lease import Lease, Lessor, State
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.router.schedule.ticket import Answer, FirstLeg, Ticket
from tailcut.router.telemetry.record import Record

_SECOND_GRANT_S = 2.0
"""A leader grants a second leg at once. If it has not in this time, the answer stays where its prompt is."""


@dataclass(frozen=True)
class Backend:
    """What every attempt uses."""

    routing: Routing
    lessor: Lessor
    ledger: Ledger
    workers: Workers
    watchdog: Watchdog
    failures: Failures
    continuing: Continuing
    hand_offs: HandOffs


class Stop(Enum):
    """Why an attempt raised, where that was no failure of its worker."""

    REFUSED = auto()
    RECALLED = auto()
    MISPLACED = auto()
    """The router that leads granted a worker which this one does not use."""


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
    """It continues `transcript` if the client already has a part of the answer."""

    def __init__(
        self,
        backend: Backend,
        ticket: Ticket,
        asked: Asked,
        record: Record,
        client: Client,
        transcript: Transcript | None,
        headers: bytes,
    ) -> None:
        self._backend = backend
        self._asked = asked
        self._record = record
        self._client = client
        self._transcript = transcript
        self._continued = transcript if record.first_token_at else None
        self._decided = asyncio.Event()
        self.calls = Calls(backend.workers, backend.watchdog, record.route.path, headers)
        self.stop: Stop | None = None
        self.lease = Lease(ticket, backend.lessor, backend.ledger, time.monotonic, self._lease_changed)
        self._hold = None
        if ticket.flex and not self._continued:
            self._hold = Hold(transcript, functools.partial(_open_client, record, client), client.write)

    async def run(self, body: list[bytes]) -> bytes:
        """Streams the answer to the client, or returns an unstreamed one."""
        lease, record = self.lease, self._record
        try:
            await self._wait_for_replica()
            if lease.state is State.FIRST_LEG:
                return await self._in_two_legs(body)
            body = self._phrasing.request(body)
            if self._transcript and (self._continued or lease.ticket.flex):
                body = await self._ready_to_continue(self._transcript, body)
            if self._continued and self._continued.is_at_cap:
                self.finish_at_cap(self._continued)
                return b""
            return await self._call(body)
        finally:
            record.call_s = self.calls.latest_s
            if record.is_whole and record.route.generates:
                summary = record.summary
                transfer_s = summary.engine_wait_s if lease.first_leg_url else None
                cached_share = None if record.is_rank_unknown else summary.cached_share
                learned = Answer(summary.output_tokens or 0, cached_share, record.reads, transfer_s)
                lease.complete(learned, record.first_token_at, summary.engine_wait_s)
            lease.end()

    def finish_at_cap(self, transcript: Transcript) -> None:
        """Ends an answer that broke off with all its tokens given."""
        relay = self._relay(None)
        relay.write_last_events(Seam(transcript).finish("length"))
        self._record.take_reply(relay)

    async def _wait_for_replica(self) -> None:
        lease, workers, queued_at = self.lease, self._backend.workers, time.monotonic()
        try:
            lease.open()
            await self._decided.wait()
        finally:
            now = time.monotonic()
            self._record.waited(now - queued_at)
        if self.stop is Stop.REFUSED:
            raise error_for(lease.refusal, self._backend.routing, flex=lease.ticket.flex)
        self._phrase_for_replica()
        self._record.sent(lease.url, lease.pool, workers.age_s(lease.url, now), now)
        self._record.prefill_rank = lease.rank

    def _phrase_for_replica(self) -> None:
        lease = self.lease
        self._phrasing = Phrasing(self._backend.workers, lease.url, lease.ticket, self._asked, self._record)
        if not (self.stop or self._phrasing.is_served):
            self.stop = Stop.MISPLACED
        if self.stop:
            raise TransportError("it was not sent")

    async def _in_two_legs(self, body: list[bytes]) -> bytes:
        with HandOff(self._backend.hand_offs, self.lease, self._record) as hand_off:
            kept = await hand_off.first_leg(self.calls, self._phrasing.request(body))
            await self._wait_for_second_replica(kept)
            body = hand_off.second_leg_body(kept, self._phrasing.request(body))
            return await self._call(body, hand_off.kv_lease)

    async def _wait_for_second_replica(self, kept: Kept) -> None:
        lease = self.lease
        self._decided.clear()
        lease.hand_off(FirstLeg(kept.summary.cached_share, kept.is_usable), kept.summary.engine_wait_s)
        if not self._decided.is_set():  # another router leads
            try:
                async with asyncio.timeout(_SECOND_GRANT_S):
                    await self._decided.wait()
            except TimeoutError:
                lease.stay()
        self._record.worker, self._record.pool = lease.url, lease.pool
        self._phrase_for_replica()

    async def _ready_to_continue(self, transcript: Transcript, body: list[bytes]) -> list[bytes]:
        """For an answer that is being continued, or that may be recalled. Returns the body to send."""
        continuing, lease = self._backend.continuing, self.lease
        needs_template = transcript.chat and (transcript.text_to_send or not self._continued)
        continues = not needs_template or await continuing.model_continues(
            lease.url, lease.ticket.target.base
        )
        if continues is None and self._continued:
            raise RequestError(
                Ending.UNAVAILABLE, "a worker failed, and the next could not take its answer on"
            )
        if not continues:
            transcript.is_faithful = False
            if self._continued:
                self.stop = Stop.REFUSED
                message = "a worker failed, and an answer of this model cannot be continued elsewhere"
                raise RequestError(Ending.WORKER_FAILED, message)
        if self._continued:
            body = await continuing.rest_of(lease.url, self._record.route.path, transcript, b"".join(body))
        if self.stop:
            raise TransportError("it was recalled before it was sent")
        return body

    def _relay(self, seam: Seam | None) -> Relay:
        asked, record, client = self._asked, self._record, self._client
        stream: Chunks | Events | None = None
        if asked.stream and record.route.has_choices:
            choices = asked.prompt.choices
            stream = Chunks(choices, wants_usage=asked.wants_usage, hides_usage=asked.hides_usage, seam=seam)
        elif asked.stream:
            stream = Events(asked.prompt.choices, are_named=record.route.events == "named")
        opened = functools.partial(_first_token, self.lease, record, client, bool(self._hold))
        write = self._phrasing.streamed(self._hold.write if self._hold else client.write)
        return Relay(
            stream,
            opened,
            write,
            self._transcript,
            choices=asked.prompt.choices,
            is_generated=record.route.generates,
        )

    async def _call(self, body: list[bytes], kv_lease: KvLease | None = None) -> bytes:
        """Whatever happens, the record gets what is known of the reply."""
        relay = self._relay(Seam(self._continued) if self._continued else None)
        self._client.backpressure.follow(relay)
        abort_check = self._abort_check()
        try:
            await self.calls.make(self.lease, body, relay, kv_lease)
            if abort_check and await abort_check.was_aborted():
                raise TransportError("the engine gave the answer up as it went away")
            answer = relay.result()
        finally:
            self._record.take_reply(relay)
        if self._hold:
            self._hold.release()
        return self._phrasing.unstreamed(answer)

    def _abort_check(self) -> AbortCheck | None:
        workers, url = self._backend.workers, self.lease.url
        is_needed = self._record.route.may_hide_an_abort and workers.dialect_at(url).hides_aborts
        return AbortCheck(workers.known[url]) if is_needed and url in workers.known else None

    def _lease_changed(self, lease: Lease) -> None:
        self._decided.set()
        if lease.state is State.REFUSED:
            self.stop = Stop.REFUSED
        elif lease.state is State.RECALLED and self._can_leave_off():
            self.stop = Stop.RECALLED
            self.calls.give_up()

    def _can_leave_off(self) -> bool:
        if self._record.first_token_at is None:
            return True
        return bool(self._transcript and self._transcript.can_continue())
