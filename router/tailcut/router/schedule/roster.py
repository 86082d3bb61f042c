"""The replicas that serve, what runs on each, and how much each may be given.

The scheduler decides where a request goes. This keeps the books that it decides from, and corrects them with
what the engines report.
"""

import functools
from collections.abc import Callable

from tailcut.core.target import Target
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.meter import Meter
from tailcut.router.schedule.flex.tier import Flex
from tailcut.router.schedule.queue.order import Queue
from tailcut.router.schedule.replicas import choices
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.pools import Pools
from tailcut.router.schedule.replicas.replica import MANY_WAITING, Replica
from tailcut.router.schedule.replicas.speeds import Speeds
from tailcut.router.schedule.replicas.unseen import UnseenPrefills


class Roster:
    """It calls `refresh` when a replica's room may have changed, and `fleet_changed` when a replica has come,
    has gone, or serves other models."""

    def __init__(
        self,
        pools: Pools,
        costs: Costs,
        flex: Flex,
        queue: Queue,
        refresh: Callable[[Replica], None],
        fleet_changed: Callable[[], None],
    ) -> None:
        self._pools = pools
        self._costs = costs
        self._flex = flex
        self._queue = queue
        self._refresh = refresh
        self._fleet_changed = fleet_changed
        self.replicas = pools.replicas
        self.running: dict[Booking, Replica] = {}
        self.unseen_prefills = UnseenPrefills()
        self._with_several_choices: dict[Booking, None] = {}
        """Those of the running requests that have more than one choice."""
        self._ramping: set[Replica] = set()
        self._speeds = Speeds(costs)

    def add(self, replica: Replica, now: float) -> None:
        """A replica that comes back keeps the count of what still runs on it."""
        self.remove(replica.name)
        self.replicas[replica.name] = self._metered(replica)
        for booking, before in [each for each in self.running.items() if each[1].name == replica.name]:
            self.running[booking] = replica
            booking.seen_from_start = False
            was_prefilled = booking not in before.meter.prefills
            replica.start(booking, self._costs.timings[replica.pool], now)
            if was_prefilled:
                replica.prefilled(booking, now)
        replica.serving = True
        self._costs.ranks[replica.pool] = replica.ranks
        replica.role = self._pools.routes[replica.pool].role
        self._note_kv(replica)
        self._flex.add_replica(replica)
        self._ramping.add(replica)
        self._set_limit(replica, now)
        self._fleet_changed()

    def _metered(self, replica: Replica) -> Replica:
        replica.meter = Meter(
            self._pools.routes[replica.pool].step_tokens, functools.partial(self._speeds.observe, replica)
        )
        return replica

    def remove(self, name: str) -> None:
        """Gives it no more work. What runs on it goes on."""
        if replica := self.replicas.pop(name, None):
            replica.serving = False
            replica.limit = 0
            self._ramping.discard(replica)
            self._flex.remove_replica(replica)
            self._refresh(replica)
            replica.cache.most_evicted_blocks = 0
            replica.cache.evict_to(0)
            self._pools.await_return_of(replica)
            self._fleet_changed()

    def set_targets(self, name: str, serves: frozenset[Target]) -> None:
        if replica := self.replicas.get(name):
            replica.serves = serves
            self._fleet_changed()

    def report(self, name: str, report: Report, now: float) -> None:
        """Takes an engine's own figures."""
        if (replica := self.replicas.get(name)) is None:
            return
        replica.kv_tokens = report.kv_tokens or replica.kv_tokens
        self._note_kv(replica, max(1.0, replica.checks.kv_scale) if report.kv_is_uneven else 1.0)
        flex = self._flex.spares[name].flex
        if several := [booking for booking in self._with_several_choices if self.running[booking] is replica]:
            sequences = None if report.sequences is None else report.sequences - flex.in_flight
            choices.recount(replica, several, sequences, now)
        replica.take_report(report, flex, self._waiting_share, now)
        if replica.checks.prefill_belief < 1:
            for key, prefill in replica.meter.prefills.items():
                if isinstance(key, Booking) and not prefill.is_seen:
                    self.unseen_prefills.expect(key, replica.prefills_end_at(now))
        self._find_slots(replica, report, now)
        self._flex.take_report(name, report, now)
        self._set_limit(replica, now)

    def _find_slots(self, replica: Replica, report: Report, now: float) -> None:
        if finder := replica.slot_finder:
            is_prefilling = replica.meter.is_prefilling(now)
            finder.take_report(report, is_prefilling=is_prefilling, router_has_a_queue=bool(self._queue))
            if finder.slots != replica.slots:
                replica.slots = finder.slots
                self._pools.recount()
                alike = [each.slots for each in self.replicas.values() if each.pool == replica.pool]
                self._costs.slots[replica.pool] = replica.ranks * min(alike)

    @property
    def _waiting_share(self) -> float:
        return len(self._queue) / max(1, len(self._queue) + len(self.running))

    def _note_kv(self, replica: Replica, overstated_by: float = 1.0) -> None:
        """The autoscaler sizes a pool by this. It counts whole workers."""
        if replica.kv_tokens:
            self._pools.kv_tokens[replica.pool] = round(replica.ranks * replica.kv_tokens / overstated_by)

    def review_speeds(self, now: float) -> None:
        """Changes the limits of the replicas that have turned out slow, or have recovered."""
        many_wait = self._waiting_share > MANY_WAITING
        for replica in self._speeds.review(self.replicas.values(), now, many_wait=many_wait):
            self._set_limit(replica, now)

    def ramp_up(self, now: float) -> None:
        """Raises the limits of the replicas that have only just joined."""
        for replica in list(self._ramping):
            self._set_limit(replica, now)

    def _set_limit(self, replica: Replica, now: float) -> None:
        replica.update_limit(now)
        if replica.ramp_from is None:
            self._ramping.discard(replica)
        self._refresh(replica)

    def named(self, name: str, pool: str) -> Replica:
        """For a replica that is leaving or not yet known, this is a stand-in that takes no new work."""
        return self.replicas.get(name) or self._metered(Replica(name, pool, 0, frozenset()))

    def put_on(self, booking: Booking, replica: Replica, now: float) -> None:
        """Call it once the replica has started the booking."""
        self._refresh(replica)
        self.running[booking] = replica
        if booking.ticket.choices > 1:
            self._with_several_choices[booking] = None
        self._flex.standard_started(replica, now)

    def take_off(self, booking: Booking, now: float) -> None:
        replica = self.running.pop(booking)
        self._with_several_choices.pop(booking, None)
        replica.stop(booking, now)
        self._flex.standard_ended(replica, now)
        self._refresh(replica)
