"""What Tailcut's autoscaler is compared with in the simulator."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tailcut.core.scaling.autoscaler import Decision
from tailcut.core.scaling.pools import Count
from tailcut.core.scaling.windows import Window

EVERY_S = 4
_TOLERANCE = 0.1


def _waiting(window: Window) -> float:
    return window.times.waiting


METRICS: dict[str, Callable[[Window], float]] = {
    "running": lambda window: window.running + _waiting(window),
    "waiting": _waiting,
    "KV": lambda window: window.kv_tokens,
}
"""Running requests count the waiting ones too, as KubeAI's and Knative's do. KV is in tokens."""


class Rule(NamedTuple):
    """The settings of one of Kubernetes' HorizontalPodAutoscalers."""

    metric: str
    setpoint: float
    """The value of the metric that it aims at, for each replica."""
    mean_s: float
    hold_s: float
    """The scale-down stabilisation window."""
    most: int

    def __str__(self) -> str:
        return f"{self.metric} {self.setpoint:.3g}, {self.mean_s:g} s mean, {self.hold_s:g} s hold"


class Hpa:
    """Runs a rule on one pool."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._samples: deque[float] = deque(maxlen=round(rule.mean_s / EVERY_S))
        self._wishes: deque[tuple[float, int]] = deque()
        """The recent wishes that no later one has matched or passed, so the first is the highest."""

    def replicas(self, now: float, replicas: int, sample: float) -> int:
        rule, wish = self._rule, replicas
        self._samples.append(sample)
        needed = sum(self._samples) / len(self._samples) / rule.setpoint
        if abs(needed / replicas - 1) > _TOLERANCE:
            wish = min(rule.most, max(1, math.ceil(needed)))
        while self._wishes and self._wishes[-1][1] <= wish:
            self._wishes.pop()
        self._wishes.append((now, wish))
        while self._wishes[0][0] < now - rule.hold_s:
            self._wishes.popleft()
        return max(wish, min(replicas, self._wishes[0][1]))

    def decide(
        self, now: float, counts: Mapping[str, Count], windows: Mapping[str, Window] | None
    ) -> dict[str, Decision]:
        [(name, count)] = counts.items()
        if not windows:
            return {name: Decision(count.replicas, None)}
        sample = METRICS[self._rule.metric](windows[name])
        return {name: Decision(self.replicas(now, count.replicas, sample), None)}
