"""One simulated run: the clock, and each request's way through the router and an engine."""

import heapq
import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.core.routing import RouterConfig
from tailcut.core.spec import Spec
from tailcut.router.ledger import Ledger
from tailcut.router.scheduler import TICK_S, Scheduler
from tailcut.router.ticket import Ticket
from tailcut.tools.simulator.engines import Batching
from tailcut.tools.simulator.fleet import Fleet, Scaling
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic.arrivals import Floats
from tailcut.tools.traffic.report import Outcomes, thirds
from tailcut.workers.sim import batch
from tailcut.workers.sim.profile import profile_of


@dataclass(slots=True, eq=False)
class _Flight:
    index: int
    ticket: Ticket
    generated: int = 0
    sequence: batch.Sequence | None = None


class Simulation:
    """`replicas` is the count of each pool at the start. Without `scaling` it stays."""

    def __init__(
        self,
        spec: Spec,
        replicas: Sequence[int],
        batching: Batching | None = None,
        scaling: Scaling | None = None,
        scheduler: Callable[[RouterConfig], Scheduler] = Scheduler,
    ) -> None:
        self.now = 0.0
        self.padded_tokens = 0
        self.more_to_come = True
        self._spec, self._config = spec, RouterConfig.of(spec)
        self._events: list[tuple[float, int, Callable[[int], None], int]] = []
        self._order = itertools.count()
        self._flights: dict[Ticket, _Flight] = {}
        self._ticking = False
        self._gaps, self._gap_counts = array("d"), array("d")
        self._cached_tokens = self._moved = 0
        self._scheduler, self._ledger = scheduler(self._config), Ledger([pool.name for pool in spec.pools])
        self.fleet = Fleet(
            self, spec, replicas, batching or Batching(), scaling, self._scheduler, self._ledger
        )

    def run(
        self, requests: Sequence[Request], arrivals: Floats, progress: Callable[[int], object] = int
    ) -> Outcomes:
        self._requests = requests
        prompt, output = np.array([(r.prompt_tokens, r.output_tokens) for r in requests], float).T
        self._classes = thirds(output).tolist()
        self._admitted_at, self._first_at, self._ended_at = ([math.inf] * len(requests) for _ in range(3))
        self._watch(0)
        for index, arrival in enumerate(arrivals.tolist()):
            while self._events and self._events[0][0] <= arrival:
                self._next()
            self.now = arrival
            self._arrive(index, requests[index])
            if not index % 1024:
                progress(index)
        self.more_to_come = False
        while self._flights:
            self._next()
        # Against the service's own engine settings, so that pools tuned differently meet the same bar.
        alone = profile_of(self._spec.engine)
        fixed_s, per_token_s = alone.step_s(1, 0, 0), alone.kv_ms / 1e6
        unloaded = prompt * alone.prefill_ms / 1000 + output * (fixed_s + per_token_s * (prompt + output / 2))
        more = self.fleet.totals() | {
            "padding_waste": round(self.padded_tokens / (self.padded_tokens + output.sum()), 4),
            "prefix_hit_rate": round(self._cached_tokens / prompt.sum(), 4),
            "moved": self._moved,
        }
        waits, firsts, totals = (
            np.array(t) - arrivals for t in (self._admitted_at, self._first_at, self._ended_at)
        )
        gaps, counts = np.array(self._gaps), np.array(self._gap_counts).reshape(-1, 3)
        return Outcomes(arrivals, output, unloaded, waits, firsts, totals, gaps, counts, more)

    def at(self, time: float, action: Callable[[int], None], value: int) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, value))

    def _next(self) -> None:
        time, _, action, value = heapq.heappop(self._events)
        self.now = max(self.now, time)
        action(value)

    def _arrive(self, index: int, request: Request) -> None:
        ticket = Ticket(
            self.now,
            self._config.home_for(request.predicted, request.prompt_tokens + request.p90, None),
            request.predicted,
            request.p90,
            request.prompt_tokens,
            prefix=request.prefix,
            movable=self._config.routing.rebalance,
            tenant=request.tenant,
            deadline_s=request.deadline_s,
        )
        ticket.model = self._config.pools[ticket.home].model
        self._submit(_Flight(index, ticket))
        if ticket.waiting and (refusal := self._scheduler.refusal_on_arrival(ticket, self.now)):
            self._refuse(refusal[0])

    def _refuse(self, ticket: Ticket) -> None:
        self._scheduler.finish(ticket, self.now)
        self._ledger.stopped(ticket, self.now)
        del self._flights[ticket]

    def _submit(self, flight: _Flight) -> None:
        self._flights[flight.ticket] = flight
        self._ledger.queued(flight.ticket, self.now)
        self._scheduler.submit(flight.ticket, self.now)
        self._dispatch()

    def _dispatch(self) -> None:
        for ticket in self._scheduler.dispatch(self.now):
            flight = self._flights[ticket]
            request, size_class = self._requests[flight.index], self._classes[flight.index]
            left = request.output_tokens - flight.generated
            flight.sequence = batch.Sequence(
                ticket.prompt_tokens, left, flight, request.blocks, 0, size_class
            )
            self._ledger.started(ticket, self.now)
            self.fleet.engine_of(ticket).add(flight.sequence)
        if self._scheduler.queue and not self._ticking:
            self._ticking = True
            self.at(self.now + TICK_S, self._tick, 0)

    def _tick(self, _: int) -> None:
        self._ticking = False
        self._dispatch()
        for ticket, _reason in self._scheduler.expired(self.now):
            self._refuse(ticket)
        for ticket in self._scheduler.to_move(self.now):
            if sequence := self._flights[ticket].sequence:
                self.fleet.engine_of(ticket).take_out(sequence)

    def _watch(self, second: int) -> None:
        self.fleet.each_second(second)
        self._dispatch()
        self.at(second + 1, self._watch, second + 1)

    def admitted(self, sequence: batch.Sequence) -> None:
        if not sequence.owner.generated:
            self._admitted_at[sequence.owner.index] = self.now
            self._cached_tokens += sequence.cached_tokens

    def first_token(self, sequence: batch.Sequence) -> None:
        index = sequence.owner.index
        self._first_at[index] = min(self._first_at[index], self.now)
        self._scheduler.prefilled(sequence.owner.ticket)
        self._dispatch()

    def stepped(self, gap_s: float, tokens_by_class: list[int]) -> None:
        self._gaps.append(gap_s)
        self._gap_counts.extend(tokens_by_class)

    def left(self, sequence: batch.Sequence) -> None:
        flight: _Flight = self._flights.pop(sequence.owner.ticket)
        ticket, whole = flight.ticket, sequence.generated >= sequence.output_tokens
        flight.generated += sequence.generated
        if whole:
            self._ended_at[flight.index] = self.now
            self._ledger.completed(ticket, self.now, self._first_at[flight.index], flight.generated)
        self._ledger.stopped(ticket, self.now)
        self._scheduler.finish(ticket, self.now, flight.generated if whole and not ticket.moved else 0)
        self._dispatch()
        if not whole:
            flight.ticket = ticket.moved_to(len(self._config.pools) - 1, flight.generated)
            self._moved += 1
            self._submit(flight)
