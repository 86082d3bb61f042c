"""The replicas that serve, and the pools that a request may run in."""

import math

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.ticket import Ticket


class Pools:
    """What the scheduler and its policy both need to know of the fleet."""

    def __init__(self, config: RouterConfig) -> None:
        self.routes = {pool.name: pool for pool in config.pools}
        self._long_prompt_tokens = config.routing.long_prompt_tokens
        self.names = [pool.name for pool in config.pools]
        self.shortest = config.shortest.name
        self.replicas: dict[str, Replica] = {}
        """By URL."""
        self.lent: set[Replica] = set()
        """To flex work. Standard work goes there only when it would otherwise wait."""
        self.slots = dict.fromkeys(self.names, 0)
        self.context = dict.fromkeys(self.names, 0.0)
        """The smallest context window in each pool, and 0 while it has no replica."""
        self.kv_tokens: dict[str, int] = {}
        """Of one replica, for each pool in which an engine has said."""
        unplanned = math.inf if any(pool.context_tokens for pool in config.pools) else 0
        self._planned_context = {pool.name: pool.context_tokens or unplanned for pool in config.pools}

    def recount(self) -> None:
        """Must follow every change to `replicas`."""
        self.slots = dict.fromkeys(self.names, 0)
        self.context = dict.fromkeys(self.names, 0.0)
        for replica in self.replicas.values():
            window = replica.context_tokens or math.inf
            self.context[replica.pool] = min(self.context[replica.pool] or window, window)
            self.slots[replica.pool] += replica.slots

    def has_long_prompt(self, ticket: Ticket) -> bool:
        return ticket.prompt_tokens > self._long_prompt_tokens

    def is_short(self, ticket: Ticket) -> bool:
        return ticket.home == self.shortest and not self.has_long_prompt(ticket)

    def allowed(self, ticket: Ticket) -> tuple[str, ...]:
        """Pools of its target whose context fits. If none ever could, the largest: the engine will answer."""
        base = ticket.target.base
        same = [pool.name for pool in self.routes.values() if pool.target == base]
        largest = max((self.context[pool] or self._planned_context[pool] for pool in same), default=0)
        need = max(1, min(ticket.window_tokens, largest))
        pools = tuple(pool for pool in same if self.context[pool] >= need)
        return (ticket.home,) if ticket.home_only and ticket.home in pools else pools

    def allow(self, ticket: Ticket) -> None:
        """Writes where a ticket may run."""
        ticket.pools = self.allowed(ticket)
        if ticket.avoid and not any(map(ticket.may_run_on, self.replicas.values())):
            ticket.avoid = ()  # or it would wait for ever

    def can_run(self, ticket: Ticket) -> bool:
        """Whether some replica has its target and room for its context, however busy that is."""
        pools = self.allowed(ticket)
        return any(r.pool in pools and ticket.target in r.serves for r in self.replicas.values())

    def could_serve(self, ticket: Ticket) -> list[str]:
        """Like `allowed`, but of the pools as they are planned, whether or not they have replicas."""
        window, base = ticket.window_tokens, ticket.target.base
        return [
            pool.name
            for pool in self.routes.values()
            if pool.target == base and window <= (pool.context_tokens or window)
        ]
