"""How many replicas each pool should have, and why. No I/O and no clock: the simulator runs it as it is.

1. `sizing.py` says what each model needs: enough for its bursts (`forecast.py`), with a margin that the p95
   steers (`margin.py`). That is shared among the model's pools by their demand.
2. A pool needs at least its demand of the moment, with enough over to drain its backlog.
3. What a pool cannot have goes to others (`spill.py`).
4. Needs become counts here. Pools lend to each other, so the sum of their needs is rounded up, not each of
   them: needs of 0.3, 1.4 and 2.2 take four replicas, not six.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tailcut.core.scaling import budget
from tailcut.core.scaling.demand import History, Startup
from tailcut.core.scaling.sizing import SHRINK_MARGIN, Sizing, spell_s
from tailcut.core.scaling.spill import PoolNeed, spill
from tailcut.core.scaling.windows import Window
from tailcut.core.spec.section import seconds
from tailcut.core.spec.service import Spec

LEAST_HEADROOM = 0.1
_LEAST_DEMAND = 0.01
LONGEST_START_S = 600.0
PATIENCE_MAX = 4.0
PATIENCE_MEMORY = 12
"""Both in units of scaleDownAfter."""
DRAIN_STARTS = 3
"""A backlog is spread over this many start times."""


@dataclass(frozen=True)
class Count:
    """A pool's replicas: those asked for, and those that serve."""

    replicas: int
    ready: int
    stuck: int = 0
    """Those that cannot be placed, as for lack of a GPU."""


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


class _Pool:
    def __init__(self, wanted: int, startup_s: float | None) -> None:
        self.wanted = wanted
        self.startup = Startup(startup_s)
        self.history = History()
        self.count = Count(wanted, wanted)
        self.demand = 0.0
        self.headroom = LEAST_HEADROOM
        """Of all the pools of its model, when there was last enough demand to compare with."""
        self.own_need = 0.0
        self.need = 0.0
        """With what it takes from pools that cannot meet theirs, and within its own limit."""
        self.takes_from: list[str] = []
        self.miss = ""
        self.limited_by: str | None = None
        self.is_short_of_replicas = False
        """A limit keeps some of its need from being met, here or elsewhere."""

    @property
    def loading(self) -> int:
        return max(0, self.count.replicas - self.count.ready)

    @property
    def spare(self) -> float:
        """Replicas beyond its need, or below zero those that it lacks. One that has no GPU is not spare."""
        return min(self.wanted - self.need, max(0.0, self.wanted - self.count.stuck - self.need))


