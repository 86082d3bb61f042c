"""What the scheduler asks of a policy."""

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import Replica


class Policy:
    """Chooses a replica for each request. The other methods are for a policy that keeps counts of its own."""

    keeps_to_slots = False
    """Whether it never gives a replica more than its slots. Requests beyond those wait inside engines, and
    count towards `maxQueue` there."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools

    def choose(self, booking: Booking, now: float) -> Replica | None:
        """Returns None to leave the request waiting. To hand it off, it also sets the booking's `leg`."""
        raise NotImplementedError

    def choose_second_leg(self, booking: Booking, producer: Replica, now: float) -> Replica:
        """It may not wait, so the replica of the first leg is always a valid answer."""
        return producer

    def can_place_any(self, now: float) -> bool:
        return True

    def arrived(self, booking: Booking, now: float) -> None:
        pass

    def started(self, booking: Booking) -> None:
        pass

    def ended(self, booking: Booking, *, had_started: bool) -> None:
        pass

    def refresh(self, replica: Replica) -> None:
        """It is called after every change to a replica's counts."""
