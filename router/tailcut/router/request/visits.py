"""Takes an admitted request to a revision of its service, and to the other if that cannot answer."""

from dataclasses import dataclass, field

from tailcut.core.endings import Ending, RequestError
from tailcut.core.prompt import Prefix
from tailcut.core.timeline import Timeline
from tailcut.router.admit.body import Asked
from tailcut.router.request.answering import Answering
from tailcut.router.request.client import Client
from tailcut.router.request.ending import TurnedBackError
from tailcut.router.request.service import Revision, Service
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.metering import Metered
from tailcut.router.telemetry.punctuality import is_on_time
from tailcut.router.telemetry.record import Record

_NO_FAULT = (Ending.QUEUE_FULL, Ending.SHED)
"""A newcomer that is full has not failed."""


@dataclass(slots=True)
class Visits:
    """An answer that has begun stays in its revision, so it is never continued on other weights."""

    service: Service
    asked: Asked
    record: Record
    client: Client
    priority: int
    streams: int
    """How many requests the router has in progress."""
    _latest: tuple[Revision, Ticket] | None = None
    _failed: list[Revision] = field(default_factory=list)

    def first_ticket(self) -> Ticket:
        """Chooses a revision, and predicts. Call it before `run`."""
        service, revision = self.service, self._chosen()
        ticket = self._ticket(revision)
        would_wait = len(service.revisions) > 1 and not revision.can_run(ticket)
        if would_wait and (other := service.other_for(revision, ticket)):
            return self._ticket(other, ticket.prefix)
        return ticket

    def tokens_to_charge(self) -> int:
        """For each choice. A client's hint can raise that, but not lower it. Call it after `first_ticket`."""
        assert self._latest is not None
        revision, ticket = self._latest
        if self.record.prediction and self.record.prediction.by is None:
            return max(ticket.predicted, revision.tickets.without_hint(self.record, self.asked))
        return ticket.predicted

    async def run(self, body: list[bytes], headers: bytes) -> bytes:
        """Streams the answer to the client, or returns an unstreamed one."""
        assert self._latest is not None
        revision, ticket = self._latest
        while True:
            try:
                return await self._answer(revision, ticket, body, headers)
            except RequestError as error:
                if self.record.first_token_at is not None:
                    raise
                revision = self._next(revision, ticket, error)
                ticket = self._ticket(revision, ticket.prefix)

    def _chosen(self) -> Revision:
        return self.service.choose(self.record.model, self.record.headers, self.asked.prompt.opening)

    def _next(self, revision: Revision, ticket: Ticket, error: RequestError) -> Revision:
        """Raises `error` if there is none."""
        service = self.service
        if isinstance(error, TurnedBackError):
            if revision not in service.revisions or ticket.may_go_back:
                return self._chosen()
            return service.other_for(revision, ticket) or self._chosen()
        is_first_failure = service.is_on_trial(revision) and revision not in self._failed
        if not (is_first_failure and (stable := service.other_for(revision, ticket))):
            raise error
        if error.ending not in _NO_FAULT:
            self._failed.append(revision)
        return stable

    def _ticket(self, revision: Revision, prefix: Prefix | None = None) -> Ticket:
        record = self.record
        record.revision = revision.name
        record.prompt_usage = None  # it was counted on other workers
        record.named = self.service.target_in(revision, record.model) or revision.config.target
        self.asked.continuable &= revision.config.routing.continue_answers
        ticket = revision.tickets.write(record, self.asked, self.priority, self.client.timeout_s or 0, prefix)
        self._latest = revision, ticket
        return ticket

    async def _answer(self, revision: Revision, ticket: Ticket, body: list[bytes], headers: bytes) -> bytes:
        asked, record, target = self.asked, self.record, ticket.target
        repeated_tokens, record.repeats = revision.repeats.note(ticket.prefix, record.id)
        record.repeated_share = repeated_tokens / ticket.prompt_tokens
        if target.adapter and (problem := revision.backend.workers.adapter_problem(target)):
            message = f"the adapter {target.adapter} could not be loaded: {problem}"
            raise RequestError(Ending.UNAVAILABLE, message, retry_after_s=30)
        revision.in_progress += 1
        try:
            if not record.route.needs_gpu and (
                answer := await revision.cpu_work.answer(ticket, asked, record, body, headers)
            ):
                return answer
            if asked.stream:
                self.client.streams()
            answering = Answering(
                revision.config, revision.backend, revision.budget, asked, record, self.client, self.streams
            )
            return await answering.run(ticket, body, headers)
        finally:
            revision.in_progress -= 1

    def close(self, timeline: Timeline) -> tuple[Metered, bool | None]:
        """Call it once the request has its ending. Returns what it used, and whether it was on time."""
        if self._latest is None:
            return Metered(), None
        record, (revision, ticket) = self.record, self._latest
        if record.ending is not Ending.RATE_LIMITED:
            revision.budget.earn()
        revision.tickets.learn(record)
        revision.overview.outcomes.ended(timeline)
        # What fails on both revisions is the request's own fault.
        for failed in self._failed if record.ending is Ending.COMPLETED else ():
            failed.overview.outcomes.failed()
        on_time = None
        if record.route.needs_gpu and not ticket.flex:
            on_time = is_on_time(timeline, record.ending, record.goal or self.service.goal)
        if on_time is not None and record.is_keyed:
            revision.overview.punctuality.count(record.tenant, on_time=on_time)
        return revision.metering.measure(record, ticket, timeline.prefill_pool), on_time
