"""Runs the scheduler whenever something has changed, and tells each lease what it decided."""

from collections.abc import Callable, Iterable
from typing import Protocol

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.flex import Flex
from tailcut.router.schedule.rebalance import Rebalancer
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.shedding import Refusal
from tailcut.router.schedule.ticket import Answer, Ticket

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

    def _tier_of(self, ticket: Ticket) -> Scheduler | Flex:
        return self.scheduler.flex if ticket.flex else self.scheduler

    def submit(self, holder: Holder) -> None:
        """The holder may hear at once."""
        ticket, now = holder.ticket, self._now()
        tier = self._tier_of(ticket)
        self._holders[ticket] = holder
        tier.submit(ticket, now)
        self.dispatch(flex_too=ticket.flex)
        if ticket in tier.queue and (refusal := tier.refusal_on_arrival(ticket, now)):
            self._refuse(*refusal)

    def resume(self, holder: Holder, url: str) -> None:
        """Counts a lease that an earlier leader granted."""
        self._holders[holder.ticket] = holder
        self._tier_of(holder.ticket).resume(holder.ticket, url, self._now())

    def _refuse(self, ticket: Ticket, refusal: Refusal) -> None:
        self._tier_of(ticket).finish(ticket, self._now())
        self._holders.pop(ticket).refused(refusal)

    def prefilled(self, holder: Holder) -> None:
        self._tier_of(holder.ticket).prefilled(holder.ticket, self._now())
        self.dispatch(flex_too=holder.ticket.flex)

    def finish(self, holder: Holder, answer: Answer | None) -> None:
        if self._holders.pop(holder.ticket, None):
            self._tier_of(holder.ticket).finish(holder.ticket, self._now(), answer)
            self.dispatch(flex_too=holder.ticket.flex)

    def withdraw(self, holders: Iterable[Holder]) -> None:
        """Ends them all before any slot is given out again."""
        for holder in holders:
            if self._holders.pop(holder.ticket, None):
                self._tier_of(holder.ticket).finish(holder.ticket, self._now())
        self.dispatch()

    def pause(self, seconds: float) -> None:
        self._paused_until = self._now() + seconds

    def dispatch(self, *, flex_too: bool = False) -> None:
        """Flex work is looked at only on its own events and on ticks, so it costs standard work no CPU."""
        scheduler, flex = self.scheduler, self.scheduler.flex
        if not (scheduler.queue or flex.is_active):
            return
        now = self._now()
        started = scheduler.dispatch(now) if scheduler.queue and now >= self._paused_until else []
        if flex_too and not scheduler.queue and now >= self._paused_until:
            started += flex.dispatch(now)
        # Recalls go first, so that an engine has room by the time that it gets the new request.
        for ticket in flex.take_recalled():
            if holder := self._holders.pop(ticket, None):
                holder.recalled()
        for ticket in started:
            assert ticket.replica is not None
            self._holders[ticket].granted(ticket.replica.url, ticket.replica.pool)
        if (scheduler.queue or flex.is_active) and not self._tick_is_due:
            self._tick_is_due = True
            self._call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        self.dispatch(flex_too=True)
        for refusal in (*self.scheduler.expired(self._now()), *self.scheduler.flex.expired(self._now())):
            self._refuse(*refusal)
        for ticket in self._rebalancer.to_move(self._now()):
            self._holders[ticket].recalled()
