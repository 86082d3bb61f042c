"""Other balancers' rules, for comparison. They know pools only by their roles, and never queue a request.

In the simulator they see each engine's cache, queue and KV exactly. In a router they have its beliefs.
"""

from tailcut.core.spec.router import Routing
from tailcut.router.schedule.booking import Booking, Leg
from tailcut.router.schedule.costs.timing import PRIOR
from tailcut.router.schedule.place.policy import Policy
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import Replica


class Rival(Policy):
    """Sends each request on at once. Ties go to each replica in turn."""

    def __init__(self, pools: Pools, routing: Routing) -> None:
        super().__init__(pools)
        self._turn = 0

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

    def __init__(self, pools: Pools, routing: Routing) -> None:
        super().__init__(pools, routing)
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


class _ByThreshold(_ByPrefill):
    """Picks a decode replica, and has a prefill replica compute the prompt if enough of it is uncached there.

    Each is picked by the rule of the class that this is mixed into.
    """

    USUAL_THRESHOLD_TOKENS = 2048

    def __init__(self, pools: Pools, routing: Routing) -> None:
        super().__init__(pools, routing)
        given = routing.pd_threshold_tokens
        self.threshold_tokens = self.USUAL_THRESHOLD_TOKENS if given is None else given
        self._consumers: dict[Booking, Replica] = {}

    def hands_off(self, uncached_tokens: float, prompt_tokens: int) -> bool:
        return uncached_tokens >= self.threshold_tokens

    def pick(self, booking: Booking, replicas: list[Replica]) -> Replica:
        ticket = booking.ticket
        producers = [replica for replica in replicas if replica.role == "prefill"]
        consumer = super().pick(booking, [r for r in replicas if r.role != "prefill"] or replicas)
        uncached_tokens = ticket.prompt_tokens - _cached_tokens(consumer, booking)
        is_possible = producers and consumer.role == "decode" and ticket.may_hand_off
        if not (is_possible and self.hands_off(uncached_tokens, ticket.prompt_tokens)):
            return consumer
        booking.leg = Leg.FIRST
        self._consumers[booking] = consumer
        return super().pick(booking, producers)

    def choose_second_leg(self, booking: Booking, producer: Replica, now: float) -> Replica:
        consumer = self._consumers.pop(booking, producer)
        return consumer if consumer.serving else producer

    def ended(self, booking: Booking, *, had_started: bool) -> None:
        super().ended(booking, had_started=had_started)
        self._consumers.pop(booking, None)


class LlmdPd(_ByThreshold, LlmdSticky):
    """llm-d with prefill and decode apart."""


class DynamoPd(_ByThreshold, Dynamo):
    """Dynamo with prefill and decode apart. It also hands off any prompt that is mostly uncached."""

    UNCACHED_SHARE = 0.7

    def hands_off(self, uncached_tokens: float, prompt_tokens: int) -> bool:
        is_mostly_new = uncached_tokens >= self.UNCACHED_SHARE * prompt_tokens
        return is_mostly_new or super().hands_off(uncached_tokens, prompt_tokens)


RIVALS: dict[str, type[Rival]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "lmetric": LMetric,
    "llm-d-sticky": LlmdSticky,
    "llm-d-weighted": LlmdWeighted,
    "dynamo": Dynamo,
    "llm-d-pd": LlmdPd,
    "dynamo-pd": DynamoPd,
}
