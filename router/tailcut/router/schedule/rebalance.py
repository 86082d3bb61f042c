"""Moves answers that have far outrun their prediction out of the way of short requests.

The dispatcher recalls the lease of each answer that is named here. Its request then stops reading, and
queues `rest_of` its ticket as it would after a worker's death.
"""

from msgspec.structs import replace

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.ticket import Ticket

OUTRUN_FACTOR = 4
"""An answer this many times its prediction is past the predictor's usual error, and worth a second
prefill."""


def rest_of(ticket: Ticket, tokens: int, config: RouterConfig) -> Ticket:
    """The ticket for the rest of an answer that has given `tokens`, which is taken to be half of it."""
    return replace(
        ticket,
        home=config.longest.name,
        home_only=True,
        predicted=tokens,
        p90=2 * tokens,
        prompt_tokens=ticket.prompt_tokens + tokens,
        requeued=True,
    )


class Rebalancer:
    """Names the answers to move, each once."""

    def __init__(self, config: RouterConfig, scheduler: Scheduler) -> None:
        self._config = config
        self._scheduler = scheduler
        self._named: set[Booking] = set()

    def _has_outrun(self, booking: Booking, now: float) -> bool:
        ticket = booking.ticket
        tokens = (now - booking.started) / self._scheduler.costs.token_s
        short_tokens = self._config.shortest.up_to_tokens or 0
        return tokens > max(OUTRUN_FACTOR * ticket.predicted, ticket.p90, 2 * short_tokens)

    def _can_move(self, ticket: Ticket, pool: str) -> bool:
        in_the_way = pool == self._config.shortest.name and not ticket.home_only
        return in_the_way and ticket.continuable and ticket.target.base == self._config.target

    def to_move(self, now: float) -> list[Booking]:
        """At most one answer for each waiting short request, and none of a higher priority than those."""
        config, scheduler = self._config, self._scheduler
        if not (
            config.routing.rebalance and len(config.pools) > 1 and scheduler.pools.slots[config.longest.name]
        ):
            return []
        waiting = (booking.ticket for booking in scheduler.queue)
        priorities = [ticket.priority for ticket in waiting if scheduler.pools.is_short(ticket)]
        if not priorities:
            return []
        self._named &= scheduler.running.keys()
        highest = min(priorities)
        found = [
            booking
            for booking, replica in scheduler.running.items()
            if booking not in self._named
            and booking.ticket.priority >= highest
            and self._can_move(booking.ticket, replica.pool)
            and self._has_outrun(booking, now)
        ][: len(priorities)]
        self._named.update(found)
        return found
