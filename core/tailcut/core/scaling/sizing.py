"""The replicas that one group of pools needs: the forecast, with the margin on top."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from tailcut.core.goal import Goal
from tailcut.core.scaling.forecast import Forecast
from tailcut.core.scaling.judge import Judge, Miss
from tailcut.core.scaling.margin import Margin
from tailcut.core.scaling.spell import Spell
from tailcut.core.scaling.windows import Window
from tailcut.core.spec.roles import Role

_MOST_OVER_RECENT = 2.0
"""The forecast is held to this many times the highest peak of scaleDownAfter, so traffic that has gone is not
paid for until a long mean has forgotten it."""
_PEAKS_KEPT = 4
"""Peaks are kept for this many times scaleDownAfter, since waves may lengthen the wait that much."""
_GOAL_KEPT_SPELLS = 10
"""The goal of a key or a header is forgotten once no request has had it for this many spells."""
SHRINK_MARGIN = 1.03
"""Counts within this of the need are left alone, so that noise at a whole number does not move them."""


def spell_s(start_s: float) -> float:
    """A spell is a third of a replica's start, and at most the minute by which the objective is judged."""
    return min(60.0, max(8.0, start_s / 3))


class Sizing:
    """Gathers windows into spells, and learns from each."""

    def __init__(self, goal: Goal, role: Role | None, margin: float | None) -> None:
        """`goal` is the service's."""
        self._role = role
        self._judge = Judge(goal, role, is_services=True)
        self._other_judges: dict[Goal, Judge] = {}
        self.forecast = Forecast()
        self.margin = Margin(margin)
        self._spell = Spell()
        self._peaks: deque[tuple[float, float]] = deque()
        self._least_ready = math.inf
        self._had_all = True
        self._is_held = False
        self._lacked_before = False
        self._was_excused = False
        self._waiting_before = 0
        """These three describe the spell before the present one."""
        self._last_miss = ""
        self.need = 0.0
        self.steady_need = 0.0
        """The same without its bursts."""
        self.ceiling = 0.0
        """The most that recent traffic could justify."""

    def aim_for(self, goal: Goal) -> None:
        if goal != self._judge.goal:
            self._judge = Judge(goal, self._role, is_services=True)
            self.margin = Margin()

    @property
    def _judges(self) -> list[Judge]:
        return [self._judge, *self._other_judges.values()]

    def _worst_miss(self) -> Miss | None:
        misses = filter(None, (judge.miss_in(self._spell) for judge in self._judges))
        return max(misses, key=lambda miss: miss.size, default=None)

    @property
    def unreachable(self) -> str | None:
        """Why no number of replicas would meet the service's objective."""
        return self._judge.out_of_reach or self.margin.given_up

    @property
    def miss(self) -> str:
        """How an objective is being missed, if it is."""
        miss = self._worst_miss()
        return miss.text if miss else self._last_miss

    @property
    def token_s(self) -> float:
        """The longest mean time between tokens that would meet every objective. All requests share the
        same batches, so the tightest decides. One that a client has set out of reach is passed over."""
        within_reach = (judge for judge in self._other_judges.values() if not judge.out_of_reach)
        return min(judge.token_s for judge in (self._judge, *within_reach))

    def note_fleet(self, ready: float, *, is_coming: bool, is_held: bool) -> None:
        """`is_coming` is whether more replicas are loading, and `is_held` whether a limit keeps some away."""
        lacking = is_coming or is_held or ready < self.need / SHRINK_MARGIN
        self._is_held = is_held
        self._least_ready = min(self._least_ready, ready)
        self._had_all = self._had_all and not lacking

    def add(
        self,
        now: float,
        span_s: float,
        windows: Mapping[str, Window],
        felt: Sequence[Window],
        slots: Mapping[str, float],
        start_s: float,
    ) -> None:
        """Call `note_fleet` first. `felt` has the windows of all requests that these pools have a part in."""
        self._spell.add_demand(now, span_s, windows, slots)
        self._spell.add_latencies(felt)
        for goal in self._spell.by_goal.keys() - self._other_judges.keys():
            self._other_judges[goal] = Judge(goal, self._role, is_services=False)
        if self._spell.seconds >= spell_s(start_s):
            self._end_spell(start_s)

    def _end_spell(self, start_s: float) -> None:
        spell, ready = self._spell, self._least_ready
        miss = self._worst_miss()
        # A backlog from a time of too few replicas is missed for as long as it takes to drain.
        is_draining = self._was_excused and spell.times.waiting < self._waiting_before
        had_all = self._had_all and not self._lacked_before and not is_draining
        was_tight = 1 < ready < 1.1 * self.need + 1.5
        for judge in self._judges:
            judge.learn(spell)
        self._other_judges = {
            g: j for g, j in self._other_judges.items() if j.idle_spells < _GOAL_KEPT_SPELLS
        }
        # Judged again, since the spell may have shown that a goal is out of reach.
        self.margin.learn(
            spell, self._worst_miss(), ready, had_all=had_all, is_held=self._is_held, was_tight=was_tight
        )
        self.forecast.add(spell, start_s / spell.seconds)
        self._peaks.append((spell.ended_at, max(spell.peak, min(1, spell.times.waiting) / _MOST_OVER_RECENT)))
        self._last_miss = miss.text if miss else ""
        self._lacked_before = bool(miss) and not self._had_all
        self._was_excused = bool(miss) and not had_all
        self._waiting_before = spell.times.waiting
        self._spell = Spell()
        self._least_ready = math.inf
        self._had_all = True

    def size(self, now: float, scale_down_after_s: float) -> None:
        """Sets the needs and the `ceiling`."""
        since = now - max(scale_down_after_s, self._spell.seconds + 1)  # the latest whole spell at least
        while self._peaks and self._peaks[0][0] < now - _PEAKS_KEPT * (now - since):
            self._peaks.popleft()
        recent = [peak for at, peak in self._peaks if at > since]
        most = _MOST_OVER_RECENT * max([self._spell.peak, *recent])
        self.ceiling = self.margin.on_top_of(most)
        self.need = self.margin.on_top_of(min(most, self.forecast.peak))
        self.steady_need = self.margin.on_top_of(min(most, self.forecast.level))