class Autoscaler:
    """Remembers each model's traffic and each pool's count between decisions."""

    def __init__(self, spec: Spec) -> None:
        self._pools: dict[str, _Pool] = {}
        self._sizings: dict[str, Sizing] = {}
        """By model."""
        self._needs: deque[tuple[float, dict[str, float]]] = deque()
        self._read_at: float | None = None
        self._watching_since: float | None = None
        self._patience = 1.0
        self._shrunk_at = -math.inf
        self.allowance: float = math.inf
        """Its share of an endpoint's GPU budget."""
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Takes an edited spec. Counts stay, and so does what was learned, bar the margin for an old
        objective."""
        self._spec = spec
        self._specs = {pool.name: pool for pool in spec.pools}
        self._slots = {pool.name: spec.slots_of(pool) for pool in spec.pools}
        self._gpus = {pool.name: spec.gpus_of(pool) for pool in spec.pools}
        # The service's own model goes by no name, so that what is known of its traffic outlives a rollout.
        self._models = {
            pool.name: "" if spec.model_of(pool) == spec.model else pool.model or "" for pool in spec.pools
        }
        kinds = {pool.name: (spec.model_of(pool), spec.engine_of(pool).context_length) for pool in spec.pools}
        self._alike = {name: [other for other in kinds if kinds[other] == kinds[name]] for name in kinds}
        """The pools that can serve all of a pool's requests, itself among them."""
        self._pools = {name: pool for name, pool in self._pools.items() if name in self._specs}
        self._sizings = {m: sizing for m, sizing in self._sizings.items() if m in self._models.values()}
        for sizing in self._sizings.values():
            sizing.aim_for(spec.objective)

    def resume(self, name: str, replicas: int, margin: float | None, startup_s: float | None) -> None:
        """Starts a pool from what an earlier autoscaler left, unless this one already has it."""
        if name not in self._pools:
            self._pools[name] = _Pool(replicas, startup_s)
        if self._models[name] not in self._sizings:
            self._sizings[self._models[name]] = Sizing(self._spec.objective, margin)

    def decide(
        self, now: float, counts: Mapping[str, Count], windows: Mapping[str, Window] | None
    ) -> dict[str, Decision]:
        """`windows` covers the time since the last call. Without it, counts only keep to their limits."""
        for name in self._specs:
            self.resume(name, counts[name].replicas, None, None)
        before = {name: pool.wanted for name, pool in self._pools.items()}
        why: dict[str, str] = {}
        for name, pool in self._pools.items():
            pool.count = counts[name]
            pool.startup.observe(now, pool.count.replicas, pool.count.ready)
        self._keep_to_limits(why)
        span_s, self._read_at = now - (now if self._read_at is None else self._read_at), now
        seen = windows is not None and span_s > 0 and all(name in windows for name in self._specs)
        if windows is not None and seen:
            for model in self._sizings:
                self._assess(model, now, span_s, windows)
            self._spill()
            self._grow(why)
            self._learn_patience(now, span_s, any(p.wanted > before[n] for n, p in self._pools.items()))
            self._shrink(now, why)
        else:
            self._watching_since = None
        if self._spec.scaling.mode == "auto":
            for pool in self._pools.values():
                pool.startup.observe(now, pool.wanted, pool.count.ready)
        return {name: self._decision(name, before[name], why.get(name), seen) for name in self._specs}

    def _decision(self, name: str, before: int, why: str | None, seen: bool) -> Decision:
        pool, margin = self._pools[name], self._sizings[self._models[name]].margin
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

    def _pools_of(self, model: str) -> dict[str, _Pool]:
        return {name: pool for name, pool in self._pools.items() if self._models[name] == model}

    def _scale_down_after_s(self) -> float:
        return seconds(self._spec.scaling.scale_down_after) * self._patience

    def _assess(self, model: str, now: float, span_s: float, windows: Mapping[str, Window]) -> None:
        sizing, pools = self._sizings[model], self._pools_of(model)
        starts_s = [pool.startup.seconds for pool in pools.values() if pool.startup.seconds]
        start_s = min(LONGEST_START_S, max(starts_s or [p.startup.expected_s(now) for p in pools.values()]))
        ready = sum(pool.count.ready for pool in pools.values())
        is_coming = any(pool.loading > pool.count.stuck for pool in pools.values())
        is_held = any(pool.is_short_of_replicas for pool in pools.values())
        sizing.note_fleet(ready, is_coming=is_coming, is_held=is_held)
        sizing.add(now, span_s, {name: windows[name] for name in pools}, self._slots, start_s)
        sizing.size(now, self._scale_down_after_s())
        miss = sizing.miss
        for name, pool in pools.items():
            pool.history.add(now, span_s, windows[name], keep_s=spell_s(start_s))
            pool.demand = pool.history.demand(self._slots[name])
            pool.miss = miss
            to_drain = pool.history.to_drain(self._slots[name], DRAIN_STARTS * start_s)
            at_least = pool.demand + max(LEAST_HEADROOM * pool.demand, to_drain)
            pool.own_need = max(at_least, sizing.need * sizing.forecast.shares.get(name, 0.0))
        if (demand := sum(pool.demand for pool in pools.values())) >= _LEAST_DEMAND:
            need = sum(pool.own_need for pool in pools.values())
            for pool in pools.values():
                pool.headroom = need / demand - 1

    def _spill(self) -> None:
        needs = {
            name: PoolNeed(
                pool.own_need,
                self._specs[name].max_replicas,
                pool.wanted,
                pool.count.stuck,
                pool.history.fitting or dict.fromkeys(self._alike[name], 1.0),
            )
            for name, pool in self._pools.items()
        }
        spill(needs)
        for name, own in needs.items():
            pool = self._pools[name]
            pool.need = own.need
            pool.takes_from = [other for other in needs if name in needs[other].taken_by]
            pool.is_short_of_replicas = own.unmet > 0
            pool.limited_by = None
            if (own.unmet or own.taken_by) and (own.stuck or pool.wanted >= own.most):
                limit = "a lack of GPUs" if own.stuck else f"maxReplicas {own.most}"
                helpers = f", so its demand goes to {' and '.join(own.taken_by)}" if own.taken_by else ""
                pool.limited_by = limit + helpers

    def _gpus_over_budget(self, more: int = 0) -> bool:
        used = sum(pool.wanted * self._gpus[name] for name, pool in self._pools.items())
        return used + more > self._budget

    @property
    def _budget(self) -> float:
        return min(self.allowance, self._spec.scaling.gpu_budget or math.inf)

    @property
    def _budget_in_words(self) -> str:
        is_own = self._budget == self._spec.scaling.gpu_budget
        return (
            f"gpuBudget {self._budget}"
            if is_own
            else f"its share of the endpoint's gpuBudget, {self._budget}"
        )

    def claim(self, held_gpus: int) -> budget.Claim:
        """What it would do with a shared budget. Alike pools lend, so their needs are rounded up together."""
        pools, gpus = self._pools, self._gpus
        least = sum(pool.min_replicas * gpus[name] for name, pool in self._specs.items())
        needs = {name: max(pool.need, self._specs[name].min_replicas) for name, pool in pools.items()}
        groups = {tuple(self._alike[name]) for name in pools}
        need = sum(
            math.ceil(sum(needs[name] for name in group) - 1e-9) * max(gpus[n] for n in group)
            for group in groups
        )
        wanted = sum(pool.wanted * gpus[name] for name, pool in pools.items())
        if self._spec.scaling.mode != "auto":  # its counts are the user's
            return budget.Claim(self._spec.scaling.priority, held_gpus, held_gpus, held_gpus, held_gpus)
        need = min(need, self._spec.scaling.gpu_budget or need)
        return budget.Claim(
            self._spec.scaling.priority,
            least,
            need,
            wanted,
            held_gpus,
            step=max(1, *gpus.values()),
            demand=sum(pool.demand * gpus[name] for name, pool in pools.items()),
            rounding=max(0.0, need - sum(needs[name] * gpus[name] for name in pools)),
        )

    def _most_spare(self) -> str | None:
        """Of the pools that could give up GPUs, the one with most replicas beyond its need."""
        names = [
            name
            for name, pool in self._pools.items()
            if pool.wanted > self._specs[name].min_replicas and self._gpus[name]
        ]
        return max(names, key=lambda name: self._pools[name].wanted - self._pools[name].need, default=None)

    def _keep_to_limits(self, why: dict[str, str]) -> None:
        for name, pool in self._pools.items():
            low, high = self._specs[name].min_replicas, self._specs[name].max_replicas
            if not low <= pool.wanted <= high:
                why[name] = f"minReplicas is {low}" if pool.wanted < low else f"maxReplicas is {high}"
                pool.wanted = min(high, max(low, pool.wanted))
        while self._gpus_over_budget() and (name_over := self._most_spare()):
            self._pools[name_over].wanted -= 1
            why[name_over] = f"it is over {self._budget_in_words}"

    def _sized(self, name: str) -> str:
        pool = self._pools[name]
        taken = f", and what {' and '.join(pool.takes_from)} cannot take" if pool.takes_from else ""
        kept = f" with {pool.headroom:.0%} headroom" if pool.demand >= _LEAST_DEMAND else ""
        return f"demand {pool.demand:.1f} replicas{kept}{taken}"

    def _needs_own_replica(self, name: str) -> bool:
        """A pool borrows what like pools can spare, until it lacks so much that its requests suffer."""
        pool = self._pools[name]
        lack = pool.need - pool.wanted
        if lack <= 1e-9:
            return False
        spare = sum(self._pools[other].spare for other in self._alike[name])
        if spare < 0 or lack >= 2:
            return True
        return lack >= 1 and (bool(pool.miss) or pool.wanted == 0)

    def _donor_for(self, name: str) -> str | None:
        """A pool that would miss a replica far less than `name` does, once nothing is loading."""
        donor = self._most_spare()
        if donor is None or self._gpus[donor] < self._gpus[name]:
            return None
        if any(pool.loading for pool in self._pools.values()):
            return None
        lack = self._pools[name].need - self._pools[name].wanted
        donors_lack = self._pools[donor].need - (self._pools[donor].wanted - 1)
        return donor if donors_lack < lack - max(1.0, lack / 2) else None

    def _grow(self, why: dict[str, str]) -> None:
        """Adds one replica at a time, to the pool that lacks most."""
        pools = self._pools
        candidates = set(pools)
        while candidates:
            name = max(sorted(candidates), key=lambda name: pools[name].need - pools[name].wanted)
            pool = pools[name]
            if not self._needs_own_replica(name):
                candidates.remove(name)
            elif not self._gpus_over_budget(self._gpus[name]):
                pool.wanted += 1
                why[name] = pool.miss or self._sized(name)
            elif donor := self._donor_for(name):
                pools[donor].wanted -= 1
                why[donor] = f"{name} has more need of the GPU budget"
            else:
                pool.limited_by = self._budget_in_words
                pool.is_short_of_replicas = True
                candidates.remove(name)

    def _learn_patience(self, now: float, span_s: float, grew: bool) -> None:
        """A rise soon after a fall shows a wave, not an ebb: the next fall waits twice as long."""
        after_s = seconds(self._spec.scaling.scale_down_after)
        if grew and now - self._shrunk_at < after_s * self._patience:
            self._patience, self._shrunk_at = min(PATIENCE_MAX, 2 * self._patience), -math.inf
        self._patience = 1 + (self._patience - 1) * math.exp(-span_s / max(1, PATIENCE_MEMORY * after_s))

    def _shrink(self, now: float, why: dict[str, str]) -> None:
        """Removes what was not needed at any moment of scaleDownAfter, all of which must have been seen."""
        after_s = self._scale_down_after_s()
        self._needs.append((now, {name: pool.need for name, pool in self._pools.items()}))
        while self._needs[0][0] < now - after_s:
            self._needs.popleft()
        if self._watching_since is None:
            self._watching_since = now
        if now - self._watching_since < after_s:
            return
        spare = [name for name in self._pools if self._can_spare_one(name, self._need_of)]
        for name in sorted(spare, key=lambda name: self._most_needed([name]) - self._pools[name].wanted):
            while self._can_spare_one(name, self._most_needed):
                self._pools[name].wanted -= 1
                self._shrunk_at = now
                why[name] = f"{self._sized(name)} for {after_s:.0f} s"

    def _need_of(self, names: Sequence[str]) -> float:
        return sum(self._pools[name].need for name in names)

    def _most_needed(self, names: Sequence[str]) -> float:
        """By like pools together, during scaleDownAfter. A forecast that never came true does not count."""
        most = max(sum(needs.get(name, 0.0) for name in names) for _, needs in self._needs)
        return max(self._need_of(names), min(most, self._sizings[self._models[names[0]]].ceiling))

    def _can_spare_one(self, name: str, needed: Callable[[Sequence[str]], float]) -> bool:
        pool, alike = self._pools[name], self._alike[name]
        has_hope = not (pool.is_short_of_replicas or self._sizings[self._models[name]].margin.unreachable)
        if pool.wanted <= self._specs[name].min_replicas or (pool.miss and has_hope):
            return False
        if pool.takes_from and pool.wanted - 1 < pool.need:
            return False
        left = sum(self._pools[other].wanted for other in alike) - 1
        return left >= needed(alike) * SHRINK_MARGIN and needed([name]) - (pool.wanted - 1) < 0.9
