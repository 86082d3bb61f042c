"""Runs the scheduler on the event loop, and tells each ticket's owner what it decided."""

import asyncio
import time
from typing import Protocol

from tailcut.router.scheduler import TICK_S, Scheduler
from tailcut.router.ticket import Ticket


class Owner(Protocol):
    def granted(self, url: str, pool: int) -> None: ...
    def refused(self) -> None:
        """The queue is full."""

    def asked_to_move(self) -> None: ...


class Dispatcher:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._owners: dict[Ticket, Owner] = {}
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, ticket: Ticket, owner: Owner) -> None:
        """The owner may hear at once. Whatever it hears, it must call `finish`."""
        self._owners[ticket] = owner
        self.scheduler.submit(ticket, time.monotonic())
        self.dispatch()
        if ticket.waiting and not ticket.admitted and self.scheduler.is_over_limit():
            self.finish(ticket)
            owner.refused()

    def prefilled(self, ticket: Ticket) -> None:
        self.scheduler.prefilled(ticket)
        if self.scheduler.queue:
            self.dispatch()

    def finish(self, ticket: Ticket, tokens: int = 0) -> None:
        if self._owners.pop(ticket, None):
            self.scheduler.finish(ticket, time.monotonic(), tokens)
            self.dispatch()

    def dispatch(self) -> None:
        for ticket in self.scheduler.dispatch(time.monotonic()):
            assert ticket.replica is not None
            self._owners[ticket].granted(ticket.replica.url, ticket.replica.pool)
        if self.scheduler.queue and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.dispatch()
        for ticket in self.scheduler.to_move(time.monotonic()):
            self._owners[ticket].asked_to_move()
