"""Whether requests met their objective, and whether any number of replicas could have made them.

Each objective that is in use has a judge: the service's, and those that keys and headers give. So a small
tier with a tight objective cannot be hidden by a large one that is on time.

A miss does not count if the requests would have missed on an idle replica too. Where pools have roles, a late
start counts against prefill pools, and slow tokens against decode pools.
"""

from collections import deque
from typing import NamedTuple

from tailcut.core.goal import Goal
from tailcut.core.scaling.pace import Pace
from tailcut.core.scaling.spell import Spell
from tailcut.core.spec.roles import Role
from tailcut.core.stats import Histogram, Times, bound_s, in_words, merged, quantile_s

_MEASURE_NAMES = {"queue_wait": "queue-wait", "first_token": "time-to-first-token", "total": "total-time"}
_ALONE_MEMORY = 10
"""The spells over which it judges whether even idle replicas would miss. One alone has too few requests."""


class Miss(NamedTuple):
    """How a spell failed an objective."""

    text: str
    size: float
    """How many times the objective it was."""


def _count_over(histogram: Histogram, limit_s: float) -> int:
    return sum(count for bucket, count in histogram.items() if bound_s(bucket - 1) >= limit_s)


class Judge:
    """Judges the requests of one goal, in one group of pools."""

    def __init__(self, goal: Goal, role: Role | None, *, is_services: bool) -> None:
        self.goal = goal
        self._role = role
        self._key = None if is_services else goal
        self._pace = Pace()
        self._alone: deque[Histogram] = deque(maxlen=_ALONE_MEMORY)
        self.out_of_reach: str | None = None
        """Why even idle replicas would miss the goal, if they would."""
        self.idle_spells = 0
        """For how many spells in a row no request has had this goal."""

    @property
    def token_s(self) -> float:
        """The longest mean time between tokens that would meet the goal."""
        return self._pace.token_s(self.goal)

    def miss_in(self, spell: Spell) -> Miss | None:
        times = spell.times_of(self._key)
        by_p95 = self._role != "decode" or self.goal.measure == "total"
        miss = self._miss_of_p95(times, spell.alone.get(self._key, {})) if by_p95 else None
        return miss or (self._miss_of_pace(times, spell.least_token_s) if self._role != "prefill" else None)

    def _miss_of_p95(self, times: Times, alone: Histogram) -> Miss | None:
        """Where the goal is out of reach, the queue wait alone is held to it."""
        measure, within_s, *_ = self.goal
        if (quantile_s(alone, 0.95) or 0) > within_s or self.out_of_reach:
            measure = "queue_wait"
        # Headers can spread requests thinly over many goals, and one late request would then be a miss.
        is_chance = self._key and times.requests + times.waiting < 2
        if (p95_s := times.p95_s(measure)) > within_s and not is_chance:
            text = f"{_MEASURE_NAMES[measure]} p95 {in_words(p95_s)} over {in_words(within_s)}"
            return Miss(text, p95_s / within_s)
        if (refused := times.refused / max(1, times.requests)) > 0.05:
            return Miss(f"{min(1, refused):.0%} of requests refused", refused / 0.05)
        return None

    def _miss_of_pace(self, times: Times, least_token_s: float) -> Miss | None:
        goal = self.goal
        if times.token_s > goal.token_s >= least_token_s:
            text = f"{times.token_s * 1000:.1f} ms a token over {goal.token_s * 1000:g} ms"
            return Miss(text, times.token_s / goal.token_s)
        late = _count_over(times.total, goal.total_s)
        if late > 0.01 * sum(times.total.values()) + 1 and not self.out_of_reach:  # one late answer is chance
            p99_s = quantile_s(times.total, 0.99) or 0.0
            text = f"total-time p99 {in_words(p99_s)} over {in_words(goal.total_s)}"
            return Miss(text, p99_s / goal.total_s)
        return None

    def learn(self, spell: Spell) -> None:
        times = spell.times_of(self._key)
        self.idle_spells = 0 if times.requests else self.idle_spells + 1
        if not spell.has_backlog:
            self._pace.learn(times)
        self._alone.append(spell.alone.get(self._key, {}))
        self.out_of_reach = self._why_out_of_reach(spell.least_token_s)

    def _why_out_of_reach(self, least_token_s: float) -> str | None:
        goal = self.goal
        if (alone_s := quantile_s(merged(self._alone), 0.95) or 0) > goal.within_s:
            return (
                f"even on idle replicas the {_MEASURE_NAMES[goal.measure]} p95 would be {in_words(alone_s)}, "
                f"over {in_words(goal.within_s)}"
            )
        if self._role == "prefill":
            return None
        idle = f"even on an idle replica a token takes {least_token_s * 1000:.1f} ms"
        if least_token_s > goal.token_s:
            return f"{idle}, over {goal.token_s * 1000:g} ms"
        if (p99_s := least_token_s * self._pace.tokens_at_p99) > goal.total_s:
            return f"{idle}, so the total-time p99 would be {in_words(p99_s)}, over {in_words(goal.total_s)}"
        return None
