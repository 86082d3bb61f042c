"""Keeps the statistics that a router publishes. Like the scheduler, it is fed the time."""

from collections.abc import Sequence

import msgspec

from tailcut.core.stats import PoolStats, observe
from tailcut.router.schedule.costs import Costs
from tailcut.router.schedule.ticket import Ticket

_AT_ONCE_S = 0.02


class _Account:
    def __init__(self) -> None:
        self.stats = PoolStats.at_start()
        self.waiting: dict[Ticket, float] = {}
        self.started: dict[Ticket, float] = {}
        self.kv_tokens = 0
        self.settled_at = 0.0

    def settle(self, now: float) -> None:
        self.stats.slot_seconds += self.stats.running * (now - self.settled_at)
        self.stats.kv_token_seconds += self.kv_tokens * (now - self.settled_at)
        self.settled_at = now

    def hold(self, ticket: Ticket, sign: int, now: float) -> None:
        self.settle(now)
        self.stats.running += sign * ticket.choices
        self.kv_tokens += sign * (ticket.prompt_tokens + ticket.predicted * ticket.choices // 2)


class Ledger:
    """This router's own requests, by home pool. Only leases write to it."""

    def __init__(self, pools: Sequence[str], costs: Costs) -> None:
        self._costs = costs
        self._accounts = {pool: _Account() for pool in pools}

    def queued(self, ticket: Ticket, now: float) -> None:
        account = self._accounts[ticket.home]
        account.stats.requests += not ticket.requeued
        account.waiting[ticket] = now

    def _left_queue(self, account: _Account, ticket: Ticket, now: float) -> None:
        wait_s = now - account.waiting.pop(ticket)
        account.stats.queue_wait_seconds += wait_s
        observe(account.stats.queue_wait, wait_s)

    def started(self, ticket: Ticket, now: float) -> None:
        account = self._accounts[ticket.home]
        self._left_queue(account, ticket, now)
        account.started[ticket] = now
        account.hold(ticket, 1, now)

    def stopped(self, ticket: Ticket, now: float) -> None:
        """Ends one stay in the queue or on a replica."""
        account = self._accounts[ticket.home]
        if ticket in account.waiting:
            if now - account.waiting[ticket] < _AT_ONCE_S:  # a refusal is no short wait
                del account.waiting[ticket]
            else:
                self._left_queue(account, ticket, now)
            account.stats.shed_slot_seconds += (
                self._costs.demand_s(ticket.home) * ticket.predicted * ticket.choices
            )
        else:
            del account.started[ticket]
            account.hold(ticket, -1, now)

    def completed(self, ticket: Ticket, now: float, first_token_at: float | None, tokens: int) -> None:
        """Call before `stopped`, for a whole answer."""
        account = self._accounts[ticket.home]
        started = account.started[ticket]
        self._costs.relayed(ticket, now - started, tokens)
        observe(account.stats.total, now - ticket.arrival)
        # An answer that is not streamed shows no first token: the end of its queue wait is all that is known.
        observe(account.stats.first_token, (first_token_at or started) - ticket.arrival)
        if (steps := tokens // ticket.choices - 1) > 0 and not ticket.home_only:
            account.stats.decode_seconds += now - (first_token_at or started)
            account.stats.decode_tokens += steps

    def snapshot(self, now: float) -> dict[str, PoolStats]:
        pools = {}
        for name, account in self._accounts.items():
            account.settle(now)
            copies = {h: dict(getattr(account.stats, h)) for h in ("queue_wait", "first_token", "total")}
            stats = pools[name] = msgspec.structs.replace(account.stats, waiting_ages={}, **copies)
            stats.slot_seconds_per_token = self._costs.demand_s(name)
            for ticket, since in account.waiting.items():
                observe(stats.waiting_ages, now - since)
                stats.backlog_tokens += ticket.predicted * ticket.choices
        return pools
