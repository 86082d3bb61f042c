"""Decides how many replicas each pool should have, and says why.

Each model's need is shared among its pools by their demand. A pool also needs at least its demand of the
moment, with enough to spare to drain its backlog.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tailcut.core.scaling.counts import Counts
from tailcut.core.scaling.pools import LEAST_DEMAND, LEAST_HEADROOM, Count, Pools, PoolState
from tailcut.core.scaling.sizing import Sizing, spell_s
from tailcut.core.scaling.spill import PoolNeed, spill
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
    """Remembers each model's traffic and each pool's count between decisions."""

    def __init__(self, spec: Spec) -> None:
        self._pools = Pools(spec)
        self.counts = Counts(self._pools)
        self._sizings: dict[str, Sizing] = {}
        self._read_at: float | None = None

    def configure(self, spec: Spec) -> None:
        """Takes an edited spec. The counts and all that was learned stay, except an old objective's
        margin."""
        self._pools.configure(spec)
        self._sizings = {m: sizing for m, sizing in self._sizings.items() if m in self._pools.models.values()}
        for sizing in self._sizings.values():
            sizing.aim_for(spec.objective)

    def resume(self, name: str, replicas: int, margin: float | None, startup_s: float | None) -> None:
        """Starts a pool from what an earlier autoscaler left, unless this one already has it."""
        if name not in self._pools.states:
            self._pools.states[name] = PoolState(replicas, startup_s)
        if self._pools.models[name] not in self._sizings:
            self._sizings[self._pools.models[name]] = Sizing(self._pools.spec.objective, margin)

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
            pool.startup.observe(now, pool.count.replicas, pool.count.ready)
        self.counts.keep_to_limits(why)
        span_s, self._read_at = now - (now if self._read_at is None else self._read_at), now
        seen = windows is not None and span_s > 0 and all(name in windows for name in self._pools.specs)
        if windows is not None and seen:
            for model in self._sizings:
                self._assess(model, now, span_s, windows)
            self._spill()
            self.counts.grow(why)
            self.counts.learn_patience(
                now, span_s, any(p.wanted > before[n] for n, p in self._pools.states.items())
            )
            self.counts.shrink(now, why)
        else:
            self.counts.lost_sight()
        if self._pools.spec.scaling.mode == "auto":
            for pool in self._pools.states.values():
                pool.startup.observe(now, pool.wanted, pool.count.ready)
        return {name: self._decision(name, before[name], why.get(name), seen) for name in self._pools.specs}

    def _decision(self, name: str, before: int, why: str | None, seen: bool) -> Decision:
        pool, margin = self._pools.states[name], self._sizings[self._pools.models[name]].margin
        loading = f", {pool.loading} loading" if pool.loading else ""
        return Decision(
            replicas=pool.wanted,
            reason=f"{name} {before}→{pool.wanted}: {why}{loading}" if pool.wanted != before else None,
            demand=pool.demand if seen else None,
            headroom=pool.headroom,
            margin=margin.value,
            queue_wait_p95_s=pool.history.queue_wait_p95_s() if seen else None,
            startup_s=pool.startup.seconds,
            limited_by=pool.limited_by,
            unreachable=margin.unreachable,
        )

    def _pools_of(self, model: str) -> dict[str, PoolState]:
        return {name: pool for name, pool in self._pools.states.items() if self._pools.models[name] == model}

    def _assess(self, model: str, now: float, span_s: float, windows: Mapping[str, Window]) -> None:
        sizing, pools = self._sizings[model], self._pools_of(model)
        starts_s = [pool.startup.seconds for pool in pools.values() if pool.startup.seconds]
        start_s = min(LONGEST_START_S, max(starts_s or [p.startup.expected_s(now) for p in pools.values()]))
        ready = sum(pool.count.ready for pool in pools.values())
        is_coming = any(pool.loading > pool.count.stuck for pool in pools.values())
        is_held = any(pool.is_short_of_replicas for pool in pools.values())
        sizing.note_fleet(ready, is_coming=is_coming, is_held=is_held)
        sizing.add(now, span_s, {name: windows[name] for name in pools}, self._pools.slots, start_s)
        sizing.size(now, self.counts.scale_down_after_s())
        miss = sizing.miss
        for name, pool in pools.items():
            pool.history.add(now, span_s, windows[name], keep_s=spell_s(start_s))
            pool.demand = pool.history.demand(self._pools.slots[name])
            pool.miss = miss
            pool.ceiling = sizing.ceiling
            pool.is_out_of_reach = bool(sizing.margin.unreachable)
            to_drain = pool.history.to_drain(DRAIN_STARTS * start_s)
            at_least = pool.demand + max(LEAST_HEADROOM * pool.demand, to_drain)
            pool.own_need = max(at_least, sizing.need * sizing.forecast.shares.get(name, 0.0))
        if (demand := sum(pool.demand for pool in pools.values())) >= LEAST_DEMAND:
            need = sum(pool.own_need for pool in pools.values())
            for pool in pools.values():
                pool.headroom = need / demand - 1

    def _spill(self) -> None:
        needs = {
            name: PoolNeed(
                pool.own_need,
                self._pools.specs[name].max_replicas,
                pool.wanted,
                pool.count.stuck,
                pool.history.fitting or dict.fromkeys(self._pools.alike[name], 1.0),
            )
            for name, pool in self._pools.states.items()
        }
        spill(needs)
        for name, own in needs.items():
            pool = self._pools.states[name]
            pool.need = own.need
            pool.takes_from = [other for other in needs if name in needs[other].taken_by]
            pool.is_short_of_replicas = own.unmet > 0
            pool.limited_by = None
            if (own.unmet or own.taken_by) and (own.stuck or pool.wanted >= own.most):
                limit = "a lack of GPUs" if own.stuck else f"maxReplicas {own.most}"
                helpers = f", so its demand goes to {' and '.join(own.taken_by)}" if own.taken_by else ""
                pool.limited_by = limit + helpers
