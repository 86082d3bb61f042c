"""A lease's states, with the real dispatcher and ledger on a fake clock."""

from stack import config_of, ticket_of

from tailcut.router.schedule.dispatcher import Dispatcher
from tailcut.router.schedule.lease import Lease, State
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.router.schedule.ticket import Answer


class OneSlot:
    def __init__(self):
        self.config, self.now = config_of(router={"maxQueue": 1}), 0.0
        self.scheduler = Scheduler(self.config)
        self.scheduler.roster.add(Replica("a", "long", 1, frozenset([self.config.target])), 0)
        self.dispatcher = Dispatcher(self.scheduler, lambda: self.now, lambda *_: None)
        self.ledger = Ledger(self.config, self.scheduler.costs)

    def open(self):
        ticket = ticket_of(self.now)
        lease = Lease(ticket, self.dispatcher, self.ledger, lambda: self.now, lambda _: None)
        lease.open()
        return lease


def test_ending_a_lease_in_any_state_gives_back_all_that_it_held():
    fleet = OneSlot()
    leases = running, waiting, _ = [fleet.open() for _ in range(3)]
    assert [lease.state for lease in leases] == [State.PREFILLING, State.WAITING, State.REFUSED]
    fleet.now = 2
    running.prefilled()
    running.complete(Answer(5), first_token_at=1)
    assert (waiting.state, waiting.url, waiting.pool) == (State.PREFILLING, "a", "long")
    fleet.now = 3
    for lease in leases:
        lease.end()
    stats = fleet.ledger.snapshot(9)["short"]
    assert (stats.requests, stats.running, stats.slot_seconds, stats.waiting_ages) == (3, 0, 3, {})
    assert not fleet.scheduler.running


def test_a_refused_request_still_counts_as_demand():
    fleet = OneSlot()
    refused = [fleet.open() for _ in range(3)][-1]
    refused.end()
    assert fleet.ledger.snapshot(0)["short"].shed_slot_seconds > 0


def test_what_comes_at_the_wrong_time_changes_nothing():
    fleet = OneSlot()
    lease = fleet.open()
    lease.recalled()
    lease.granted("b", "short")
    assert (lease.state, lease.url) == (State.PREFILLING, "a")
    lease.end()
    lease.prefilled()
    assert lease.state is State.ENDED
