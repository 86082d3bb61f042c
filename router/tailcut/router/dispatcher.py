"""Runs the scheduler on the event loop, and tells each ticket's owner what it decided."""

import asyncio
import time
from collections.abc import Iterable
from typing import Protocol

from tailcut.router.scheduler import TICK_S, Scheduler
from tailcut.router.ticket import Ticket


class Owner(Protocol):
    def granted(self, url: str, pool: int) -> None: ...
    def refused(self, reason: str) -> None:
        """`reason` is one of those in `shedding`."""

    def asked_to_move(self) -> None: ...


class Dispatcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._owners: dict[Ticket, Owner] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._paused_until = 0.0

    def adopt(self, ticket: Ticket, owner: Owner, running_on: str = "") -> None:
        """Queues a ticket, or counts one that an earlier leader started. The owner may hear at once."""
        self._owners[ticket], now = owner, time.monotonic()
        if running_on:
            self.scheduler.resume(ticket, running_on, now)
            return
        self.scheduler.submit(ticket, now)
        self.dispatch()
        if ticket.waiting and (refusal := self.scheduler.refusal_on_arrival(ticket, now)):
            self._refuse(*refusal)

    def _refuse(self, ticket: Ticket, reason: str) -> None:
        self.scheduler.finish(ticket, time.monotonic())
        self._owners.pop(ticket).refused(reason)

    def prefilled(self, ticket: Ticket) -> None:
        self.scheduler.prefilled(ticket)
        self.dispatch()

    def finish(self, ticket: Ticket, tokens: int = 0) -> None:
        if self._owners.pop(ticket, None):
            self.scheduler.finish(ticket, time.monotonic(), tokens)
            self.dispatch()

    def withdraw(self, tickets: Iterable[Ticket]) -> None:
        """Ends them all before any slot is given out again."""
        for ticket in tickets:
            if self._owners.pop(ticket, None):
                self.scheduler.finish(ticket, time.monotonic())
        self.dispatch()

    def pause(self, seconds: float) -> None:
        self._paused_until = time.monotonic() + seconds

    def dispatch(self) -> None:
        if not self.scheduler.queue:
            return
        now = time.monotonic()
        for ticket in self.scheduler.dispatch(now) if now >= self._paused_until else ():
            assert ticket.replica is not None
            self._owners[ticket].granted(ticket.replica.url, ticket.replica.pool)
        if self.scheduler.queue and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.dispatch()
        for refusal in self.scheduler.expired(time.monotonic()):
            self._refuse(*refusal)
        for ticket in self.scheduler.to_move(time.monotonic()):
            self._owners[ticket].asked_to_move()
