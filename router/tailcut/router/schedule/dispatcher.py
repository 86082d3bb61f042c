"""Runs the scheduler whenever something has changed, and tells each lease what it decided."""

from collections.abc import Callable, Iterable
from typing import Protocol

from tailcut.router.schedule.booking import Booking, Leg
from tailcut.router.schedule.flex.tier import Flex
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.ticket import Answer, FirstLeg, Ticket

TICK_S = 0.05
"""While requests wait, the scheduler also runs this often: time alone can change its decisions."""


class Holder(Protocol):
    """A lease, or what stands for one that another router holds."""

    ticket: Ticket

    def granted(self, name: str, pool: str, is_first_leg: bool = False) -> None: ...
    def refused(self, refusal: Refusal) -> None: ...
    def recalled(self) -> None: ...


class Dispatcher:
    """It is given its clock, so that it runs on an event loop and in the simulator alike."""

    def __init__(
        self,
        scheduler: Scheduler,
        now: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], object],
    ) -> None:
        self.scheduler = scheduler
        self._now = now
        self._call_later = call_later
        self._holders: dict[Booking, Holder] = {}
        self._bookings: dict[Holder, Booking] = {}
        self._tick_is_due = False
        self._paused_until = 0.0

    def _tier_of(self, ticket: Ticket) -> Scheduler | Flex:
        return self.scheduler.flex if ticket.flex else self.scheduler

    def _remember(self, holder: Holder, booking: Booking) -> None:
        self._holders[booking] = holder
        self._bookings[holder] = booking

    def _forget(self, booking: Booking) -> Holder:
        holder = self._holders.pop(booking)
        del self._bookings[holder]
        return holder

    def _end(self, booking: Booking, answer: Answer | None = None) -> Holder:
        self._tier_of(booking.ticket).finish(booking, self._now(), answer)
        return self._forget(booking)

    def submit(self, holder: Holder) -> None:
        """The holder may be granted a replica, or refused, before this returns."""
        ticket, now = holder.ticket, self._now()
        tier = self._tier_of(ticket)
        self._remember(holder, booking := tier.submit(ticket, now))
        self.dispatch(flex_too=ticket.flex)
        if booking in tier.queue and (verdict := tier.refusal_on_arrival(booking, now)):
            refused, refusal = verdict
            self._end(refused).refused(refusal)

    def resume(self, holder: Holder, name: str) -> None:
        """Counts a lease that an earlier leader granted."""
        self._remember(holder, self._tier_of(holder.ticket).resume(holder.ticket, name, self._now()))

    def hand_off(self, holder: Holder, first_leg: FirstLeg) -> None:
        """Grants the second leg at once, even during a pause, since the first leg's KV is not kept long."""
        if booking := self._bookings.get(holder):
            replica = self.scheduler.hand_off(booking, first_leg, self._now())
            self._tell_recalled_flex()
            holder.granted(replica.name, replica.pool)
        self.dispatch()

    def prefilled(self, holder: Holder) -> None:
        if booking := self._bookings.get(holder):
            self._tier_of(holder.ticket).prefilled(booking, self._now())
        self.dispatch(flex_too=holder.ticket.flex)

    def finish(self, holder: Holder, answer: Answer | None) -> None:
        if booking := self._bookings.get(holder):
            self._end(booking, answer)
            self.dispatch(flex_too=holder.ticket.flex)

    def withdraw(self, holders: Iterable[Holder]) -> None:
        """Ends all of these leases before any of their slots is given out again."""
        for booking in filter(None, map(self._bookings.get, holders)):
            self._end(booking)
        self.dispatch()

    def pause(self, seconds: float) -> None:
        self._paused_until = self._now() + seconds

    def dispatch(self, *, flex_too: bool = False) -> None:
        """Flex work is looked at only on its own events and on ticks, so it costs standard work no CPU."""
        scheduler, flex = self.scheduler, self.scheduler.flex
        if not (scheduler.queue or flex.is_active):
            return
        now = self._now()
        started = scheduler.dispatch(now) if scheduler.queue and now >= self._paused_until else {}
        if flex_too and not scheduler.queue and now >= self._paused_until:
            started |= flex.dispatch(now)
        self._tell_recalled_flex()
        for booking, replica in started.items():
            self._holders[booking].granted(replica.name, replica.pool, booking.leg is Leg.FIRST)
        if (scheduler.queue or flex.is_active) and not self._tick_is_due:
            self._tick_is_due = True
            self._call_later(TICK_S, self._tick)

    def _tell_recalled_flex(self) -> None:
        """Call it before a grant, so that an engine has room by the time that it gets the new request."""
        for booking in self.scheduler.flex.take_recalled():
            if booking in self._holders:
                self._forget(booking).recalled()

    def recall_stalled_transfers(self) -> None:
        """Call it about once a second."""
        for booking in self.scheduler.stalled_transfers(self._now()):
            self._holders[booking].recalled()

    def _tick(self) -> None:
        self._tick_is_due = False
        self.dispatch(flex_too=True)
        now = self._now()
        for booking, refusal in (*self.scheduler.expired(now), *self.scheduler.flex.expired(now)):
            self._end(booking).refused(refusal)
