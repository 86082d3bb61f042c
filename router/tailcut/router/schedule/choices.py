"""Frees the slots of choices that have ended, while the rest of their request goes on.

An unstreamed reply does not show when one of its choices ends. But an engine reports how many sequences it
has, so any shortfall is taken from the requests with several choices. It is worked out anew from each report.
Where an engine reports no count, half of a request's choices are taken to end between two reports.
"""

from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.ticket import Ticket

_ON_ITS_WAY_S = 0.5
"""An engine may not yet count a request that was sent less than this long ago."""


def recount(replica: Replica, several: list[Ticket], sequences: int | None, now: float) -> None:
    """`several` are the replica's requests with several choices, and `sequences` the engine's own count."""
    arrived = [ticket for ticket in several if now - ticket.started > _ON_ITS_WAY_S]
    if sequences is None:
        for ticket in arrived:
            replica.set_ended_choices(ticket, ticket.ended_choices + ticket.open_choices // 2, now)
        return
    sent = replica.in_flight + sum(ticket.ended_choices for ticket in arrived)
    on_their_way = sum(ticket.choices for ticket in several if now - ticket.started <= _ON_ITS_WAY_S)
    missing = max(0, sent - on_their_way - sequences)
    for ticket in arrived:
        replica.set_ended_choices(ticket, min(missing, ticket.choices - 1), now)
        missing -= ticket.ended_choices
