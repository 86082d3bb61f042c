"""Other balancers' rules, for comparison. They ignore pools, and leave queueing to the engines.

In the simulator they see each engine's cache, queue and KV exactly. In a router they have its beliefs.
"""

from tailcut.router.schedule.policy import Policy
from tailcut.router.schedule.pools import Pools
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.schedule.timing import PRIOR


class Rival(Policy):
    """Sends each request on at once. Ties go to each replica in turn."""

    _turn = 0

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        raise NotImplementedError

    def choose(self, ticket: Ticket, now: float) -> Replica | None:
        replicas = list(filter(ticket.may_run_on, self.pools.replicas.values()))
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


def _cached_tokens(replica: Replica, ticket: Ticket) -> float:
    return replica.exact.cached_tokens(ticket.prefix) if replica.exact else replica.cached_tokens(ticket)


class _ByPrefill(Rival):
    """Counts, for each replica, the uncached tokens that were sent there and are not yet prefilled."""

    def __init__(self, pools: Pools) -> None:
        super().__init__(pools)
        self._uncached: dict[object, float] = {}

    def choose(self, ticket: Ticket, now: float) -> Replica | None:
        if replica := super().choose(ticket, now):
            self._uncached[ticket] = ticket.prompt_tokens - _cached_tokens(replica, ticket)
        return replica

    def ended(self, ticket: Ticket) -> None:
        self._uncached.pop(ticket, None)

    def queued_tokens(self, replica: Replica) -> float:
        return sum(
            [self._uncached.get(key, prefill.tokens) for key, prefill in replica.meter.prefills.items()]
        )

    def prefill_tokens(self, replica: Replica, ticket: Ticket) -> float:
        return self.queued_tokens(replica) + ticket.prompt_tokens - _cached_tokens(replica, ticket)


class LMetric(_ByPrefill):
    """The least prefill times requests (arXiv 2603.15202)."""

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda r: self.prefill_tokens(r, ticket) * (r.in_flight + 1))


class LlmdSticky(_ByPrefill):
    """llm-d's default: the least prefill among replicas that have most of the prompt, unless far behind."""

    CACHED_SHARE = 0.8
    MOST_BEHIND_S = 18

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        tokens = {replica: self.prefill_tokens(replica, ticket) for replica in replicas}
        sticky = [
            r for r in replicas if _cached_tokens(r, ticket) >= self.CACHED_SHARE * ticket.prompt_tokens
        ]
        best = min(replicas, key=tokens.__getitem__)
        if sticky:
            stuck = min(sticky, key=tokens.__getitem__)
            behind = self.queued_tokens(stuck) - self.queued_tokens(best)
            if behind * PRIOR.prompt <= self.MOST_BEHIND_S:
                return stuck
        return best


class LlmdWeighted(Rival):
    """llm-d's earlier default: 3 for the cached share, 2 for a short queue in the engine, and 2 for free
    KV."""

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        loads = {r: r.exact.load() if r.exact else (len(r.meter.prefills), r.kv_charged) for r in replicas}
        queues = [waiting for waiting, _ in loads.values()]
        longest, spread = max(queues), max(queues) - min(queues)

        def score(replica: Replica) -> float:
            waiting, kv_tokens = loads[replica]
            cached = _cached_tokens(replica, ticket) / max(1, ticket.prompt_tokens)
            free = 1 - kv_tokens / replica.kv_tokens if replica.kv_tokens else 1
            return 3 * cached + 2 * ((longest - waiting) / spread if spread else 1) + 2 * free

        return max(replicas, key=score)


class Dynamo(_ByPrefill):
    """The least prefill plus the KV of the running requests and this one."""

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        def cost(replica: Replica) -> float:
            more_kv = ticket.prompt_tokens - replica.cache.find_held(ticket.prefix)
            return self.prefill_tokens(replica, ticket) + replica.kv_charged + more_kv

        return min(replicas, key=cost)


RIVALS: dict[str, type[Rival]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "lmetric": LMetric,
    "llm-d-sticky": LlmdSticky,
    "llm-d-weighted": LlmdWeighted,
    "dynamo": Dynamo,
}
