"""Runs the scheduler whenever something has changed, and tells each lease what it decided."""

from collections.abc import Callable, Iterable
from typing import Protocol

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.rebalance import Rebalancer
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.shedding import Refusal
from tailcut.router.schedule.ticket import Ticket

TICK_S = 0.05
"""While requests wait, the scheduler also runs this often: time alone can change its decisions."""


class Holder(Protocol):
    """A lease, or what stands for one that another router holds."""

    ticket: Ticket

    def granted(self, url: str, pool: str) -> None: ...
    def refused(self, refusal: Refusal) -> None: ...
    def recalled(self) -> None: ...


class Dispatcher:
    """It is given its clock, so that it runs on an event loop and in the simulator alike."""

    def __init__(
        self,
        config: RouterConfig,
        scheduler: Scheduler,
        now: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self.scheduler = scheduler
        self._rebalancer = Rebalancer(config, scheduler)
        self._now = now
        self._call_later = call_later
        self._holders: dict[Ticket, Holder] = {}
        self._tick_is_due = False
        self._paused_until = 0.0

    def submit(self, holder: Holder) -> None:
        """The holder may hear at once."""
        ticket, now = holder.ticket, self._now()
        self._holders[ticket] = holder
        self.scheduler.submit(ticket, now)
        self.dispatch()
        if ticket in self.scheduler.queue and (refusal := self.scheduler.refusal_on_arrival(ticket, now)):
            self._refuse(*refusal)

    def resume(self, holder: Holder, url: str) -> None:
        """Counts a lease that an earlier leader granted."""
        self._holders[holder.ticket] = holder
        self.scheduler.resume(holder.ticket, url, self._now())

    def _refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        self.scheduler.finish(ticket, self._now())
        self._holders.pop(ticket).refused(refusal)

    def prefilled(self, holder: Holder) -> None:
        self.scheduler.prefilled(holder.ticket, self._now())
        self.dispatch()

    def finish(self, holder: Holder, tokens: int, cached_share: float | None) -> None:
        if self._holders.pop(holder.ticket, None):
            self.scheduler.finish(holder.ticket, self._now(), tokens, cached_share)
            self.dispatch()

    def withdraw(self, holders: Iterable[Holder]) -> None:
        """Ends them all before any slot is given out again."""
        for holder in holders:
            if self._holders.pop(holder.ticket, None):
                self.scheduler.finish(holder.ticket, self._now())
        self.dispatch()

    def pause(self, seconds: float) -> None:
        self._paused_until = self._now() + seconds

    def dispatch(self) -> None:
        if not self.scheduler.queue:
            return
        now = self._now()
        for ticket in self.scheduler.dispatch(now) if now >= self._paused_until else ():
            assert ticket.replica is not None
            self._holders[ticket].granted(ticket.replica.url, ticket.replica.pool)
        if self.scheduler.queue and not self._tick_is_due:
            self._tick_is_due = True
            self._call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        self.dispatch()
        for refusal in self.scheduler.expired(self._now()):
            self._refuse(*refusal)
        for ticket in self._rebalancer.to_move(self._now()):
            self._holders[ticket].recalled()
