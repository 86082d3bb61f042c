"""A replica, as the scheduler sees it: what runs there, and how much more it may be given.

Its limit is below its slots in two cases: while it starts gradually, and while its engine reports a queue of
its own that the router cannot explain, as when `slots` is set too high or other clients call it directly.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from tailcut.core.target import Target

RAMP_S = 4.0
PREFILL_QUEUE_TOKENS = 8192
"""Several steps' worth: a request sent behind this much prefill would only wait where it cannot be
ordered."""


@dataclass(slots=True, eq=False)
class Replica:
    """A worker that is fit to serve."""

    url: str
    pool: str
    slots: int
    serves: frozenset[Target]
    zone: str = ""
    context_tokens: int | None = None
    kv_tokens: int | None = None
    ramp_from: float | None = None
    """When its gradual start began. None once that is over."""

    # The scheduler's own.
    serving: bool = False
    limit: int = 0
    """Slots that may be used now."""
    engine_limit: int | None = None
    """What the engine has been seen to run, while it has a queue of its own."""
    queued_reports: int = 0
    queues_for_prefill: bool = False
    """It has been seen with a queue of its own behind a prefill backlog."""
    in_flight: int = 0
    kv_charged: int = 0
    kv_scale: float = 1.0
    """The engine's own KV use over `kv_charged`. It corrects for shared prefixes and wrong estimates."""
    prefill_tokens: int = 0
    load: float = 0.0
    room: float = 0.0
    """KV tokens that one more request may take."""
    cached: OrderedDict[int, int] = field(default_factory=OrderedDict)
    cached_tokens: int = 0

    def update_room(self) -> None:
        """An idle replica takes any request: the engine has the last word on what fits."""
        if self.kv_tokens and self.in_flight:
            self.room = (self.kv_tokens - self.kv_charged * self.kv_scale) / self.kv_scale
        else:
            self.room = math.inf

    def update_limit(self, now: float) -> None:
        share = 1.0 if self.ramp_from is None else min(1.0, (now - self.ramp_from) / RAMP_S)
        if share == 1:
            self.ramp_from = None
        ramped = max(1, math.ceil(self.slots * share))
        self.limit = min(ramped, self.engine_limit or ramped)

    def take_report(self, waiting: int, kv_used: float | None) -> None:
        """Takes its engine's own figures. One report of a queue may be a passing prefill; two are not."""
        prefilling = self.prefill_tokens >= PREFILL_QUEUE_TOKENS
        self.queues_for_prefill |= bool(waiting and prefilling)
        # A queue for prefill or KV needs no lower limit: placement sees those causes, and sees them end.
        unexplained = waiting and self.room > 0 and not prefilling
        self.queued_reports = self.queued_reports + 1 if unexplained else 0
        if self.queued_reports > 1:
            self.engine_limit = max(1, self.in_flight - waiting)
        elif self.engine_limit and not waiting:
            self.engine_limit = 2 * self.engine_limit if 2 * self.engine_limit < self.slots else None
        if kv_used and self.kv_tokens and not waiting and self.kv_charged > self.kv_tokens / 4:
            seen = min(4.0, max(0.05, kv_used * self.kv_tokens / self.kv_charged))
            self.kv_scale += (seen - self.kv_scale) / 2
