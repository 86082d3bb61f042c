"""A request's path, for both APIs: admit, choose a revision, predict, charge, lease a replica, and relay.

The task that runs `serve` owns the request. Cancelling it gives back the slot and aborts the engine.
"""

import contextlib
import time
from dataclasses import dataclass

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.core.spec.router import Routing
from tailcut.core.tiers import FLEX
from tailcut.router.admit.access import Access
from tailcut.router.admit.bodies import Bodies
from tailcut.router.admit.body import Asked, with_changes, with_field
from tailcut.router.admit.goals import goal_for
from tailcut.router.admit.largebody import Admitter, Shape
from tailcut.router.admit.limits import has_shared_limits, refuse_oversized
from tailcut.router.admit.routes import CHAT, COMPLETIONS
from tailcut.router.admit.sharing import cache_salt_for
from tailcut.router.peers.quotas import Quotas
from tailcut.router.request.charge import Charge
from tailcut.router.request.client import Client
from tailcut.router.request.directory import Directory
from tailcut.router.request.ending import named_ending
from tailcut.router.request.headers import for_worker
from tailcut.router.request.service import Service
from tailcut.router.request.visits import Visits
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.metering import Metered
from tailcut.router.telemetry.record import Record
from tailcut.router.telemetry.recorder import Recorder
from tailcut.router.telemetry.usage import Account


def _with_routers_fields(body: list[bytes], asked: Asked, key: Key | None, priority: int) -> list[bytes]:
    """Adds the priority that the key allows, and the salt that keeps its tenant's cache apart."""
    if priority and asked.priority is None:
        body = with_field(body, "priority", priority)
    if key is None:
        return body
    if asked.names_cached_media:
        message = (
            "a uuid or features would name media in a cache that all tenants share: send the media itself"
        )
        raise RequestError(Ending.FORBIDDEN, message)
    clients_own, asked.cache_salt = asked.cache_salt, cache_salt_for(key, asked.cache_salt or "")
    if clients_own is None:
        return with_field(body, "cache_salt", asked.cache_salt)
    return with_changes(body, {"cache_salt": asked.cache_salt}, CHAT)


@dataclass
class RequestPath:
    """The parts that every request passes through, whatever its model."""

    routing: Routing
    access: Access
    quotas: Quotas
    bodies: Bodies
    admitter: Admitter
    directory: Directory
    recorder: Recorder

    async def serve(self, record: Record, body: list[bytes], shape: Shape, client: Client) -> bytes:
        """Streams the answer to `client`, or returns an unstreamed one. Raises what the client is told."""
        trace_headers = self.recorder.began(record)
        visits = charge = None
        try:
            async with named_ending(record, client, self.routing):
                # Admit.
                service, key, asked = await self._admit(record, body, shape)
                priority = self.access.priority(key, asked, record.headers)
                record.tier = self.access.tier(key, asked)
                record.goal = goal_for(key, record.headers, service.goal)
                record.receive_s = time.monotonic() - record.received_at
                if key:
                    refuse_oversized(key, asked)
                with self._room(service, record, body):
                    if record.route.read and record.route.needs_gpu:
                        body[:] = _with_routers_fields(body, asked, key, priority)
                    # Choose a revision, and predict.
                    visits = Visits(service, asked, record, client, priority, self.recorder.in_progress)
                    ticket = visits.first_ticket()
                    # Charge the key for what is predicted.
                    if key and has_shared_limits(key):
                        charge = Charge(self.quotas, key, record)
                        await charge.make(asked, ticket.prompt_tokens, visits.tokens_to_charge())
                    # Lease a replica and relay, as often as it takes.
                    return await visits.run(body, for_worker(record, priority) + trace_headers)
        finally:
            timeline = self.recorder.ended(record, is_private=self.access.has_keys)
            used, on_time = visits.close(timeline) if visits else (Metered(), None)
            if charge:
                charge.settle(used)
            account = Account(record.keyed_tenant, record.model, record.tier)
            self.recorder.usage.add(account, record.ending, used, on_time)

    async def predict(self, record: Record, body: list[bytes], shape: Shape) -> Ticket:
        """The steps up to the prediction."""
        service, _, asked = await self._admit(record, body, shape)
        revision = service.choose(record.model, record.headers, asked.prompt.opening)
        record.named = service.target_in(revision, record.model) or revision.config.target
        return revision.tickets.write(record, asked)

    async def _admit(
        self, record: Record, body: list[bytes], shape: Shape
    ) -> tuple[Service, Key | None, Asked]:
        caller = self.access.authenticate(record.headers)
        record.tenant, record.is_keyed = self.access.tenant(caller.key, record.headers), bool(caller.key)
        asked = await self.admitter.admit(body, shape, record.tenant)
        if not isinstance(shape, str):
            record.route = CHAT if asked.prompt.chat else COMPLETIONS
        service, name = self.directory.find(asked.model, caller)
        key = caller.key_for(service.name)
        record.tenant, record.is_keyed = self.access.tenant(key, record.headers), bool(key)
        record.service = service.name
        record.model = name if service.lists(name) else ""
        return service, key, asked

    def _room(
        self, service: Service, record: Record, body: list[bytes]
    ) -> contextlib.AbstractContextManager[None]:
        name = service.name if len(self.directory.services) > 1 else None
        return self.bodies.held_for(sum(map(len, body)), service=name, is_flex=record.tier == FLEX)
