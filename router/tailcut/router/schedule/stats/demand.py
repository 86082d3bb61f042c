"""Counts the work that is offered, in tokens and in seconds of a replica's time, for the autoscaler.

A request counts when it arrives, whether or not it is then served, at the price that `Costs` puts on it after
cache hits. Each whole answer shows how wrong that price was, which corrects later ones.

A mean cannot tell a steady stream from bursts, so each arrival also notes the **load**: how many replicas
would be busy if no request had to wait for another. Work is spread over the time that it takes, or over its
objective if that is longer, since work that may wait can be done later.
"""

import copy
import heapq
from collections.abc import Iterable
from typing import NamedTuple

from tailcut.core.goal import Goal
from tailcut.core.stats import MOST_GOALS, Histogram, Offered, observe
from tailcut.core.work import Speed, Work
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


class _Part(NamedTuple):
    """The prompt of a request, or its answer."""

    pool: str
    """The pool that is charged with it."""
    work: Work
    work_s: float
    lasts_s: float
    """How long it would take on an idle replica."""


class Demand:
    """Counts work by pool. It counts load by model and role, since such pools lend to each other."""

    def __init__(self, pools: Pools, costs: Costs, services_goal: Goal) -> None:
        self._pools = pools
        self._costs = costs
        self._services_goal = services_goal
        self._alone_by_goal: dict[str, dict[Goal, Histogram]] = {pool: {} for pool in pools.names}
        self._offered = {pool: Offered() for pool in pools.names}
        self.corrections = {pool: Ratio(1.0, _CORRECTION_MEMORY) for pool in pools.names}
        loads = {(route.target, route.role): _Load() for route in pools.routes.values()}
        self._loads = {name: loads[route.target, route.role] for name, route in pools.routes.items()}
        self._first_with_role = {route.role: name for name, route in reversed(pools.routes.items())}

    def _speed(self, pool: str) -> Speed:
        return self._costs.speed(pool, self._pools.kv_tokens.get(pool))

    def _parts(self, booking: Booking, cached_tokens: float, tokens: float) -> tuple[_Part, _Part]:
        """Its prompt and its answer, if each of its choices has so many `tokens`."""
        ticket = booking.ticket
        for_prompt = for_answer = ticket.home
        if self._pools.routes[ticket.home].role:
            for_prompt, for_answer = self._first_with_role["prefill"], self._first_with_role["decode"]
        context_tokens = ticket.context_after(tokens / 2)
        prompt = Work(prompt_tokens=ticket.prompt_tokens - cached_tokens, pairs=ticket.pairs(cached_tokens))
        answer = Work(
            answer_tokens=tokens * ticket.choices,
            context_tokens=tokens * context_tokens,
            kv_tokens=tokens * max(0.0, context_tokens - booking.shared_tokens),
        )
        prefill_s = self._costs.timings[for_prompt].prefill_s_of(ticket, cached_tokens)
        answer_s = tokens * self._costs.timings[for_answer].step_s(1, context_tokens)
        return (
            _Part(for_prompt, prompt, prefill_s / self._costs.ranks[for_prompt], prefill_s),
            _Part(for_answer, answer, self._speed(for_answer).seconds_for(answer), answer_s),
        )

    def arrived(self, booking: Booking, now: float) -> None:
        """Counts a request that has just been priced."""
        ticket = booking.ticket
        goal = ticket.goal or self._services_goal
        booking.hoped_cached_tokens = booking.cached_tokens
        prompt, answer = self._parts(booking, booking.cached_tokens, booking.expected)
        before = {part.pool: self._loads[part.pool].replicas(now) for part in (prompt, answer)}
        for pool, work, work_s, lasts_s in (prompt, answer):
            offered, correction = self._offered[pool], self.corrections[pool].value
            offered.work = (offered.work or Work()).plus(work, correction)
            booking.offered_s[pool] = booking.offered_s.get(pool, 0.0) + correction * work_s
            self._loads[pool].add(correction * work_s, max(lasts_s, goal.within_s), now)
        could_serve = self._pools.could_serve(ticket)
        for pool, work_s in booking.offered_s.items():
            offered = self._offered[pool]
            offered.seconds += work_s
            for other in could_serve:
                offered.fitting_seconds[other] = offered.fitting_seconds.get(other, 0.0) + work_s
            # With half of its own work, so that a request which comes alone never reads as over one replica.
            observe(offered.load, (before[pool] + self._loads[pool].replicas(now)) / 2)

        if goal.measure != "queue_wait" and self._costs.is_sure:
            step_tokens = self._pools.routes[ticket.home].step_tokens
            first_token_s = self._costs.first_token_alone_s(ticket, booking.cached_tokens, step_tokens)
            alone_s = first_token_s + (answer.lasts_s if goal.measure == "total" else 0.0)
            by_goal = self._alone_by_goal[ticket.home]
            if ticket.goal is None:
                observe(self._offered[ticket.home].alone, alone_s)
            elif goal in by_goal or len(by_goal) < MOST_GOALS:
                observe(by_goal.setdefault(goal, {}), alone_s)

    def answered(self, booking: Booking, tokens: int, cached_tokens: float) -> None:
        """Compares the true work with the estimate. Both are priced now, so a change of timing is no
        error."""
        true = self._parts(booking, cached_tokens, tokens / booking.ticket.choices)
        hoped = self._parts(booking, booking.hoped_cached_tokens, booking.expected)
        for pool in booking.offered_s:
            true_s, priced_s = (sum([p.work_s for p in parts if p.pool == pool]) for parts in (true, hoped))
            if priced_s > 0:
                self.corrections[pool].observe(true_s, priced_s)

    def snapshot(self, waiting: Iterable[Booking]) -> dict[str, Offered]:
        pools = copy.deepcopy(self._offered)
        for booking in waiting:
            for pool, work_s in booking.offered_s.items():
                pools[pool].backlog_seconds += work_s
        for name, offered in pools.items():
            offered.alone_by_goal = [(goal, dict(each)) for goal, each in self._alone_by_goal[name].items()]
            offered.speed = self._speed(name)
            if self._costs.is_sure:
                offered.least_token_s = offered.speed.step + offered.speed.answer
        return pools
