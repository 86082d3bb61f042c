"""An endless backlog of flex work. It is unstreamed, as from `tailcut batch`, so a recall loses its work.

Flex prompts share nothing with each other, though each takes room in a cache.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.flex.tier import Flex
from tailcut.router.schedule.lease import Lease, State
from tailcut.router.schedule.ticket import Answer, Ticket
from tailcut.tools.simulator.fleet import Fleet
from tailcut.tools.simulator.workload import Request, ticket_for
from tailcut.workers.sim import steps

_WAITING_PER_REPLICA = 256


@dataclass(slots=True, eq=False)
class Job:
    """One flex request."""

    request: Request
    lease: Lease = field(init=False)
    sequence: steps.Sequence = field(init=False)


class Backlog:
    """Keeps the flex queue from running dry, and counts what is finished."""

    def __init__(
        self,
        requests: Sequence[Request],
        config: RouterConfig,
        fleet: Fleet,
        lease: Callable[[Ticket, Callable[[Lease], None]], Lease],
        flex: Flex,
    ) -> None:
        self._is_empty = not requests
        self._requests = itertools.cycle(requests)
        self._config = config
        self._fleet = fleet
        self._lease = lease
        self._flex = flex
        self._keys = itertools.count(-1, -1)
        self.done: list[Request] = []

    def top_up(self, now: float) -> None:
        wanted = min(self._config.routing.flex.max_queue, _WAITING_PER_REPLICA * len(self._flex.spares))
        for request in itertools.islice(self._requests, max(0, wanted - len(self._flex.queue))):
            prefix = [(next(self._keys), request.prompt_tokens)]
            ticket = replace(ticket_for(request, self._config, now), prefix=prefix, streamed=False, flex=True)
            self._open(Job(request), ticket)

    def _open(self, job: Job, ticket: Ticket) -> None:
        job.lease = self._lease(ticket, functools.partial(self._changed, job))
        job.lease.open()

    def _changed(self, job: Job, lease: Lease) -> None:
        if lease.state is State.REFUSED:
            lease.end()
        elif lease.state is State.PREFILLING:
            prompt, output = job.request.prompt_tokens, job.request.output_tokens
            job.sequence = steps.Sequence(prompt, output, job, lease.ticket.prefix, 0, steps.UNRANKED)
            self._fleet.engine_at(lease.url).add(job.sequence)
        else:
            self._fleet.engine_at(lease.url).take_out(job.sequence)

    def left(self, sequence: steps.Sequence, now: float) -> None:
        job: Job = sequence.owner
        if sequence.generated >= sequence.output_tokens:
            self.done.append(job.request)
            job.lease.complete(Answer(sequence.generated), None)
        else:
            job.lease.end()
            ticket = job.lease.ticket
            self._open(job, replace(ticket, requeued=True, lost_s=ticket.lost_s + now - job.lease.granted_at))

    def totals(self) -> dict[str, float]:
        if self._is_empty:
            return {}
        return {
            "flex_requests": len(self.done),
            "flex_tokens": sum(request.prompt_tokens + request.output_tokens for request in self.done),
            "flex_recalls": self._flex.recalls,
        }
