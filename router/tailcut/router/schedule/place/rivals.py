"""Other balancers' rules, for comparison. They ignore pools, and leave queueing to the engines.

In the simulator they see each engine's cache, queue and KV exactly. In a router they have its beliefs.
"""

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.timing import PRIOR
from tailcut.router.schedule.place.policy import Policy
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import Replica


class Rival(Policy):
    """Sends each request on at once. Ties go to each replica in turn."""

    _turn = 0

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        raise NotImplementedError

    def choose(self, booking: Booking, now: float) -> Replica | None:
        replicas = [replica for replica in self.pools.replicas.values() if replica.may_run(booking)]
        if not replicas:
            return None
        self._turn += 1
        first = self._turn % len(replicas)
        return self.pick(booking, replicas[first:] + replicas[:first])


class RoundRobin(Rival):
    """Each replica in turn."""

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        return replicas[0]


class LeastLoaded(Rival):
    """The replica with the fewest requests."""

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda replica: replica.in_flight)


def _cached_tokens(replica: Replica, booking: Booking) -> float:
    return (
        replica.exact.cached_tokens(booking.ticket.prefix)
        if replica.exact
        else replica.cached_tokens(booking)
    )


class _ByPrefill(Rival):
    """Counts, for each replica, the uncached tokens that were sent there and are not yet prefilled."""

    def __init__(self, pools: Pools) -> None:
        super().__init__(pools)
        self._uncached: dict[object, float] = {}

    def choose(self, booking: Booking, now: float) -> Replica | None:
        if replica := super().choose(booking, now):
            self._uncached[booking] = booking.ticket.prompt_tokens - _cached_tokens(replica, booking)
        return replica

    def ended(self, booking: Booking, *, had_started: bool) -> None:
        self._uncached.pop(booking, None)

    def queued_tokens(self, replica: Replica) -> float:
        return sum(
            [self._uncached.get(key, prefill.tokens) for key, prefill in replica.meter.prefills.items()]
        )

    def prefill_tokens(self, replica: Replica, booking: Booking) -> float:
        return self.queued_tokens(replica) + booking.ticket.prompt_tokens - _cached_tokens(replica, booking)


class LMetric(_ByPrefill):
    """The least prefill times requests (arXiv 2603.15202)."""

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda r: self.prefill_tokens(r, booking) * (r.in_flight + 1))


class LlmdSticky(_ByPrefill):
    """llm-d's default: the least prefill among replicas that have most of the prompt, unless far behind."""

    CACHED_SHARE = 0.8
    MOST_BEHIND_S = 18

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        tokens = {replica: self.prefill_tokens(replica, booking) for replica in replicas}
        sticky = [
            r
            for r in replicas
            if _cached_tokens(r, booking) >= self.CACHED_SHARE * booking.ticket.prompt_tokens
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

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        loads = {r: r.exact.load() if r.exact else (len(r.meter.prefills), r.kv_charged) for r in replicas}
        queues = [waiting for waiting, _ in loads.values()]
        longest, spread = max(queues), max(queues) - min(queues)

        def score(replica: Replica) -> float:
            waiting, kv_tokens = loads[replica]
            cached = _cached_tokens(replica, booking) / max(1, booking.ticket.prompt_tokens)
            free = 1 - kv_tokens / replica.kv_tokens if replica.kv_tokens else 1
            return 3 * cached + 2 * ((longest - waiting) / spread if spread else 1) + 2 * free

        return max(replicas, key=score)


class Dynamo(_ByPrefill):
    """The least prefill plus the KV of the running requests and this one."""

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        def cost(replica: Replica) -> float:
            more_kv = booking.ticket.prompt_tokens - replica.cache.find_held(booking.ticket.prefix)
            return self.prefill_tokens(replica, booking) + replica.kv_charged + more_kv

        return min(replicas, key=cost)


RIVALS: dict[str, type[Rival]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "lmetric": LMetric,
    "llm-d-sticky": LlmdSticky,
    "llm-d-weighted": LlmdWeighted,
    "dynamo": Dynamo,
}
