"""One round of scaling, as the operator, `tailcut up` and the simulator all run it.

Each of them counts its replicas, collects the routers' reports, calls `step`, and gives every pool the size
that comes back. How replicas are started and stopped is all that differs between them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tailcut.core.scaling import budget
from tailcut.core.scaling.autoscaler import Autoscaler, Decision
from tailcut.core.scaling.pools import Count
from tailcut.core.scaling.windows import Window, Windows
from tailcut.core.spec.service import Spec
from tailcut.core.stats import RouterStats

Rule = Callable[[float, Mapping[str, Count], Mapping[str, Window] | None], Mapping[str, Decision]]
"""Takes the time, and each pool's count and latest window. Benchmarks put other autoscalers' rules here."""


class Round(NamedTuple):
    """What came of one step. The mappings are by pool."""

    sizes: dict[str, int]
    """The replicas to have now. In recommend mode, these are the counts as they were."""
    decisions: Mapping[str, Decision]
    windows: Mapping[str, Window] | None
    """The traffic since the step before. It is None until every router has been read twice in a row."""
    warnings: list[str]
    """What has newly come to keep the service from its objective, in words."""


class ScalingLoop:
    """What one service's scaling remembers from one round to the next."""

    def __init__(self, spec: Spec, rule: Rule | None = None) -> None:
        self._spec = spec
        self.autoscaler = Autoscaler(spec)
        self._rule = rule or self.autoscaler.decide
        self._windows = Windows()
        self._troubles: set[str] = set()
        self.allowance = math.inf
        """The most GPUs that it may ask for, as its share of an endpoint's budget."""

    def configure(self, spec: Spec) -> None:
        """Takes an edited spec."""
        self._spec = spec
        self.autoscaler.configure(spec)

    def claim(self, held_gpus: int) -> budget.Claim:
        """What it asks of a budget that it shares with other services."""
        return self.autoscaler.counts.claim(held_gpus)

    def step(self, now: float, counts: Mapping[str, Count], reports: Sequence[RouterStats]) -> Round:
        """Give it the reports of all routers, or none. A part of the demand would look like a fall."""
        windows = self._windows.advance(reports, list(counts))
        self.autoscaler.counts.allowance = self.allowance
        decisions = self._rule(now, counts, windows)
        acts = self._spec.scaling.mode == "auto"
        sizes = {pool: (decisions[pool] if acts else count).replicas for pool, count in counts.items()}
        return Round(sizes, decisions, windows, self._new_troubles(decisions))

    def _new_troubles(self, decisions: Mapping[str, Decision]) -> list[str]:
        troubles = {}
        for pool, decision in decisions.items():
            if decision.limited_by:
                troubles[f"{pool} is held"] = f"{pool} is held by {decision.limited_by}"
            if why := decision.unreachable:
                troubles["unreachable"] = f"no number of replicas would meet the objective: {why}"
        known, self._troubles = self._troubles, set(troubles)
        return [words for kind, words in troubles.items() if kind not in known]


def share_budget(gpus: int, held_gpus: Mapping[ScalingLoop, int]) -> None:
    """Sets the allowance of each of the loops that share a budget within one process."""
    claims = {str(number): loop.claim(held) for number, (loop, held) in enumerate(held_gpus.items())}
    for loop, share in zip(held_gpus, budget.shares(gpus, claims).values(), strict=True):
        loop.allowance = share
