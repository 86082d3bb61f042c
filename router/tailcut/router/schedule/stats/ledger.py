"""Keeps the statistics that a router publishes. Like the scheduler, it is fed the time.

A queue wait is the wait here plus the wait inside the engine. An engine tells its part only at the end of an
answer, so a wait is counted then, unless the first token has come too soon for that part to matter.
"""

import math
from typing import TypeVar

import msgspec

from tailcut.core.goal import Goal
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.stats import MOST_GOALS, PoolStats, Times, no_times, observe
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.ticket import Ticket

_AT_ONCE_S = 0.02
"""A request that leaves the queue unserved this soon was refused. It must not count as a short wait."""
_TOO_SOON_TO_MATTER_S = 0.05
"""A first token this soon shows that the engine's queue added little to the wait."""
_SLOWEST_PREFILL = 3.0
"""Where an engine reports no wait, a first token that takes over this many times its prefill has waited."""


_Times = TypeVar("_Times", bound=Times)


def _copy_of(times: _Times) -> _Times:
    histograms = {name: dict(getattr(times, name)) for name in ("queue_wait", "first_token", "total")}
    return msgspec.structs.replace(times, waiting_ages={}, **histograms)


class _Account:
    def __init__(self) -> None:
        self.stats = PoolStats.at_start()
        self.waiting: dict[Ticket, float] = {}
        self.started: dict[Ticket, float] = {}
        self.open_waits: dict[Ticket, float] = {}
        """The waits here of requests whose wait in the engine is not yet known."""
        self.by_goal: dict[Goal, Times] = {}
        self.kv_tokens = 0
        self.settled_at = 0.0

    def settle(self, now: float) -> None:
        self.stats.slot_seconds += self.stats.running * (now - self.settled_at)
        self.stats.kv_token_seconds += self.kv_tokens * (now - self.settled_at)
        self.settled_at = now

    def times_of(self, ticket: Ticket) -> tuple[Times, ...]:
        """A request counts among all, and also among those of its goal if that is not the service's."""
        if ticket.goal is None:
            return (self.stats,)
        return self.stats, self.by_goal[self.counted_as(ticket.goal)]

    def counted_as(self, goal: Goal) -> Goal:
        """Once too many goals are being counted, a further one counts as the nearest of them."""
        if goal not in self.by_goal and len(self.by_goal) < MOST_GOALS:
            self.by_goal[goal] = no_times()
        if goal in self.by_goal:
            return goal
        return min(self.by_goal, key=lambda known: abs(math.log(known.patience_s / goal.patience_s)))

    def waited(self, ticket: Ticket, wait_s: float) -> None:
        self.stats.queue_wait_seconds += wait_s
        for times in self.times_of(ticket):
            observe(times.queue_wait, wait_s)

    def hold(self, ticket: Ticket, sign: int, now: float) -> None:
        self.settle(now)
        self.stats.running += sign * ticket.choices
        self.kv_tokens += sign * (ticket.prompt_tokens + ticket.predicted * ticket.choices // 2)


class Ledger:
    """This router's own requests, by home pool. Only leases write to it."""

    def __init__(self, config: RouterConfig, costs: Costs) -> None:
        self._costs = costs
        self._accounts = {pool.name: _Account() for pool in config.pools}
        self._unpublished = _Account()
        """Flex work is counted here and never read, since it is no demand and its waits miss no objective."""
        self._step_tokens = {pool.name: pool.step_tokens for pool in config.pools}

    def _account_of(self, ticket: Ticket) -> _Account:
        return self._unpublished if ticket.flex else self._accounts[ticket.home]

    def queued(self, ticket: Ticket, now: float) -> None:
        account = self._account_of(ticket)
        for times in account.times_of(ticket):
            times.requests += not ticket.requeued
        account.waiting[ticket] = now

    def started(self, ticket: Ticket, now: float) -> None:
        account = self._account_of(ticket)
        account.open_waits[ticket] = now - account.waiting.pop(ticket)
        account.started[ticket] = now
        account.hold(ticket, 1, now)

    def prefilled(self, ticket: Ticket, now: float) -> None:
        account = self._account_of(ticket)
        wait_s = account.open_waits.get(ticket)
        if wait_s is not None and now - account.started[ticket] < max(_TOO_SOON_TO_MATTER_S, wait_s / 2):
            account.waited(ticket, account.open_waits.pop(ticket))

    def handed_off(self, ticket: Ticket, now: float, engine_wait_s: float | None) -> None:
        """The wait ends with the first leg. An engine calls the transfer a wait too, but more replicas would
        not shorten it."""
        account = self._account_of(ticket)
        self._add_engine_wait(ticket, now, now, engine_wait_s)
        account.waited(ticket, account.open_waits.pop(ticket))

    def stopped(self, ticket: Ticket, now: float) -> None:
        """Ends one stay in the queue or on a replica."""
        account = self._account_of(ticket)
        if ticket in account.waiting:
            if (wait_s := now - account.waiting.pop(ticket)) < _AT_ONCE_S:  # a refusal is no short wait
                for times in account.times_of(ticket):
                    times.refused += 1
            else:
                account.waited(ticket, wait_s)
            account.stats.shed_slot_seconds += (
                self._costs.slot_s_per_token(ticket.home) * ticket.predicted * ticket.choices
            )
        else:
            if ticket in account.open_waits:
                account.waited(ticket, account.open_waits.pop(ticket))
            del account.started[ticket]
            account.hold(ticket, -1, now)

    def _unexplained_s(self, ticket: Ticket, until_first_token_s: float) -> float:
        if not self._costs.is_sure:
            return 0.0
        alone_s = self._costs.first_token_alone_s(ticket, 0, self._step_tokens[ticket.home])
        return max(0.0, until_first_token_s - _SLOWEST_PREFILL * alone_s)

    def _add_engine_wait(
        self, ticket: Ticket, now: float, first_token_at: float, engine_wait_s: float | None
    ) -> None:
        account = self._account_of(ticket)
        started = account.started[ticket]
        if engine_wait_s is None:
            engine_wait_s = self._unexplained_s(ticket, first_token_at - started)
        account.open_waits[ticket] += min(engine_wait_s, now - started)

    def completed(
        self,
        ticket: Ticket,
        now: float,
        first_token_at: float | None,
        tokens: int,
        engine_wait_s: float | None,
    ) -> None:
        """Call before `stopped`, for a whole answer."""
        account = self._account_of(ticket)
        started = account.started[ticket]
        if ticket in account.open_waits:
            self._add_engine_wait(ticket, now, first_token_at or started, engine_wait_s)
        if not ticket.flex:
            self._costs.relayed(ticket, now - started, tokens)
        # An answer that is not streamed shows no first token: the end of its queue wait is all that is known.
        first_token_at = first_token_at or started
        for times in account.times_of(ticket):
            observe(times.total, now - ticket.arrival)
            observe(times.first_token, first_token_at - ticket.arrival)
            if (steps := tokens // ticket.choices - 1) > 0 and not ticket.has_begun:
                times.decode_seconds += now - first_token_at
                times.decode_tokens += steps

    def snapshot(self, now: float) -> dict[str, PoolStats]:
        pools = {}
        for name, account in self._accounts.items():
            account.settle(now)
            stats = pools[name] = _copy_of(account.stats)
            by_goal = {goal: _copy_of(times) for goal, times in account.by_goal.items()}
            stats.by_goal = list(by_goal.items())
            stats.slot_seconds_per_token = self._costs.slot_s_per_token(name)
            for ticket, since in account.waiting.items():
                observe(stats.waiting_ages, now - since)
                if ticket.goal:
                    observe(by_goal[account.counted_as(ticket.goal)].waiting_ages, now - since)
                stats.backlog_tokens += ticket.predicted * ticket.choices
        return pools
