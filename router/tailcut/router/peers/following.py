"""This router's requests, kept in the queue of whichever router leads."""

import itertools
import time
from dataclasses import dataclass

from tailcut.router.dispatcher import Dispatcher, Owner
from tailcut.router.peers import wire
from tailcut.router.ticket import GIVEN_FIELDS, Ticket

SETTLE_S = 2 * wire.BEAT_S
"""How long a new leader waits to be told what runs, before it gives out slots."""


@dataclass(slots=True)
class _Claim:
    """Stands between a ticket's owner and the queue, to remember what was granted."""

    number: int
    ticket: Ticket
    owner: Owner
    url: str = ""
    is_prefilled: bool = False
    is_refused: bool = False

    def granted(self, url: str, pool: int) -> None:
        self.url = url
        self.owner.granted(url, pool)

    def refused(self, reason: str) -> None:
        self.is_refused = True
        self.owner.refused(reason)

    def asked_to_move(self) -> None:
        self.owner.asked_to_move()


class SharedQueue:
    def __init__(self, local: Dispatcher) -> None:
        self._local = local
        self.leader: wire.Link | None = None
        """None while this router leads."""
        self._claims: dict[Ticket, _Claim] = {}
        self._by_number: dict[int, _Claim] = {}
        self._numbers = itertools.count()

    def submit(self, ticket: Ticket, owner: Owner) -> None:
        """The owner may hear at once. Whatever it hears, it must call `finish`."""
        claim = _Claim(next(self._numbers), ticket, owner)
        self._claims[ticket] = self._by_number[claim.number] = claim
        self._tell(claim)

    def _tell(self, claim: _Claim) -> None:
        if self.leader:
            fields = {name: getattr(claim.ticket, name) for name in GIVEN_FIELDS}
            self.leader.send(
                wire.Submit(claim.number, time.monotonic() - claim.ticket.arrival, fields, claim.url)
            )
        else:
            self._local.adopt(claim.ticket, claim, claim.url)

    def prefilled(self, ticket: Ticket) -> None:
        if claim := self._claims.get(ticket):
            claim.is_prefilled = True
            self.leader.send(wire.Prefilled(claim.number)) if self.leader else self._local.prefilled(ticket)

    def finish(self, ticket: Ticket, tokens: int = 0) -> None:
        claim = self._by_number.pop(self._claims.pop(ticket).number)
        self.leader.send(wire.Finish(claim.number, tokens)) if self.leader else self._local.finish(
            ticket, tokens
        )

    def follow(self, leader: wire.Link | None) -> None:
        if leader is self.leader:
            return
        if self.leader:
            for number in self._by_number:
                self.leader.send(wire.Finish(number, 0))
        else:
            self._local.withdraw(self._claims)
        self.leader = leader
        if leader is None:
            self._local.pause(SETTLE_S)
        for claim in sorted(self._claims.values(), key=lambda claim: not claim.url):
            if not claim.is_refused:
                claim.number = self._renumbered(claim)
                claim.ticket.admitted = True
                self._tell(claim)
                if claim.is_prefilled:
                    self.prefilled(claim.ticket)

    def _renumbered(self, claim: _Claim) -> int:
        """So that a late answer to an earlier submission is ignored."""
        number = next(self._numbers)
        self._by_number[number] = self._by_number.pop(claim.number)
        return number

    def heard(self, message: wire.Message) -> None:
        """From the leader."""
        match message:
            case wire.Granted(number, url, pool) if number in self._by_number:
                self._by_number[number].granted(url, pool)
            case wire.Refused(number, reason) if number in self._by_number:
                self._by_number[number].refused(reason)
            case wire.Move(number) if number in self._by_number:
                self._by_number[number].asked_to_move()
