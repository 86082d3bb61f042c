"""Which answers have so far outrun their prediction that they should give way to short requests."""

from collections.abc import Iterable, Sequence

from tailcut.router.ticket import Ticket

OUTRUN_FACTOR = 4


def outrunning(
    running: Iterable[Ticket], waiting: Sequence[int], now: float, seconds_per_token: float, short_tokens: int
) -> list[Ticket]:
    """At most one for each of `waiting`, the short requests' priorities. None is named twice."""
    found = [
        ticket
        for ticket in (running if waiting else ())
        if ticket.movable
        and ticket.replica
        and ticket.replica.pool == 0
        and (now - ticket.started) / seconds_per_token
        > max(OUTRUN_FACTOR * ticket.predicted, ticket.p90, 2 * short_tokens)
        and ticket.priority >= min(waiting)
    ][: len(waiting)]
    for ticket in found:
        ticket.movable = False
    return found
