"""What the autoscaler knows about one pool: its recent demand and waits, and how long a replica takes."""

import math
import statistics
from collections import Counter, deque

from tailcut.core.scaling.windows import Window
from tailcut.core.stats import merged, quantile_s
from tailcut.core.work import Work


class History:
    """A pool's latest windows."""

    def __init__(self) -> None:
        self._windows: deque[tuple[float, float, Window]] = deque()
        """Each entry has the window's end, its length in seconds, and the window."""
        self.latest = Window()
        self.fitting: dict[str, float] = {}
        """The share of its latest work that each pool could have served."""
        self.work = Work()
        """Its latest work. Only the proportions mean anything, and they outlast an idle time."""

    def add(self, now: float, span_s: float, window: Window, keep_s: float) -> None:
        self.latest = window
        if window.work != Work():
            self.work = window.work.plus(self.work, math.exp(-span_s / keep_s))
        self._windows.append((now, span_s, window))
        while self._windows[0][0] <= now - keep_s:
            self._windows.popleft()
        if offered := sum(each.replicas for _, _, each in self._windows):
            fitting: Counter[str] = Counter()
            for _, _, each in self._windows:
                fitting.update(each.fitting)
            self.fitting = {pool: replicas / offered for pool, replicas in fitting.items()}

    def demand(self, slots: float) -> float:
        """The mean demand over the windows, in replicas."""
        work_s = sum(span_s * window.demand(slots) for _, span_s, window in self._windows)
        most = max(window.most_at_once(slots) for _, _, window in self._windows)
        return max(0.0, min(most, work_s / sum(span_s for _, span_s, _ in self._windows)))

    def to_drain(self, within_s: float, waiting: int) -> float:
        """The replicas that would clear the backlog in that time. No request can use more than one."""
        return min(self.latest.backlog_s / within_s, waiting)

    def queue_wait_p95_s(self) -> float | None:
        """Requests that still wait count with their age, or a stuck pool would show nothing."""
        waits = [window.times.queue_wait for _, _, window in self._windows]
        return quantile_s(merged([*waits, self.latest.times.waiting_ages]), 0.95)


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
        """How long a start takes. Until one has been seen, it is at least as long as the present one has
        taken."""
        return self.seconds or max(30.0, now - self._asked[0] if self._asked else 0.0)
