"""How many replicas each pool should have, and why. No I/O and no clock: the simulator runs it as it is.

    need = (demand + what a rising trend adds during one start + backlog to drain) * (1 + headroom)

Demand says how much. The p95 can only say "more", so it steers the headroom. Pools lend to each other, so
the sum of their needs is rounded up, not each of them: needs of 0.3, 1.4 and 2.2 take four replicas, not six.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from tailcut.core.scaling.demand import History, Startup
from tailcut.core.scaling.windows import Window
from tailcut.core.spec.section import seconds
from tailcut.core.spec.service import Pool, Spec
from tailcut.core.stats import in_words

_MEASURE_NAMES = {"queue_wait": "queue-wait", "first_token": "time-to-first-token", "total": "total-time"}

HEADROOM_START = 0.25
HEADROOM_MIN = 0.1
HEADROOM_MAX = 2.0
HEADROOM_STEP = 0.04
HEADROOM_DECAY_PER_START = 0.02
CHANCE_DEVIATIONS = 2.5
CHANCE_MAX = 0.4
PATIENT_S = 5.0
"""A queue that forms by chance clears within this time, so a longer objective needs no headroom for it."""
EXTRA_SHARE = 0.12
"""The most that trend and backlog add to demand. More would be bought for minutes and be idle on arrival."""
LASTING = 1.5
"""In windows of the p95."""
SHRINK_MARGIN = 1.03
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


@dataclass(frozen=True)
class Decision:
    """What the autoscaler wants for one pool, and what it saw."""

    replicas: int
    reason: str | None
    """Set when `replicas` has just changed."""
    demand: float | None
    headroom: float
    queue_wait_p95_s: float | None
    startup_s: float | None
    limited_by: str | None


class _Pool:
    def __init__(self, wanted: int, headroom: float | None, startup_s: float | None) -> None:
        self.wanted = wanted
        self.headroom = HEADROOM_START if headroom is None else headroom
        self.startup = Startup(startup_s)
        self.history = History()
        self.usable_slots = math.inf
        """Fewer than it has, when a fuller engine misses the objective on time per token."""
        self.demand = self.need = 0.0
        self.steered_at = self.lacked_at = -math.inf
        self.last_backlog = 0.0
        self.miss = ""
        self.met_at = math.inf
        self.loading = 0
        self.limited_by: str | None = None


class Autoscaler:
    """Remembers each pool's demand and headroom between decisions."""

    def __init__(self, spec: Spec) -> None:
        self._pools: dict[str, _Pool] = {}
        self._needs: deque[tuple[float, dict[str, float]]] = deque()
        self._read_at: float | None = None
        self._watching_since: float | None = None
        self._patience = 1.0
        self._shrunk_at = -math.inf
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Takes an edited spec. Counts and all that was learned stay."""
        self._spec = spec
        self._specs = {pool.name: pool for pool in spec.pools}
        self._slots = {pool.name: spec.slots_of(pool) for pool in spec.pools}
        self._gpus = {pool.name: spec.gpus_of(pool) for pool in spec.pools}
        kinds = {pool.name: (spec.model_of(pool), spec.engine_of(pool).context_length) for pool in spec.pools}
        self._alike = {name: [other for other in kinds if kinds[other] == kinds[name]] for name in kinds}
        """The pools that can serve all of a pool's requests, itself among them."""
        self._pools = {name: pool for name, pool in self._pools.items() if name in self._specs}

    def resume(self, name: str, replicas: int, headroom: float | None, startup_s: float | None) -> None:
        """Starts a pool from what an earlier autoscaler left, unless this one already has it."""
        self._pools.setdefault(name, _Pool(replicas, headroom, startup_s))

    def decide(
        self, now: float, counts: Mapping[str, Count], windows: Mapping[str, Window] | None
    ) -> dict[str, Decision]:
        """`windows` covers the time since the last call. Without it, counts only keep to their limits."""
        for name in self._specs:
            self.resume(name, counts[name].replicas, None, None)
        before = {name: pool.wanted for name, pool in self._pools.items()}
        why: dict[str, str] = {}
        for name, pool in self._pools.items():
            pool.startup.observe(now, counts[name].replicas, counts[name].ready)
            pool.loading = max(0, counts[name].replicas - counts[name].ready)
        self._keep_to_limits(why)
        span_s, self._read_at = now - (now if self._read_at is None else self._read_at), now
        seen = windows is not None and span_s > 0 and all(name in windows for name in self._specs)
        if windows is not None and seen:
            ready = sum(counts[name].ready for name in self._specs)
            needed = sum(pool.need for pool in self._pools.values())
            lacking = ready < needed or any(pool.loading for pool in self._pools.values())
            for name, pool in self._pools.items():
                self._assess(self._specs[name], pool, now, span_s, windows[name], lacking)
            self._grow(why)
            self._learn_patience(now, span_s, any(p.wanted > before[n] for n, p in self._pools.items()))
            self._shrink(now, why)
        else:
            self._watching_since = None
        if self._spec.scaling.mode == "auto":
            for name, pool in self._pools.items():
                pool.startup.observe(now, pool.wanted, counts[name].ready)
        return {name: self._decision(name, before[name], why.get(name), seen) for name in self._specs}

    def _decision(self, name: str, before: int, why: str | None, seen: bool) -> Decision:
        pool = self._pools[name]
        loading = f", {pool.loading} loading" if pool.loading else ""
        return Decision(
            replicas=pool.wanted,
            reason=f"{name} {before}→{pool.wanted}: {why}{loading}" if pool.wanted != before else None,
            demand=pool.demand if seen else None,
            headroom=pool.headroom,
            queue_wait_p95_s=pool.history.p95_s("queue_wait") if seen else None,
            startup_s=pool.startup.seconds,
            limited_by=pool.limited_by,
        )

    def _assess(
        self, spec: Pool, pool: _Pool, now: float, span_s: float, window: Window, lacking: bool
    ) -> None:
        # Every span follows the start time: there is no use in seeing faster than one can act.
        start_s = min(600.0, pool.startup.expected_s(now))
        level_s = min(90.0, max(8.0, start_s / 2))
        recent_s = max(6.0, level_s / 3)
        pool.history.add(now, span_s, window, recent_s, keep_s=9 * level_s)
        pool.miss = ""
        if lacking:
            pool.lacked_at = now
        self._steer_headroom(pool, now, span_s, start_s, recent_s)
        self._steer_slots(pool, now, recent_s)
        pool.headroom = max(pool.headroom, self._least_headroom())
        slots = min(self._slots[spec.name], pool.usable_slots)
        pool.demand = pool.history.replicas(slots, now, level_s) or 0.0
        pool.met_at = min(now, pool.met_at) if pool.miss else now
        # A burst is over before a replica can start, so only a miss that lasts hurries the estimate.
        if LASTING * recent_s < now - pool.met_at < level_s:
            pool.demand = max(pool.demand, pool.history.replicas(slots, now, now - pool.met_at) or 0.0)
        trend = pool.history.rise_per_s(slots, now, 3 * level_s) * (start_s + level_s / 2)
        backlog = window.backlog_slot_seconds / slots / (DRAIN_STARTS * start_s)
        need = (pool.demand + min(trend + backlog, max(0.5, EXTRA_SHARE * pool.demand))) * (1 + pool.headroom)
        pool.limited_by = (
            f"maxReplicas {spec.max_replicas}" if need > spec.max_replicas <= pool.wanted else None
        )
        pool.need = min(need, spec.max_replicas)

    def _least_headroom(self) -> float:
        """Chance alone moves the number of busy slots by its square root. No miss is needed to learn that."""
        busy = sum((pool.demand or 0) * self._slots[name] for name, pool in self._pools.items())
        is_tight = self._spec.objective.goal()[1] < PATIENT_S
        return min(CHANCE_MAX, CHANCE_DEVIATIONS / math.sqrt(busy)) if is_tight and busy > 1 else 0.0

    def _steer_headroom(
        self, pool: _Pool, now: float, span_s: float, start_s: float, recent_s: float
    ) -> None:
        measure, objective_s = self._spec.objective.goal()
        p95_s, wait_s = pool.history.p95_s(measure) or 0.0, pool.history.p95_s("queue_wait") or 0.0
        backlog, last_backlog = pool.history.latest.backlog_slot_seconds, pool.last_backlog
        pool.last_backlog = backlog
        # More replicas shorten only the queue's part of a latency.
        if p95_s > objective_s and wait_s > objective_s / 10:
            pool.miss = f"{_MEASURE_NAMES[measure]} p95 {in_words(p95_s)} over {in_words(objective_s)}"
            if backlog < last_backlog and now - pool.lacked_at < 2 * recent_s:
                pool.lacked_at = now
            # A miss is the headroom's only if all that was asked for was there, and an old backlog is gone.
            if now - max(pool.lacked_at, pool.steered_at) >= recent_s and not pool.limited_by:
                step = max(HEADROOM_STEP, 0.25 / max(1, sum(p.wanted for p in self._pools.values()) - 1))
                pool.headroom, pool.steered_at = min(HEADROOM_MAX, pool.headroom + step), now
        elif p95_s < objective_s / 2 or wait_s < objective_s / 20:
            keep = math.exp(-HEADROOM_DECAY_PER_START * span_s / start_s)
            pool.headroom = HEADROOM_MIN + (pool.headroom - HEADROOM_MIN) * keep

    def _steer_slots(self, pool: _Pool, now: float, recent_s: float) -> None:
        objective, pace_s = self._spec.objective.time_per_output_token, pool.history.seconds_per_token()
        if objective is None:
            pool.usable_slots = math.inf
        elif pace_s and pace_s > seconds(objective):
            pool.miss = pool.miss or f"{pace_s * 1000:.1f} ms a token over {objective}"
            # So many at once were too slow. Requests spread over every pool, hence the fleet's mean.
            busy = sum(p.history.latest.served_slots for p in self._pools.values())
            running = busy / max(1, sum(p.wanted - p.loading for p in self._pools.values()))
            if now - max(pool.lacked_at, pool.steered_at) >= recent_s and not pool.limited_by:
                pool.usable_slots, pool.steered_at = max(1.0, min(pool.usable_slots, running) * 0.95), now
        elif pace_s and pace_s < 0.85 * seconds(objective) and now - pool.steered_at >= 4 * recent_s:
            pool.usable_slots, pool.steered_at = pool.usable_slots * 1.05, now

    def _gpus_over_budget(self, more: int = 0) -> bool:
        used = sum(pool.wanted * self._gpus[name] for name, pool in self._pools.items())
        return used + more > (self._spec.scaling.gpu_budget or math.inf)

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
            why[name_over] = f"the GPU budget is {self._spec.scaling.gpu_budget}"

    def _sized(self, pool: _Pool) -> str:
        return f"demand {pool.demand:.1f} replicas with {pool.headroom:.0%} headroom"

    def _needs_own_replica(self, name: str) -> bool:
        """A pool borrows what like pools can spare, until it lacks so much that its requests suffer."""
        pool = self._pools[name]
        lack = pool.need - pool.wanted
        if lack <= 1e-9:
            return False
        spare = sum(self._pools[other].wanted - self._pools[other].need for other in self._alike[name])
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
                why[name] = pool.miss or self._sized(pool)
            elif donor := self._donor_for(name):
                pools[donor].wanted -= 1
                why[donor] = f"{name} has more need of the GPU budget"
            else:
                pool.limited_by = f"gpuBudget {self._spec.scaling.gpu_budget}"
                candidates.remove(name)

    def _learn_patience(self, now: float, span_s: float, grew: bool) -> None:
        """A rise soon after a fall shows a wave, not an ebb: the next fall waits twice as long."""
        after_s = seconds(self._spec.scaling.scale_down_after)
        if grew and now - self._shrunk_at < after_s * self._patience:
            self._patience, self._shrunk_at = min(PATIENCE_MAX, 2 * self._patience), -math.inf
        self._patience = 1 + (self._patience - 1) * math.exp(-span_s / max(1, PATIENCE_MEMORY * after_s))

    def _shrink(self, now: float, why: dict[str, str]) -> None:
        """Removes what was not needed at any moment of scaleDownAfter, all of which must have been seen."""
        after_s = seconds(self._spec.scaling.scale_down_after) * self._patience
        self._needs.append((now, {name: pool.need for name, pool in self._pools.items()}))
        while self._needs[0][0] < now - after_s:
            self._needs.popleft()
        if self._watching_since is None:
            self._watching_since = now
        if now - self._watching_since < after_s or any(
            pool.miss and not pool.limited_by for pool in self._pools.values()
        ):
            return
        peaks = {name: max(needs.get(name, 0.0) for _, needs in self._needs) for name in self._pools}
        for name in sorted(peaks, key=lambda name: peaks[name] - self._pools[name].wanted):
            pool, alike = self._pools[name], self._alike[name]
            peak = max(sum(needs.get(other, 0.0) for other in alike) for _, needs in self._needs)
            while (
                pool.wanted > self._specs[name].min_replicas
                and sum(self._pools[other].wanted for other in alike) - 1 >= peak * SHRINK_MARGIN
                and peaks[name] - (pool.wanted - 1) < 0.9
            ):
                pool.wanted, self._shrunk_at = pool.wanted - 1, now
                why[name] = f"{self._sized(pool)} for {after_s:.0f} s"
