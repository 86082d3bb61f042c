"""A request's path, for both APIs: admit, predict, lease a replica, relay, and try again if need be.

The task that runs `serve` owns the request. Cancelling it gives back the slot and aborts the engine.
"""

import time
from dataclasses import dataclass

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.admit.access import Access
from tailcut.router.admit.bodies import Bodies
from tailcut.router.admit.body import Asked, with_field
from tailcut.router.admit.largebody import Admitter, Shape
from tailcut.router.admit.routes import CHAT, COMPLETIONS
from tailcut.router.admit.targets import check_listed
from tailcut.router.fleet.catalog import Catalog
from tailcut.router.request.answering import Answering
from tailcut.router.request.attempt import Backend
from tailcut.router.request.client import Client
from tailcut.router.request.cpuwork import CpuWork
from tailcut.router.request.ending import named_ending
from tailcut.router.request.headers import for_worker
from tailcut.router.request.retry import Budget
from tailcut.router.request.tickets import Tickets
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record
from tailcut.router.telemetry.recorder import Recorder


@dataclass
class RequestPath:
    """The parts that every request passes through."""

    config: RouterConfig
    access: Access
    bodies: Bodies
    admitter: Admitter
    catalog: Catalog
    tickets: Tickets
    backend: Backend
    cpu_work: CpuWork
    budget: Budget
    recorder: Recorder

    async def serve(self, record: Record, body: list[bytes], shape: Shape, client: Client) -> bytes:
        """Streams the answer to `client`, or returns an unstreamed one. Raises what the client is told."""
        trace_headers = self.recorder.began(record)
        try:
            async with named_ending(record, client, self.config.routing):
                # Admit.
                key = self.access.authenticate(record.headers)
                record.tenant = self.access.tenant(key, record.headers)
                asked = await self._read(record, body, shape)
                priority = self.access.priority(key, asked, record.headers)
                record.tier = self.access.tier(key, asked)
                record.receive_s = time.monotonic() - record.received_at
                with self.access.within_limits(key, asked, time.monotonic()):
                    # Predict.
                    ticket = self.tickets.write(record, asked, priority, client.timeout_s or 0)
                    record.repeated_share = self.recorder.repeats.note(ticket.prefix) / ticket.prompt_tokens

                    headers = for_worker(record, priority) + trace_headers
                    if not record.route.needs_gpu and (
                        answer := await self.cpu_work.answer(ticket.target, record, body, headers)
                    ):
                        return answer

                    # Lease a replica and relay, as often as it takes.
                    if asked.stream:
                        client.streams()
                    if priority and asked.priority is None and record.route.read:
                        body[:] = with_field(body, "priority", priority)
                    answering = Answering(
                        self.config,
                        self.backend,
                        self.budget,
                        asked,
                        record,
                        client,
                        self.recorder.in_progress,
                    )
                    return await answering.run(ticket, body, headers)
        finally:
            self.budget.earn()
            self.tickets.learn(record)
            self.recorder.ended(record)

    async def predict(self, record: Record, body: list[bytes], shape: Shape) -> Ticket:
        """The first two steps alone."""
        record.tenant = self.access.tenant(self.access.authenticate(record.headers), record.headers)
        return self.tickets.write(record, await self._read(record, body, shape))

    async def _read(self, record: Record, body: list[bytes], shape: Shape) -> Asked:
        asked = await self.admitter.admit(body, shape, record.tenant)
        if not isinstance(shape, str):
            record.route = CHAT if asked.prompt.chat else COMPLETIONS
        check_listed(asked.model, self.catalog.cards)
        asked.continuable &= self.config.routing.continue_answers
        return asked
