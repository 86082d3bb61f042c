"""What the autoscaler knows about one pool: its recent demand and latency, and how long a replica takes."""

import statistics
from collections import deque
from collections.abc import Sequence

from tailcut.core.scaling.windows import Window
from tailcut.core.stats import Histogram, merged, quantile_s

USABLE_KV = 0.9


class History:
    """Recent windows, each with its end and its length."""

    def __init__(self) -> None:
        self._windows: deque[tuple[float, Window]] = deque()
        self._demand: deque[tuple[float, float, float, float]] = deque()
        self.latest = Window()

    def add(self, now: float, span_s: float, window: Window, latency_s: float, keep_s: float) -> None:
        self.latest = window
        self._windows.append((now, window))
        while self._windows[0][0] <= now - latency_s:
            self._windows.popleft()
        # Waiting requests hold no KV yet: they are taken to be like the running ones.
        kv = window.kv_tokens * window.slots / window.served_slots if window.served_slots else 0.0
        by_kv = kv / (USABLE_KV * window.kv_per_replica) if window.kv_per_replica else 0.0
        self._demand.append((now, span_s, window.slots, by_kv))
        while self._demand[0][0] < now - keep_s:
            self._demand.popleft()

    def replicas(self, slots: float, end: float, span_s: float) -> float | None:
        """Mean offered work over the span before `end`, in replicas: by slots or by KV, whichever is more."""
        seen = by_slots = by_kv = 0.0
        for at, length_s, busy, kv in reversed(self._demand):
            if at <= end - span_s:
                break
            if at <= end:
                seen += length_s
                by_slots += length_s * busy / slots
                by_kv += length_s * kv
        return max(0.0, by_slots, by_kv) / seen if seen else None

    def rise_per_s(self, slots: float, now: float, span_s: float) -> float:
        """The lesser rise over three spans in a row. A step shows in only one, so it is no trend."""
        new, middle, old = (self.replicas(slots, now - back * span_s, span_s) for back in range(3))
        if new is None or middle is None or old is None:
            return 0.0
        return max(0.0, min(new - middle, middle - old)) / span_s

    def p95_s(self, measure: str) -> float | None:
        """Requests that still wait count with their age, or a stuck pool would show nothing."""
        histograms: Sequence[Histogram] = [getattr(window, measure) for _, window in self._windows]
        return quantile_s(merged([*histograms, self.latest.waiting_ages]), 0.95)

    def seconds_per_token(self) -> float | None:
        tokens = sum(window.decode_tokens for _, window in self._windows)
        return sum(window.decode_seconds for _, window in self._windows) / tokens if tokens else None


class Startup:
    """Learns the time from asking for a replica to its being ready."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = seconds
        self._asked: deque[float] = deque()
        self._seen: deque[float] = deque([seconds] if seconds else [], maxlen=5)
        self._ready: int | None = None

    def observe(self, now: float, replicas: int, ready: int) -> None:
        for _ in range(min(len(self._asked), ready - (ready if self._ready is None else self._ready))):
            self._seen.append(now - self._asked.popleft())
            self.seconds = statistics.median_low(self._seen)  # one long wait for a GPU is no rule
        self._ready = ready
        loading = max(0, replicas - ready)
        while len(self._asked) > loading:
            self._asked.pop()
        self._asked.extend([now] * (loading - len(self._asked)))

    def expected_s(self, now: float) -> float:
        """Until a start has been seen, at least as long as the current one has taken."""
        return self.seconds or max(30.0, now - self._asked[0] if self._asked else 0.0)
