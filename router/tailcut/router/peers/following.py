"""This router's leases, kept with whichever router leads."""

import itertools
import time
from collections.abc import Callable

from msgspec.structs import asdict, replace

from tailcut.core.ranks import replica_name
from tailcut.router.peers import messages
from tailcut.router.peers.link import BEAT_S, Link
from tailcut.router.schedule.dispatcher import Dispatcher
from tailcut.router.schedule.lease import Lease, State
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.ticket import Answer, FirstLeg, Ticket

SETTLE_S = 2 * BEAT_S
"""How long a new leader waits to be told what runs, before it gives out slots."""


class Follower:
    """Passes each lease to the leader's dispatcher, which may be this router's own."""

    def __init__(self, local: Dispatcher) -> None:
        self._local = local
        self.leader: Link | None = None
        """None while this router leads."""
        self._numbers: dict[Lease, int] = {}
        self._leases: dict[int, Lease] = {}
        self._counter = itertools.count()

    def submit(self, lease: Lease) -> None:
        number = self._numbers[lease] = next(self._counter)
        self._leases[number] = lease
        if self.leader:
            age_s = time.monotonic() - lease.ticket.arrival
            facts = asdict(lease.ticket)
            facts |= {"running_on": lease.url, "running_rank": lease.rank}
            self.leader.send(messages.Submit(number=number, age_s=age_s, **facts))
        elif lease.replica:
            self._local.resume(lease, lease.replica)
        else:
            self._local.submit(lease)

    def hand_off(self, lease: Lease, first_leg: FirstLeg) -> None:
        if self.leader:
            self.leader.send(messages.HandOff(self._numbers[lease], *first_leg))
        else:
            self._local.hand_off(lease, first_leg)

    def prefilled(self, lease: Lease) -> None:
        if self.leader:
            self.leader.send(messages.Prefilled(self._numbers[lease]))
        else:
            self._local.prefilled(lease)

    def finish(self, lease: Lease, answer: Answer | None) -> None:
        number = self._numbers.pop(lease)
        del self._leases[number]
        if self.leader:
            self.leader.send(messages.Finish(number, *(answer or ())))
        else:
            self._local.finish(lease, answer)

    def refuse_waiting(self, refusal_of: Callable[[Ticket], Refusal | None]) -> None:
        """Ends the wait of each of this router's own requests for which there is a refusal."""
        for lease in list(self._numbers):
            if lease.state is State.WAITING and (refusal := refusal_of(lease.ticket)):
                lease.refused(refusal)

    def turn_away_flex(self) -> None:
        """For a router that is shutting down. Spare time may be an hour away."""
        self.refuse_waiting(lambda ticket: Refusal.LEAVING if ticket.flex and not ticket.has_begun else None)

    def follow(self, leader: Link | None) -> None:
        """Takes every lease from the old leader and gives it to the new one, those that run first."""
        if self.leader:
            for number in self._leases:
                self.leader.send(messages.Finish(number))
        else:
            self._local.withdraw(self._numbers)
        self.leader = leader
        if leader is None:
            self._local.pause(SETTLE_S)
        for lease in sorted(self._numbers, key=lambda lease: lease.state is State.WAITING):
            if lease.state is not State.REFUSED:
                # Under a new number, so that a late answer to the old one is ignored.
                del self._leases[self._numbers[lease]]
                lease.ticket = replace(lease.ticket, requeued=True)
                self.submit(lease)
                if lease.state in (State.DECODING, State.RECALLED):
                    self.prefilled(lease)
                elif lease.state is State.BETWEEN_LEGS:
                    lease.stay()

    def heard(self, message: messages.Message) -> None:
        """From the leader."""
        match message:
            case messages.Granted(number, url, pool, is_first_leg, rank) if number in self._leases:
                self._leases[number].granted(replica_name(url, rank), pool, is_first_leg)
            case messages.Refused(number, reason) if number in self._leases:
                self._leases[number].refused(Refusal(reason))
            case messages.Recalled(number) if number in self._leases:
                self._leases[number].recalled()
