"""Frees the slots of choices that have ended, while the rest of their request goes on.

An unstreamed reply does not show when one of its choices ends. But an engine reports how many sequences it
has, so any shortfall is taken from the requests with several choices. It is worked out anew from each report.
Where an engine reports no count, half of a request's choices are taken to end between two reports.
"""

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.replicas.replica import Replica

_ON_ITS_WAY_S = 0.5
"""An engine may not yet count a request that was sent less than this long ago."""


def recount(replica: Replica, several: list[Booking], sequences: int | None, now: float) -> None:
    """`several` are the replica's requests with several choices, and `sequences` the engine's own count."""
    arrived = [booking for booking in several if now - booking.started > _ON_ITS_WAY_S]
    if sequences is None:
        for booking in arrived:
            replica.set_ended_choices(booking, booking.ended_choices + booking.open_choices // 2, now)
        return
    sent = replica.in_flight + sum(booking.ended_choices for booking in arrived)
    on_their_way = sum(
        booking.ticket.choices for booking in several if now - booking.started <= _ON_ITS_WAY_S
    )
    missing = max(0, sent - on_their_way - sequences)
    for booking in arrived:
        replica.set_ended_choices(booking, min(missing, booking.ticket.choices - 1), now)
        missing -= booking.ended_choices
