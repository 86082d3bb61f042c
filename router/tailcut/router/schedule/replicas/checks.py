"""Checks the router's picture of a replica against what its engine reports, about once a second.

The router holds requests back on estimates: how long prompts take, how much KV they need, and how many an
engine can run. An estimate that is too high could never be found out, since the router would never send
enough to test it. So an estimate may hold requests back only while the engine confirms it. Without that it
fades, until the engine shows a queue of its own or the router has none.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_LEAST_PREFILL_BELIEF = 1 / 1024
"""At this share nothing is held any more. It is above zero so that a belief can grow back."""
_PATIENCE = 0.7
"""Each report that does not confirm a hold adds the share of requests that are held, and at this sum the
belief begins to fade. That takes two reports if half are held, and seven if a tenth are."""
_MOST_FROM_ONE_REPORT = 0.35
"""One report is never enough, since it may fall in a burst."""
_UNCONFIRMED_KEPT = 0.9
"""The share of that sum which outlasts a report with nothing held, so that separate bursts do not add up."""
_LATELY_REPORTS = 2
"""For this many reports, a queue in an engine still shows that it is busy."""
_CONFIRMED_GROWTH = 1.5
"""A confirming report multiplies the belief by this. It grows more slowly than it halves, to keep engines
busy."""
_UNTESTED_GROWTH = 1.05
"""While nothing is held, a belief recovers slowly: it doubles in about 15 s."""
_KV_SCALES = 0.05, 16.0
"""The least and the most that `kv_scale` may be. Short requests to Gemma 3 27B need about 6."""
_LEAST_MEASURED_KV = 0.25
"""Below this share of an engine's KV, a few requests that are still on their way would distort the scale."""


class Report(NamedTuple):
    """An engine's own figures. An engine with no metrics reports the defaults."""

    waiting: int = 0
    """Requests in its queue."""
    kv_used: float | None = None
    """The share of its KV that is in use."""
    kv_tokens: int | None = None
    """The size of its KV."""
    sequences: int | None = None
    """Choices that it runs or queues."""
    deferred: int = 0
    """Requests that wait for something other than room, such as their KV. They are not in `waiting`."""
    kv_is_uneven: bool = False
    """Short requests take more of its KV for each token than long ones, as with sliding windows."""
    host_loads: tuple[float, float] | None = None
    """The tokens that it has loaded from a cache in host memory, and the seconds that took. None if it does
    not say that it has one."""


@dataclass(slots=True)
class Checks:
    """The corrections for one replica."""

    prefill_belief: float = 1.0
    """The share of a prompt's learned prefill time for which other requests are held back."""
    kv_scale: float = 1.0
    """The KV that the engine uses, over the KV that the router has charged to it."""
    engine_limit: int | None = None
    """How many choices the engine has been seen to run, while it had a queue that nothing explained."""
    _reports_since_a_queue: float = math.inf
    _unconfirmed: float = 0.0
    _unexplained_queues: int = 0

    @property
    def is_confirmed_busy(self) -> bool:
        """Whether the engine has lately had a queue of its own."""
        return self._reports_since_a_queue <= _LATELY_REPORTS

    def check_prefill(self, held_share: float, *, has_queue: bool) -> None:
        """`held_share` is the share of requests that wait in the router, if prefills here hold them back."""
        self._reports_since_a_queue = 0 if has_queue else self._reports_since_a_queue + 1
        if has_queue:
            self._unconfirmed = 0.0
            self.prefill_belief = min(1.0, self.prefill_belief * _CONFIRMED_GROWTH)
        elif held_share:
            self._unconfirmed += min(_MOST_FROM_ONE_REPORT, held_share)
            if self._unconfirmed >= _PATIENCE or self.prefill_belief < 1:
                self.prefill_belief = max(_LEAST_PREFILL_BELIEF, self.prefill_belief / 2)
        else:
            self._unconfirmed *= _UNCONFIRMED_KEPT
            self.prefill_belief = min(1.0, self.prefill_belief * _UNTESTED_GROWTH)

    def check_kv(self, report: Report, charged_share: float, in_flight: int, *, is_holding: bool) -> None:
        """`charged_share` is the share of the engine's KV that the router has charged to its requests.

        The scale moves halfway to what is seen, or all the way if that frees requests which are being held.
        """
        least, most = _KV_SCALES
        used = report.kv_used or 0
        if report.waiting and report.kv_used is None:
            seen = max(1.0, self.kv_scale)
        elif report.waiting:
            # Those that wait use no KV yet, and their sizes are unknown. That is too rough to hold more back,
            # unless the engine's KV is known to be overstated.
            running_share = charged_share * max(0, in_flight - report.waiting) / max(1, in_flight)
            highest = most if report.kv_is_uneven and running_share else self.kv_scale
            seen = min(highest, max(1.0, used / max(1e-9, running_share)))
        elif charged_share and max(used, charged_share * max(1.0, self.kv_scale)) > _LEAST_MEASURED_KV:
            seen = min(most, max(least, used / charged_share))
        else:
            # A scale that comes from the model will be needed again in the next burst.
            seen = self.kv_scale if report.kv_is_uneven else min(1.0, self.kv_scale)
        self.kv_scale = seen if is_holding and seen < self.kv_scale else (self.kv_scale + seen) / 2

    def check_limit(self, report: Report, in_flight: int, slots: int, *, is_explained: bool) -> None:
        """One report of a queue may be a passing prefill, but two in a row are not."""
        is_unexplained = report.waiting and not is_explained
        self._unexplained_queues = self._unexplained_queues + 1 if is_unexplained else 0
        if self._unexplained_queues > 1:
            self.engine_limit = max(1, in_flight - report.waiting)
        elif self.engine_limit and not report.waiting:
            self.engine_limit = 4 * self.engine_limit if 4 * self.engine_limit < slots else None
