"""What Tailcut is compared with in the simulator, beyond its own round-robin and least-loaded policies."""

import math
from collections import deque
from collections.abc import Mapping

from tailcut.core.scaling.autoscaler import Count, Decision
from tailcut.core.scaling.windows import Window
from tailcut.router.schedule.affinity import cached_tokens
from tailcut.router.schedule.replica import Replica
from tailcut.router.schedule.rivals import Rival
from tailcut.router.schedule.ticket import Ticket


class PureAffinity(Rival):
    """The replica with the longest cached prefix, however busy.

    One block that every prompt opens with does not count, or all would go to the first replica.
    """

    def pick(self, ticket: Ticket, replicas: list[Replica]) -> Replica:
        return max(replicas, key=lambda r: (max(512, cached_tokens(r, ticket.prefix)), -r.in_flight))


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
