"""Other routers' leases, in this router's dispatcher."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from tailcut.core.ranks import replica_name, worker_and_rank
from tailcut.router.peers import messages
from tailcut.router.peers.link import Link
from tailcut.router.schedule.dispatcher import Dispatcher
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.ticket import Answer, FirstLeg, Ticket


@dataclass(slots=True, eq=False)
class _Remote:
    link: Link
    number: int
    ticket: Ticket

    def granted(self, name: str, pool: str, is_first_leg: bool = False) -> None:
        url, rank = worker_and_rank(name)
        self.link.send(messages.Granted(self.number, url, pool, is_first_leg, rank))

    def refused(self, refusal: Refusal) -> None:
        self.link.send(messages.Refused(self.number, refusal.value))

    def recalled(self) -> None:
        self.link.send(messages.Recalled(self.number))


class Leader:
    """Stands in for the leases of every router that follows this one."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._leases: dict[Link, dict[int, _Remote]] = {}

    def joined(self, link: Link) -> None:
        self._leases[link] = {}

    def heard(self, link: Link, message: messages.Message) -> None:
        leases = self._leases[link]
        match message:
            case messages.Submit(number=number):
                ticket = replace(message, arrival=time.monotonic() - message.age_s)
                lease = leases[number] = _Remote(link, number, ticket)
                if message.running_on:
                    self._dispatcher.resume(lease, replica_name(message.running_on, message.running_rank))
                else:
                    self._dispatcher.submit(lease)
            case messages.Prefilled(number) if number in leases:
                self._dispatcher.prefilled(leases[number])
            case messages.HandOff(number, cached_share, has_kv) if number in leases:
                self._dispatcher.hand_off(leases[number], FirstLeg(cached_share, has_kv))
            case messages.Finish(number, tokens, cached_share, reads, transfer_s) if number in leases:
                answer = Answer(tokens, cached_share, reads, transfer_s) if tokens else None
                self._dispatcher.finish(leases.pop(number), answer)

    def lost(self, link: Link) -> None:
        """Its connections to workers have gone with it."""
        self._dispatcher.withdraw(self._leases.pop(link, {}).values())

    def close(self) -> None:
        for link in list(self._leases):
            link.transport.abort()
