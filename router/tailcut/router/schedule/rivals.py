"""Other balancers' rules, for comparison. They ignore pools, and leave queueing to the engines."""

from tailcut.router.schedule.policy import Policy
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.ticket import Ticket


class Rival(Policy):
    """Sends each request on at once. Ties go to each replica in turn."""

    _turn = 0

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        raise NotImplementedError

    def choose(self, ticket: Ticket, now: float) -> Replica | None:
        pools = self.pools.allowed(ticket)
        replicas = [r for r in self.pools.replicas.values() if r.pool in pools and r.url not in ticket.avoid]
        if not replicas:
            return None
        self._turn += 1
        first = self._turn % len(replicas)
        return self.pick(ticket, replicas[first:] + replicas[:first])


class RoundRobin(Rival):
    """Each replica in turn."""

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        return replicas[0]


class LeastLoaded(Rival):
    """The replica with the fewest requests."""

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda replica: replica.in_flight)


RIVALS: dict[str, type[Rival]] = {"round-robin": RoundRobin, "least-loaded": LeastLoaded}
