"""What one engine is computing, as far as the router can tell from its own requests.

It sees three moments of a request: sent, first token, and end. From those it keeps these.

- **The prefill ahead:** when the prompts that have been sent should all be done, and how much of
  its recent time they have taken.
- **Rows for `Costs`.** An answer of n tokens lasted n - 1 steps, in which the engine also advanced the other
  answers and computed the prompts that came meanwhile. A spell of prefill is a row in the same way.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tailcut.router.schedule.costs.timing import Timing

_LEAST_STEPS = 4
"""A streamed answer of no more tokens gives no row, since the jitter of two reads would swamp its time."""
_GRACE_S = 0.1
"""How much later than twice its expected time a first token may come, before its prompt counts as stuck."""
_SHARE_MEMORY_S = 6.0
"""The span of the recent share of time in prefill. It covers a few of the longest prompts."""
_LONGEST_SPELL_S = 2.0
"""An engine that always has a prompt to compute still gives a row this often."""


class Prefill(NamedTuple):
    """The part of one prompt that is not cached."""

    tokens: float
    pairs: float
    work_s: float
    seconds: float
    """How long it should take, including the steps that it is spread over."""
    is_seen: bool
    """False where no first token will show its end."""
    is_telling: bool = True
    """False where the time to that token would not show what a prefill costs."""


class Reading(NamedTuple):
    """A meter's totals at one moment."""

    at: float
    answer_seconds: float
    context_seconds: float
    prompt_tokens: float
    pairs: float


class Meter:
    """Follows one engine. Its callers name each request by any key that they like."""

    def __init__(self, step_tokens: int, observe: Callable[[Timing, float], None]) -> None:
        """`step_tokens` is the most of a prompt that one step computes. `observe` takes each row."""
        self.step_tokens = step_tokens
        self._observe = observe
        self.prefills: dict[object, Prefill] = {}
        self._late_at: dict[object, float] = {}
        self.prefill_until = 0.0
        self._prefill_since = 0.0
        self._spell: Reading | None = None
        """When the present spell of prefill began, unless its end cannot be seen."""
        self._share = 0.0
        self._share_at = 0.0
        self._answers = 0
        self._context_tokens = 0.0
        self._at = 0.0
        self._answer_seconds = 0.0
        self._context_seconds = 0.0
        self._prompt_tokens = 0.0
        self._pairs = 0.0

    def prefill_ahead_s(self, now: float) -> float:
        """The prefill still to do. An overdue one is taken to need half as long as it is already late."""
        if not self.prefills:
            return 0.0
        return self.prefill_until - now if now < self.prefill_until else (now - self.prefill_until) / 2

    def is_prefilling(self, now: float) -> bool:
        """Whether it has prompts to compute, and the oldest is not so late that something else must hold it
        up."""
        return now < next(iter(self._late_at.values()), -math.inf)

    def _decayed_share(self, now: float) -> float:
        return self._share * math.exp(min(0.0, self._share_at - now) / _SHARE_MEMORY_S)

    def prefill_share(self, now: float) -> float:
        """The share of the engine's recent time that went to prompts."""
        return min(1.0, self._decayed_share(now))

    @property
    def latest_prefill_share(self) -> float:
        return self.prefill_share(self._at)

    def _advance(self, now: float) -> None:
        self._answer_seconds += self._answers * (now - self._at)
        self._context_seconds += self._context_tokens * (now - self._at)
        self._at = now

    def read(self, now: float, *, with_unfinished: bool = False) -> Reading:
        self._advance(now)
        tokens, pairs = self._prompt_tokens, self._pairs
        if with_unfinished and self.prefills:
            done = min(1.0, (now - self._prefill_since) / max(1e-9, self.prefill_until - self._prefill_since))
            tokens += done * sum([prefill.tokens for prefill in self.prefills.values()])
            pairs += done * sum([prefill.pairs for prefill in self.prefills.values()])
        return Reading(now, self._answer_seconds, self._context_seconds, tokens, pairs)

    def sent(self, key: object, prefill: Prefill, now: float) -> None:
        if not self.prefills:
            self._prefill_since = now
            self.prefill_until = now
            self._spell = self.read(now)
        if not (prefill.is_seen and prefill.is_telling):
            self._spell = None
        self._share = self._decayed_share(now) + prefill.work_s / _SHARE_MEMORY_S
        self._share_at = now
        self.prefills[key] = prefill
        self.prefill_until = max(now, self.prefill_until) + prefill.seconds
        self._late_at[key] = now + 2 * (self.prefill_until - now) + _GRACE_S

    def prefilled(self, key: object, answers: int, context_tokens: float, now: float) -> None:
        """Takes a first token. `context_tokens` is what the request will read in a step, on average."""
        was_first = next(iter(self.prefills)) == key
        prefill = self.prefills.pop(key)
        del self._late_at[key]
        self._prompt_tokens += prefill.tokens
        self._pairs += prefill.pairs
        if was_first:
            self._restart_prefills(now)
        else:  # it passed a longer prompt, which goes on
            self.prefill_until -= min(prefill.seconds, max(0.0, self.prefill_until - now)) / 2
        spell = self._spell
        if spell and (not self.prefills or (was_first and now - spell.at > _LONGEST_SPELL_S)):
            self._spell = self.read(now)
            self._row(spell, self._spell, steps=0, requests=1)
        self.add_answers(answers, context_tokens, now)

    def dropped(self, key: object, now: float) -> None:
        """A request has ended before its first token."""
        was_first = next(iter(self.prefills)) == key
        prefill = self.prefills.pop(key)
        self.prefill_until -= prefill.seconds
        unspent_s = max(0.0, prefill.work_s - (now - self._prefill_since))
        self._share = max(0.0, self._share - unspent_s / _SHARE_MEMORY_S)
        del self._late_at[key]
        self._spell = None
        if was_first:
            self._restart_prefills(now)

    def _restart_prefills(self, now: float) -> None:
        self._prefill_since = now
        self.prefill_until = now + sum([prefill.seconds for prefill in self.prefills.values()])

    def add_prompt(self, prefill: Prefill) -> None:
        """The engine has also computed this prompt, which another meter followed."""
        self._prompt_tokens += prefill.tokens
        self._pairs += prefill.pairs

    def add_answers(self, answers: int, context_tokens: float, now: float) -> None:
        """Counts answers that have begun, or with negative figures, answers that have ended."""
        self._advance(now)
        self._answers += answers
        self._context_tokens += context_tokens

    def answered(self, since: Reading, tokens: int, now: float, *, streamed: bool, idle_s: float = 0) -> None:
        """Makes a row of a whole answer. `since` is from its first token, or its start if it was unstreamed.
        `idle_s` is a part of that time in which it took no steps."""
        if tokens > _LEAST_STEPS or not streamed:
            self._row(since, self.read(now, with_unfinished=True), tokens - 1, int(not streamed), idle_s)

    def _row(self, start: Reading, end: Reading, steps: float, requests: int, idle_s: float = 0) -> None:
        seconds, tokens = end.at - start.at, end.prompt_tokens - start.prompt_tokens
        if seconds <= idle_s or tokens < 0:
            return
        answers = (end.answer_seconds - start.answer_seconds) / seconds
        context = (end.context_seconds - start.context_seconds) / seconds
        if requests:  # a prompt waits for the step in progress, and its last step is half full
            steps += tokens / self.step_tokens + 1
        pairs = max(0.0, end.pairs - start.pairs)
        self._observe(
            Timing(steps, steps * answers, steps * max(0.0, context), tokens, pairs, requests),
            seconds - idle_s,
        )
