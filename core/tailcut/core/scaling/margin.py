"""The p95 steers a margin on top of the forecast, and shows when no number of replicas would help.

A missed spell raises the margin by a step. Time without a miss lowers it by so much less that the two balance
when about one minute in 35 is missed.

While replicas are on their way, a miss raises it by half a step, and not at all if demand is beyond those
that serve: no margin covers a cold start or a doubling. And if far more replicas have left the miss as it
was, what was added for it is given back. `judge.py` says what a miss is.
"""

import math
from typing import NamedTuple

from tailcut.core.scaling.judge import Miss
from tailcut.core.scaling.spell import Spell

FIRST = 0.1
"""The margin at the start, when nothing is known of how far the forecast can be trusted."""
LEAST = -0.3
"""Where the forecast proves too careful, the margin goes below zero. That saves up to 5% of the GPUs."""
MOST = 1.5
"""A margin that has grown to this has shown that more replicas do not help."""
_STEP = 0.05
"""The share by which a miss raises the need. On a fleet of 20, that is one replica."""
_DECAY_A_MINUTE = 0.0008
"""The share by which a good minute lowers it at first. About 35 good minutes in a row undo one step."""
_FASTER_EVERY_MINUTES = 25
"""After this many good minutes it falls twice as fast, and so on. That saves about 8% of the GPUs."""
_OVERLOADED = 0.9
"""Where demand is over this share of the replicas, a miss is an overload, which no margin would have
covered."""
_LEAST_BASE = 2.0
"""The margin is a share of at least this many replicas, or it could never add one to a small fleet."""
_FAR_MORE = 1.5
"""If this many times the replicas have not helped, it gives up."""
_BETTER = 0.9
"""They have helped if they brought the miss below this share of what it was. Less may be noise."""
_TRY_AGAIN_AFTER = 120
"""It tries again after this many missed spells, or about two hours, since the cause may have changed."""


class _Run(NamedTuple):
    """How things stood at the first of several misses in a row."""

    margin: float
    replicas: float
    demand: float
    size: float


class Margin:
    """The margin of one group of pools, as a share of its forecast."""

    def __init__(self, value: float | None = None) -> None:
        self.value = min(MOST, max(LEAST, FIRST if value is None else value))
        self._run: _Run | None = None
        self._minutes_met = 0.0
        self.given_up: str | None = None
        """The miss that more replicas have not mended, if there is one."""
        self._spells_given_up = 0

    def on_top_of(self, replicas: float) -> float:
        if self.value < 0 or not replicas:
            return replicas * (1 + self.value)
        return replicas + self.value * max(_LEAST_BASE, replicas)

    def learn(
        self,
        spell: Spell,
        miss: Miss | None,
        replicas: float,
        *,
        had_all: bool,
        is_held: bool,
        was_tight: bool,
    ) -> None:
        """`replicas` served throughout. `had_all` is whether they were all that was needed, `is_held` whether
        a limit keeps more from coming, and `was_tight` whether they were not many more than was needed."""
        if miss is None:
            self._met(spell.seconds / 60, is_evidence=was_tight and spell.times.requests > 0)
        elif self.given_up:
            self._spells_given_up += 1
            if self._spells_given_up > _TRY_AGAIN_AFTER:
                self.given_up = None
        elif had_all and spell.mean < replicas:
            self._missed(miss, replicas, spell.mean)
        elif spell.mean < _OVERLOADED * replicas and not spell.has_backlog and not is_held:
            self._minutes_met = 0.0
            self._raise_by(_STEP / 2 * spell.seconds / 60)

    def _raise_by(self, share: float) -> None:
        self.value = min(MOST, (1 + self.value) * (1 + share) - 1)

    def _met(self, minutes: float, *, is_evidence: bool) -> None:
        self._run = None
        self.given_up = None
        self._minutes_met += minutes
        if self.value > 0 or is_evidence:
            decay = minutes * _DECAY_A_MINUTE * (1 + self._minutes_met / _FASTER_EVERY_MINUTES)
            self.value = max(LEAST, (1 + self.value) * math.exp(-decay) - 1)

    def _missed(self, miss: Miss, replicas: float, demand: float) -> None:
        self._minutes_met = 0.0
        run = self._run = self._run or _Run(self.value, replicas, demand, miss.size)
        has_far_more = (
            replicas * run.demand >= _FAR_MORE * run.replicas * demand and replicas > run.replicas + 1
        )
        if (has_far_more and miss.size > _BETTER * run.size) or self.value >= MOST:
            self.given_up = f"{miss.text} with {replicas:.0f} replicas, as it was with {run.replicas:.0f}"
            self._spells_given_up = 0
            self.value = run.margin
            self._run = None
        else:
            self._raise_by(_STEP)
