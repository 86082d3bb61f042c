"""What Tailcut's autoscaler is compared with in the simulator."""

import math
from collections import deque
from collections.abc import Mapping

from tailcut.core.scaling.autoscaler import Count, Decision
from tailcut.core.scaling.windows import Window


class Hpa:
    """Kubernetes' rule for one pool, on running plus waiting requests or on waiting ones alone."""

    def __init__(self, setpoint: float, *, running: bool, mean_s: float, hold_s: float, most: int) -> None:
        self._setpoint, self._running, self._hold_s, self._most = setpoint, running, hold_s, most
        self._samples: deque[float] = deque(maxlen=round(mean_s / 5))
        self._wishes: deque[tuple[float, int]] = deque()

    def decide(
        self, now: float, counts: Mapping[str, Count], windows: Mapping[str, Window] | None
    ) -> dict[str, Decision]:
        [(name, count)] = counts.items()
        wish = count.replicas
        if windows:
            window = windows[name]
            self._samples.append(sum(window.waiting_ages.values()) + window.running * self._running)
            needed = sum(self._samples) / len(self._samples) / self._setpoint
            if abs(needed / count.replicas - 1) > 0.1:
                wish = min(self._most, max(1, math.ceil(needed)))
        self._wishes.append((now, wish))
        while self._wishes[0][0] < now - self._hold_s:
            self._wishes.popleft()
        replicas = max(wish, min(count.replicas, max(held for _, held in self._wishes)))
        return {name: Decision(replicas, None, None, 0, None, None, None)}
