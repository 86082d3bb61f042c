"""The latency that a service aims for, and the limits of scaling toward it."""

import math
from typing import Literal

from pydantic import Field

from tailcut.core.goal import Goal
from tailcut.core.spec.section import Duration, Rule, Section, seconds

PRESETS = {
    "autocomplete": ("first_token", 0.3),
    "voice": ("first_token", 0.5),
    "chat": ("first_token", 1.0),
    "search": ("total", 3.0),
    "batch": ("queue_wait", 60.0),
}
_DEFAULT = Goal("queue_wait", 0.25)


class Objective(Section):
    """The latency to hold."""

    preset: Literal["autocomplete", "voice", "chat", "search", "batch"] | None = None
    """Sets the p95 objective from the use: autocomplete (300 ms to first token), voice (500 ms),
    chat (1 s), search (3 s in all) or batch (60 s of queue wait)."""
    queue_wait_p95: Duration | None = None
    """Queue wait that 95% of requests should stay under. Default: 250ms, unless there is a preset or
    a firstTokenP95."""
    first_token_p95: Duration | None = None
    """Time to the first token that 95% of requests should stay under."""
    time_per_output_token: Duration | None = None
    """Mean time per output token to stay under, for engines that slow down before they queue."""
    total_p99: Duration | None = None
    """Time to the end of the answer that 99% of requests should stay under."""

    rules = (
        Rule(
            "give preset or queueWaitP95, not both",
            "!(has(self.preset) && has(self.queueWaitP95))",
            lambda it: not (it.preset and it.queue_wait_p95),
        ),
        Rule(
            "give firstTokenP95 without preset or queueWaitP95",
            "!(has(self.firstTokenP95) && (has(self.preset) || has(self.queueWaitP95)))",
            lambda it: not (it.first_token_p95 and (it.preset or it.queue_wait_p95)),
        ),
        Rule(
            "an objective must be longer than zero",
            " && ".join(
                f"(!has(self.{name}) || duration(self.{name}) > duration('0s'))"
                for name in ("queueWaitP95", "firstTokenP95", "timePerOutputToken", "totalP99")
            ),
            lambda it: all(
                seconds(d) > 0
                for d in (it.queue_wait_p95, it.first_token_p95, it.time_per_output_token, it.total_p99)
                if d
            ),
        ),
    )

    def goal(self, otherwise: Goal = _DEFAULT) -> Goal:
        """What it does not set comes from `otherwise`, though a looser p95 takes no other bounds."""
        p95 = otherwise.measure, otherwise.within_s
        if self.preset:
            p95 = PRESETS[self.preset]
        elif self.first_token_p95:
            p95 = "first_token", seconds(self.first_token_p95)
        elif self.queue_wait_p95:
            p95 = "queue_wait", seconds(self.queue_wait_p95)
        goal = Goal(*p95)
        rest = otherwise if goal.patience_s <= otherwise.patience_s else goal
        return Goal(
            *p95,
            self.token_s if self.time_per_output_token else rest.token_s,
            self.total_s if self.total_p99 else rest.total_s,
        )

    @property
    def token_s(self) -> float:
        return seconds(self.time_per_output_token) if self.time_per_output_token else math.inf

    @property
    def total_s(self) -> float:
        return seconds(self.total_p99) if self.total_p99 else math.inf


class Scaling(Section):
    """The limits of autoscaling."""

    mode: Literal["auto", "recommend"] = "auto"
    """With recommend, decisions appear in status and Events, and replica counts are left to you."""
    gpu_budget: int | None = Field(None, ge=1)
    """Most GPUs for the whole service, shared among pools by need. Minimum replicas come first."""
    priority: int = 0
    """Its claim on an InferenceEndpoint's GPU budget. Lower goes first."""
    gpu_price_per_hour: float | None = Field(None, ge=0)
    """Price of one GPU for an hour, for the cost shown in status. A pool can give its own."""
    scale_down_after: Duration = "5m"
    """How long a replica must have been unneeded before it is removed."""
