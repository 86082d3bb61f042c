"""Other routers' requests in this router's queue."""

import time
from dataclasses import dataclass

from tailcut.router.dispatcher import Dispatcher
from tailcut.router.peers import wire
from tailcut.router.ticket import Ticket


@dataclass(slots=True)
class _Remote:
    link: wire.Link
    number: int

    def granted(self, url: str, pool: int) -> None:
        self.link.send(wire.Granted(self.number, url, pool))

    def refused(self, reason: str) -> None:
        self.link.send(wire.Refused(self.number, reason))

    def asked_to_move(self) -> None:
        self.link.send(wire.Move(self.number))


class Guests:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._tickets: dict[wire.Link, dict[int, Ticket]] = {}

    def heard(self, link: wire.Link, message: wire.Message | None) -> None:
        dispatcher, tickets = self._dispatcher, self._tickets.setdefault(link, {})
        match message:
            case wire.Submit(number, age_s, fields, url):
                ticket = tickets[number] = Ticket(time.monotonic() - age_s, **fields)
                ticket.avoid = tuple(ticket.avoid)
                dispatcher.adopt(ticket, _Remote(link, number), url)
            case wire.Prefilled(number) if number in tickets:
                dispatcher.prefilled(tickets[number])
            case wire.Finish(number, tokens) if number in tickets:
                dispatcher.finish(tickets.pop(number), tokens)
            case None:  # its connections to workers have gone with it
                dispatcher.withdraw(self._tickets.pop(link).values())

    def close(self) -> None:
        for link in list(self._tickets):
            link.transport.abort()
