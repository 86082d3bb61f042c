"""Decides how many replicas each pool should have, and says why.

Pools are sized in groups, one for each model and role. A group's need is shared among its pools by their
demand. A pool also needs at least its demand of the moment, with enough to spare to drain its backlog.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tailcut.core.scaling.buying import set_needs
from tailcut.core.scaling.counts import Counts
from tailcut.core.scaling.pools import LEAST_DEMAND, LEAST_HEADROOM, Count, Group, Pools, PoolState
from tailcut.core.scaling.sizing import Sizing, spell_s
from tailcut.core.scaling.windows import Window
from tailcut.core.spec.service import Spec

LONGEST_START_S = 600.0
"""A slower start is taken for this long, since no forecast further ahead is worth buying GPUs for."""
DRAIN_STARTS = 3
"""A backlog is spread over this many start times. Clearing it faster buys replicas that then stand idle."""


@dataclass(frozen=True)
class Decision:
    """What the autoscaler wants for one pool, and what it saw."""

    replicas: int
    reason: str | None
    """Set when `replicas` has just changed."""
    demand: float | None = None
    headroom: float = LEAST_HEADROOM
    margin: float = 0.0
    queue_wait_p95_s: float | None = None
    startup_s: float | None = None
    limited_by: str | None = None
    unreachable: str | None = None
    """Why no number of replicas would meet the objective."""


class Autoscaler:
    """Remembers each group's traffic and each pool's count between decisions."""

    def __init__(self, spec: Spec) -> None:
        self._pools = Pools(spec)
        self.counts = Counts(self._pools)
        self._sizings: dict[Group, Sizing] = {}
        self._read_at: float | None = None

    def configure(self, spec: Spec) -> None:
        """Takes an edited spec. The counts and all that was learned stay, except an old objective's
        margin."""
        self._pools.configure(spec)
        self._sizings = {g: sizing for g, sizing in self._sizings.items() if g in self._pools.groups.values()}
        for sizing in self._sizings.values():
            sizing.aim_for(spec.objective.goal())

    def resume(self, name: str, replicas: int, margin: float | None, startup_s: float | None) -> None:
        """Starts a pool from what an earlier autoscaler left, unless this one already has it."""
        if name not in self._pools.states:
            self._pools.states[name] = PoolState(replicas, startup_s)
        if (group := self._pools.groups[name]) not in self._sizings:
            self._sizings[group] = Sizing(self._pools.spec.objective.goal(), group.role, margin)

    def decide(
        self, now: float, counts: Mapping[str, Count], windows: Mapping[str, Window] | None
    ) -> dict[str, Decision]:
        """`windows` covers the time since the last call. Without it, counts only keep to their limits."""
        for name in self._pools.specs:
            self.resume(name, counts[name].replicas, None, None)
        before = {name: pool.wanted for name, pool in self._pools.states.items()}
        why: dict[str, str] = {}
        for name, pool in self._pools.states.items():
            pool.count = counts[name]
            self._time_start(name, now, pool.count.replicas)
        self.counts.keep_to_limits(why)
        span_s, self._read_at = now - (now if self._read_at is None else self._read_at), now
        seen = windows is not None and span_s > 0 and all(name in windows for name in self._pools.specs)
        if windows is not None and seen:
            for group in self._sizings:
                self._assess(group, now, span_s, windows)
            set_needs(self._pools, {group: sizing.token_s for group, sizing in self._sizings.items()})
            self.counts.grow(why)
            self.counts.learn_patience(
                now, span_s, any(p.wanted > before[n] for n, p in self._pools.states.items())
            )
            self.counts.shrink(now, why)
        else:
            self.counts.lost_sight()
        if self._pools.spec.scaling.mode == "auto":
            for name, pool in self._pools.states.items():
                self._time_start(name, now, pool.wanted)
        return {name: self._decision(name, before[name], why.get(name), seen) for name in self._pools.specs}

    def _time_start(self, name: str, now: float, replicas: int) -> None:
        """A wait for a node is part of a start, except on spot, where it may last for hours."""
        pool = self._pools.states[name]
        without_node = pool.count.stuck if self._pools.specs[name].spot else 0
        pool.startup.observe(now, replicas - without_node, pool.count.ready)

    def _decision(self, name: str, before: int, why: str | None, seen: bool) -> Decision:
        pool, sizing = self._pools.states[name], self._sizings[self._pools.groups[name]]
        loading = f", {pool.loading} loading" if pool.loading else ""
        return Decision(
            replicas=pool.wanted,
            reason=f"{name} {before}→{pool.wanted}: {why}{loading}" if pool.wanted != before else None,
            demand=pool.demand if seen else None,
            headroom=pool.headroom,
            margin=sizing.margin.value,
            queue_wait_p95_s=pool.history.queue_wait_p95_s() if seen else None,
            startup_s=pool.startup.seconds,
            limited_by=pool.limited_by,
            unreachable=sizing.unreachable,
        )

    def _assess(self, group: Group, now: float, span_s: float, windows: Mapping[str, Window]) -> None:
        groups, sizing = self._pools.groups, self._sizings[group]
        pools = {name: pool for name, pool in self._pools.states.items() if groups[name] == group}
        # A request's times are counted for its home, and both roles have a part in them.
        felt = [windows[name] for name in groups if name in pools or (group.role and groups[name].role)]
        slots = {name: self._pools.slots_that_fill(name) for name in pools}
        starts_s = [pool.startup.seconds for pool in pools.values() if pool.startup.seconds]
        start_s = min(LONGEST_START_S, max(starts_s or [p.startup.expected_s(now) for p in pools.values()]))
        ready = sum(pool.count.ready * pool.worth for pool in pools.values())
        is_coming = any(pool.loading > pool.count.stuck for pool in pools.values())
        is_held = any(pool.is_short_of_replicas for pool in pools.values())
        sizing.note_fleet(ready, is_coming=is_coming, is_held=is_held)
        sizing.add(now, span_s, {name: windows[name] for name in pools}, felt, slots, start_s)
        sizing.size(now, self.counts.scale_down_after_s())
        miss = sizing.miss
        for name, pool in pools.items():
            pool.history.add(now, span_s, windows[name], keep_s=spell_s(start_s))
            pool.demand = pool.history.demand(slots[name])
            pool.miss = miss
            pool.ceiling = sizing.ceiling
            pool.is_out_of_reach = bool(sizing.unreachable)
            waiting = sum(w.times.waiting for w in (felt if group.role else [windows[name]]))
            to_drain = pool.history.to_drain(DRAIN_STARTS * start_s, waiting)
            at_least = pool.demand + max(LEAST_HEADROOM * pool.demand, to_drain)
            share = sizing.forecast.shares.get(name, 0.0)
            pool.own_need = max(at_least, sizing.need * share)
            pool.steady_need = max(pool.demand, sizing.steady_need * share)
        if (demand := sum(pool.demand for pool in pools.values())) >= LEAST_DEMAND:
            need = sum(pool.own_need for pool in pools.values())
            for pool in pools.values():
                pool.headroom = need / demand - 1
