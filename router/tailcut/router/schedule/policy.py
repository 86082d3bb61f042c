"""What the scheduler asks of a policy."""

from tailcut.router.schedule.pools import Pools
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.ticket import Ticket


class Policy:
    """Chooses a replica for each request. The other methods are for a policy that keeps counts of its own."""

    keeps_to_slots = False
    """If not, requests beyond the slots wait inside engines, and count towards `maxQueue` there."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools

    def choose(self, ticket: Ticket, now: float) -> Replica | None:
        """None leaves the request waiting."""
        raise NotImplementedError

    def can_place_any(self, now: float) -> bool:
        return True

    def arrived(self, ticket: Ticket, now: float) -> None:
        pass

    def started(self, ticket: Ticket) -> None:
        pass

    def ended(self, ticket: Ticket) -> None:
        pass

    def refresh(self, replica: Replica) -> None:
        """Follows every change to a replica's counts."""
