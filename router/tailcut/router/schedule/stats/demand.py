"""Counts the work that is offered, in seconds of a replica's time, for the autoscaler.

A request counts when it arrives, whether or not it is then served, at the price that `Costs` puts on it after
cache hits. Each whole answer shows how wrong that price was, which corrects later ones.

A mean cannot tell a steady stream from bursts, so each arrival also notes the **load**: how many replicas
would be busy if no request had to wait for another. Work is spread over the time that it takes, or over the
objective if that is longer, since work that may wait can be done later.
"""

import copy
import heapq
from collections.abc import Iterable

from tailcut.core.stats import Offered, observe
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs, Ratio
from tailcut.router.schedule.replicas.pools import Pools

_CORRECTION_MEMORY = 500
"""In answers. Lengths vary so widely that a mean over fewer would be mostly noise."""


class _Load:
    """The sum of rates that each last for a time."""

    def __init__(self) -> None:
        self._replicas = 0.0
        self._ends: list[tuple[float, float]] = []

    def add(self, work_s: float, over_s: float, now: float) -> None:
        self._replicas += work_s / over_s
        heapq.heappush(self._ends, (now + over_s, work_s / over_s))

    def replicas(self, now: float) -> float:
        while self._ends and self._ends[0][0] <= now:
            self._replicas -= heapq.heappop(self._ends)[1]
        return self._replicas


class Demand:
    """Counts work by home pool, and load by model, since the pools of one model lend to each other."""

    def __init__(self, pools: Pools, costs: Costs, objective: tuple[str, float]) -> None:
        self._pools = pools
        self._costs = costs
        self._measure, self._objective_s = objective
        self._offered = {pool: Offered() for pool in pools.names}
        self._corrections = {pool: Ratio(1.0, _CORRECTION_MEMORY) for pool in pools.names}
        self._loads = {route.target: _Load() for route in pools.routes.values()}

    def _work_s(self, booking: Booking, cached_tokens: float, tokens: float) -> tuple[float, float]:
        """The GPU seconds of its prompt, and those of its answer."""
        ticket = booking.ticket
        prefill_s = self._costs.timings[ticket.home].prefill_s_of(ticket, cached_tokens)
        return prefill_s, self._costs.decode_s(booking, tokens, self._pools.kv_tokens.get(ticket.home))

    def arrived(self, booking: Booking, now: float) -> None:
        """Counts a request that has just been priced."""
        ticket = booking.ticket
        offered, route = self._offered[ticket.home], self._pools.routes[ticket.home]
        correction = self._corrections[ticket.home].value
        prefill_s, decode_s = self._work_s(booking, booking.cached_tokens, booking.expected)
        booking.hoped_cached_tokens = booking.cached_tokens
        booking.offered_s = correction * (prefill_s + decode_s)
        offered.seconds += booking.offered_s
        for pool in self._pools.could_serve(ticket):
            offered.fitting_seconds[pool] = offered.fitting_seconds.get(pool, 0.0) + booking.offered_s

        answer_s = booking.expected * self._costs.timings[ticket.home].step_s(1, booking.context_tokens)
        load = self._loads[route.target]
        before = load.replicas(now)
        load.add(correction * prefill_s, max(prefill_s, self._objective_s), now)
        load.add(correction * decode_s, max(answer_s, self._objective_s), now)
        # With half of its own work, so that a request which comes alone never reads as over one replica.
        observe(offered.load, (before + load.replicas(now)) / 2)

        if self._measure != "queue_wait" and self._costs.is_sure:
            first_token_s = self._costs.first_token_alone_s(ticket, booking.cached_tokens, route.step_tokens)
            observe(offered.alone, first_token_s + (answer_s if self._measure == "total" else 0.0))

    def answered(self, booking: Booking, tokens: int, cached_tokens: float) -> None:
        """Compares the true work with the estimate. Both are priced now, so a change of timing is no
        error."""
        if booking.offered_s:
            true_s = sum(self._work_s(booking, cached_tokens, tokens / booking.ticket.choices))
            priced_s = sum(self._work_s(booking, booking.hoped_cached_tokens, booking.expected))
            self._corrections[booking.ticket.home].observe(true_s, priced_s)

    def snapshot(self, waiting: Iterable[Booking]) -> dict[str, Offered]:
        pools = copy.deepcopy(self._offered)
        for booking in waiting:
            pools[booking.ticket.home].backlog_seconds += booking.offered_s
        if self._costs.is_sure:
            for name, offered in pools.items():
                offered.least_token_s = self._costs.timings[name].step_s(1, 0)
        return pools
