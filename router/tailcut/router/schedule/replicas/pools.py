"""The replicas that serve, and the pools that a request may run in."""

import bisect
import math
from collections.abc import Mapping

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.ticket import Ticket

_AWAIT_RETURN_S = 30.0
"""A worker that was ejected for passing trouble is back within this. One that is not may never be."""
_TOKENS_WITHIN_NOTICE = 600
"""An answer of this length ends within the 30 s of notice that clouds give, even at 50 ms a token."""


class Pools:
    """What the scheduler and its policy both need to know of the fleet."""

    def __init__(self, config: RouterConfig) -> None:
        self.routes = {pool.name: pool for pool in config.pools}
        self._long_prompt_tokens = config.routing.long_prompt_tokens
        self.names = [pool.name for pool in config.pools]
        self.homes = {pool.name: config.first_with_lengths_of(pool).name for pool in config.pools}
        """The home that each pool counts as. It is its own name, unless an earlier pool has its lengths."""
        self.shortest = [name for name, home in self.homes.items() if home == config.shortest.name]
        self._on_spot = {pool.name for pool in config.pools if pool.spot}
        self.replicas: dict[str, Replica] = {}
        """The replicas that serve, by name."""
        self.lent: set[Replica] = set()
        """The replicas that are lent to flex work. Standard work goes there only if it would otherwise
        wait."""
        self.slots = dict.fromkeys(self.names, 0)
        self.kv_tokens: dict[str, int] = {}
        """The KV of one worker, for each pool in which an engine has reported it."""
        self._config = config
        self._windows: dict[str, float] = {}
        """The largest context window of each pool. It is 0 where nothing is known."""
        self._not_saying: set[str] = set()
        """The pools with a replica whose window neither it nor the spec gives."""
        self._replicas_windows: list[int] = []
        """Each size of context window that some replica has, smallest first."""
        self._awaited: dict[Replica, float] = {}
        """Replicas that have lately left, each with the seconds for which its window still counts."""
        self.recount()

    def await_return_of(self, replica: Replica) -> None:
        """While the only large replica is away for a moment, a smaller one must not cut its requests."""
        self._awaited[replica] = _AWAIT_RETURN_S

    def stop_awaiting(self, span_s: float) -> bool:
        """Counts the time that has passed. Returns whether any replica is no longer awaited."""
        before = len(self._awaited)
        self._awaited = {each: left_s - span_s for each, left_s in self._awaited.items() if left_s > span_s}
        return len(self._awaited) < before

    def recount(self) -> None:
        """Call it after every change to `replicas`."""
        self.slots = dict.fromkeys(self.names, 0)
        reported = dict.fromkeys(self.names, 0)
        for replica in self.replicas.values():
            reported[replica.pool] = max(reported[replica.pool], replica.context_tokens or 0)
            self.slots[replica.pool] += replica.slots
        for replica in self._awaited:
            if replica.name not in self.replicas:
                reported[replica.pool] = max(reported[replica.pool], replica.context_tokens or 0)
        silent = {replica.pool for replica in self.replicas.values() if not replica.context_tokens}
        self._not_saying = {name for name in silent if not self.routes[name].context_tokens}
        self._windows = {name: reported[name] or self._expected_window(name, reported) for name in self.names}
        self._replicas_windows = sorted(
            {r.context_tokens for r in self.replicas.values() if r.context_tokens}
        )

    def _expected_window(self, name: str, reported: Mapping[str, int]) -> float:
        """For a pool whose engines have not said. With no length in the spec, it has the model's own."""
        route = self.routes[name]
        alike = [pool for pool in self.routes.values() if pool.target == route.target]
        models_own = max([reported[pool.name] for pool in alike if not pool.context_tokens], default=0)
        if route.context_tokens or not any(pool.context_tokens for pool in alike):
            return route.context_tokens or 0
        return models_own or math.inf

    def has_long_prompt(self, ticket: Ticket) -> bool:
        return ticket.prompt_tokens > self._long_prompt_tokens

    def is_short(self, ticket: Ticket) -> bool:
        return ticket.home in self.shortest and not self.has_long_prompt(ticket)

    def places_for(self, ticket: Ticket) -> tuple[tuple[str, ...], float]:
        """The pools that it may run in now, and its `least_context`.

        If it fits no window, it gets the largest, where the engine will answer. It waits while the pool that
        has that window is at zero replicas. A replica that has not said its window may be tried for anything.
        """
        names = self._planned_for(ticket, 0)
        needed = ticket.window_tokens
        if ticket.needs_largest_context or self._not_saying.isdisjoint(names):
            largest = max([self._windows[name] for name in names], default=0)
            needed = max(min(needed, largest), ticket.too_small_context + 1)
        fitting = (name for name in names if self._windows[name] >= needed or name in self._not_saying)
        pools = tuple(self._safe_for(ticket, [name for name in fitting if self.slots[name]]))
        # Just above the largest window that is too small, so that tickets with the same choices share a lane.
        too_small = bisect.bisect_left(self._replicas_windows, needed)
        return pools, self._replicas_windows[too_small - 1] + 1 if too_small else 0

    def allow(self, booking: Booking) -> None:
        """Notes where a request may run. One that avoids every replica is made to avoid none."""
        booking.pools, booking.least_context = self.places_for(booking.ticket)
        if booking.avoid and not any(replica.may_run(booking) for replica in self.replicas.values()):
            booking.avoid = ()

    def is_outdated(self, booking: Booking) -> bool:
        """Whether a change in the fleet may have changed where a waiting request can run."""
        noted = booking.pools, booking.least_context
        return bool(booking.avoid) or noted != self.places_for(booking.ticket)

    def can_run(self, ticket: Ticket) -> bool:
        """Whether some replica has its target and room for its context, however busy that is."""
        pools, least = self.places_for(ticket)
        return any(
            r.pool in pools and ticket.target in r.serves and (r.context_tokens or least) >= least
            for r in self.replicas.values()
        )

    def could_serve(self, ticket: Ticket) -> list[str]:
        """The pools that would take it as they are planned, whether or not they have replicas."""
        return self._safe_for(ticket, self._planned_for(ticket, ticket.window_tokens))

    def _safe_for(self, ticket: Ticket, names: list[str]) -> list[str]:
        """Keeps a stream off spot replicas, where there are others, if losing one would break it."""
        if not self._on_spot or ticket.continuable or ticket.flex or not ticket.streamed:
            return names
        if min(ticket.p90, ticket.max_tokens or ticket.p90) <= _TOKENS_WITHIN_NOTICE:
            return names
        return [name for name in names if name not in self._on_spot] or names

    def _planned_for(self, ticket: Ticket, context_tokens: float) -> list[str]:
        is_plain = ticket.needs_plain_decoding
        pools = self._config.pools_for(context_tokens, [ticket.target], needs_plain_decoding=is_plain)
        return [pool.name for pool in pools]
