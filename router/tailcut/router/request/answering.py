"""Makes attempts at one request until one gives the whole answer, or there is to be no other."""

import asyncio
import dataclasses
import time

from msgspec.structs import replace

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import NoDescriptorError, TransportError
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.section import seconds
from tailcut.router.admit.body import Asked
from tailcut.router.relay.errors import SHUTTING_DOWN
from tailcut.router.relay.transcript import Transcript
from tailcut.router.request import retry
from tailcut.router.request.attempt import Attempt, Backend, Stop
from tailcut.router.request.client import Client
from tailcut.router.request.ending import TurnedBackError, error_for
from tailcut.router.request.handoff import LapsedKvError, NotSeparableError
from tailcut.router.request.retry import Budget, Failure, Verdict
from tailcut.router.request.unlike import Unlike
from tailcut.router.schedule.lease import Lease
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record

_WHEN_ALL_ARE_MISPLACED_S = 0.25


@dataclasses.dataclass(slots=True)
class Answering:
    """What the client has not seen is thrown away. What it has seen must be continued."""

    config: RouterConfig
    backend: Backend
    budget: Budget
    asked: Asked
    record: Record
    client: Client
    streams: int
    """How many requests the router has in progress."""
    failures: list[tuple[str, Failure]] = dataclasses.field(default_factory=list)
    """Each with its worker."""

    async def run(self, ticket: Ticket, body: list[bytes], headers: bytes) -> bytes:
        """Streams the answer to the client, or returns an unstreamed one."""
        transcript, prompt_tokens = self._new_transcript(), ticket.prompt_tokens
        unlike = Unlike(self.config, self.backend.workers)
        if ticket.may_hand_off and self.backend.hand_offs.are_paused:
            ticket = replace(ticket, may_hand_off=False)
        while True:
            attempt = Attempt(self.backend, ticket, self.asked, self.record, self.client, transcript, headers)
            try:
                answer = await attempt.run(body)
            except (TransportError, RequestError) as error:
                if attempt.stop is Stop.REFUSED:
                    raise
                failed = error
            else:
                summary, is_streamed = self.record.summary, self.asked.stream
                if again := unlike.after_answer(ticket, attempt.lease.url, summary, is_streamed=is_streamed):
                    ticket, self.record.is_whole = replace(again, may_hand_off=False), False
                    continue
                self._judge_workers(attempt.lease.url)
                return answer

            has_begun = self.record.first_token_at is not None
            transcript = transcript if has_begun else self._new_transcript()
            so_far = transcript if transcript and transcript.can_continue() else None
            if so_far and so_far.is_at_cap and not self.asked.has_stops:
                attempt.finish_at_cap(so_far)
                return b""
            ticket = replace(ticket, requeued=True, has_begun=has_begun, may_hand_off=False)
            if attempt.stop is Stop.MISPLACED:
                ticket = await self._elsewhere(ticket, attempt.lease.url)
            elif isinstance(failed, LapsedKvError):
                ticket = replace(ticket, avoid=(*ticket.avoid, attempt.lease.url))
            elif attempt.stop is Stop.RECALLED and ticket.flex and (so_far or not has_begun):
                with_answer = prompt_tokens + (so_far.tokens if so_far else 0)
                lost_s = 0 if with_answer > ticket.prompt_tokens else ticket.lost_s + attempt.calls.latest_s
                ticket = replace(ticket, prompt_tokens=with_answer, lost_s=lost_s)
            elif not has_begun and (attempt.stop is Stop.RECALLED or isinstance(failed, NotSeparableError)):
                pass  # its hand-off has stalled or was turned down, so it is served whole
            elif not has_begun and (again := unlike.after_refusal(ticket, attempt.lease.url, failed)):
                ticket = again
            else:
                # A request is sent to a worker that it avoids only when none else is left. Start anew.
                url = attempt.lease.url
                ticket = replace(ticket, avoid=(url,) if url in ticket.avoid else (*ticket.avoid, url))
                can_restart = bool(so_far) or not has_begun
                await self._back_off_or_raise(failed, attempt.lease, ticket.avoid, can_restart=can_restart)
            if ticket.may_go_back and not self.backend.workers.one_serving(ticket.target):
                raise TurnedBackError

    def _new_transcript(self) -> Transcript | None:
        if not self.asked.continuable:
            return None
        return Transcript(
            chat=self.asked.prompt.chat, max_tokens=self.asked.prompt.max_tokens, streams=self.streams
        )

    def _judge_workers(self, answered_by: str) -> None:
        """Since one worker could answer it, its earlier failures were not the request's own."""
        self.backend.failures.answered(answered_by)
        for url, failure in self.failures:
            if failure in retry.WORKERS_DOING and url != answered_by:
                self.backend.failures.was_at_fault(url, declined=failure in retry.DECLINES)

    async def _elsewhere(self, ticket: Ticket, url: str) -> Ticket:
        """That costs no worker anything, so it is no failure. The routers should soon agree again."""
        if time.monotonic() - ticket.arrival > seconds(self.config.routing.queue_timeout):
            raise error_for(Refusal.TIMED_OUT, self.config.routing, flex=False)
        if url in ticket.avoid or not self.backend.workers.any_serving(but=ticket.avoid):
            await asyncio.sleep(_WHEN_ALL_ARE_MISPLACED_S)
        avoided = {*ticket.avoid, url}
        return replace(ticket, avoid=tuple(sorted(avoided)))

    async def _back_off_or_raise(
        self,
        error: TransportError | RequestError,
        lease: Lease,
        avoided: tuple[str, ...],
        *,
        can_restart: bool,
    ) -> None:
        """Notes the failure, and acts on what `retry.decide` says."""
        failure, workers = Failure.of(error), self.backend.workers
        self.failures.append((lease.url, failure))
        if str(error) == SHUTTING_DOWN and lease.url in workers.known:
            workers.known[lease.url].said_leaving_at = time.monotonic()
        if failure is Failure.UNREACHABLE:
            workers.eject(lease.url, str(error))
        elif not isinstance(error, NoDescriptorError):  # a 404 for every request is no bad request
            self.backend.failures.failed(lease.url)
        is_free = self.backend.failures.stands_out(lease.url)
        verdict = retry.decide(
            [failure for _, failure in self.failures],
            can_restart=can_restart,
            has_other_worker=workers.any_serving(but=avoided),
            in_budget=is_free or self.budget.allows(failure),
        )
        if verdict is Verdict.RETRY:
            if not is_free:
                self.budget.spend(failure)
            await asyncio.sleep(retry.backoff_s(len(self.failures)))
            return
        if isinstance(error, TransportError):
            error = RequestError(Ending.WORKER_FAILED, f"a worker in pool {lease.pool} failed: {error}")
        if verdict is Verdict.CANNOT_CONTINUE:
            error = RequestError(
                error.ending, f"{error}; an answer of this kind cannot be continued elsewhere"
            )
        error.forbids_retry = verdict is Verdict.HARMFUL
        raise error
