"""Whole answers as columns, each one's time split into what its size explains and what it does not."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailcut.core.timeline import STAGES, Timeline

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_USUAL_SLOWDOWN = 1.5
"""A fuller batch slows tokens by about this much, in a healthy engine."""


def at_once(starts: Floats, ends: Floats, at: Floats) -> NDArray[np.int64]:
    """How many of the spans hold each moment."""
    return np.searchsorted(np.sort(starts), at, "left") - np.searchsorted(np.sort(ends), at, "left")


class Table:
    """Seconds. `parts` are the kinds of excess, which causes are looked for in."""

    def __init__(self, answers: Sequence[Timeline]) -> None:
        def column(name: str) -> Floats:
            return np.array([getattr(answer, name) for answer in answers], float)

        def words(name: str) -> NDArray[np.str_]:
            return np.array([getattr(answer, name) or "" for answer in answers])

        names = (*STAGES, "total", "first_token", "stalls")
        times = (
            np.array([[answer.timings_ms.get(name) for name in names] for answer in answers], float) / 1000
        )
        self.stages = dict(zip(names, times.T, strict=True))
        """NaN where unknown."""
        known = {name: np.nan_to_num(values) for name, values in self.stages.items()}
        self.total, self.arrival = known["total"], column("timestamp") - answers[0].timestamp
        self.worker, self.home, self.pool, self.client = map(words, ("worker", "home", "pool", "client"))
        has_legs = words("prefill_worker") != ""
        self.prefill_worker = np.where(has_legs, words("prefill_worker"), self.worker)
        self.prefill_pool = np.where(has_legs, words("prefill_pool"), self.pool)
        self.prompt = np.nan_to_num(column("prompt_tokens"))
        self.output = np.nan_to_num(column("output_tokens")) / column("choices")
        cached, repeated = column("cached_tokens"), np.nan_to_num(column("repeated_tokens"))
        # Where an engine does not say what it had cached, no miss can be seen.
        self.cached = np.minimum(self.prompt, np.where(np.isnan(cached), repeated, cached))
        self.repeated = np.clip(repeated, self.cached, self.prompt)
        self.has_first_token = ~np.isnan(self.stages["first_token"])
        self.predicted, self.worker_age = column("predicted_tokens"), column("worker_age_s")

        before = known["receive"] + known["predict"] + known["queue"]
        start = np.maximum(0, known["first_token"] - before)
        decode = np.maximum(0, self.total - before - start - known["send"] - known["stalls"])
        self.sent, self.ended = self.arrival + before, self.arrival + self.total
        self.flowing = self.sent + start
        self.prefilled = np.maximum(self.sent, self.flowing - known["transfer"])
        self.is_large = self.prompt > max(1000, 4 * float(np.median(self.prompt)))
        prefill = self._prefill(np.maximum(0, start - known["engine_queue"] - known["transfer"]))
        paced = self.output >= min(5, self.output.max())
        steps = np.maximum(1, self.output - 1)
        self.per_token = decode / steps
        self.usual_per_token = float(np.quantile(self.per_token[paced], 0.3))
        self.parts = {
            "wait": known["queue"],
            "client": known["receive"] + known["send"],
            "start": np.maximum(0, start - _USUAL_SLOWDOWN * prefill),
            "stalls": known["stalls"],
            "pace": np.maximum(0, decode - _USUAL_SLOWDOWN * steps * self.usual_per_token),
        }
        self.excess: Floats = np.sum(list(self.parts.values()), axis=0)
        self.size = np.maximum(0, self.total - self.excess)
        self.slowest = self.worst(self.total)
        """The hundredth that the diagnosis is about, which it may choose otherwise."""
        self.median = float(np.median(self.total))

    def _prefill(self, start: Floats) -> Floats:
        least, large = float(np.quantile(start, 0.1)), self.prompt >= np.quantile(self.prompt, 0.9)
        large = self.is_large if self.is_large.any() else large & (self.prompt > 1000)
        per_token = np.median((start[large] - least) / self.prompt[large]) if large.any() else 0.0
        return least + max(0.0, float(per_token)) * self.prompt

    def worst(self, values: Floats) -> Mask:
        """The top hundredth."""
        chosen = np.zeros(len(values), bool)
        chosen[np.argsort(values)[-max(2, math.ceil(len(values) / 100)) :]] = True
        return chosen

    def beside(self, spans: Mask, starts: Floats, ends: Floats, since: Floats, until: Floats) -> Mask:
        """For each request, whether one of `spans` on its own worker met the time from `since` to `until`."""
        found = np.zeros(len(spans), bool)
        for worker in np.unique(self.worker[spans]):
            here = self.worker == worker
            began = np.searchsorted(np.sort(starts[here & spans]), until[here], "left")
            found[here] = began > np.searchsorted(np.sort(ends[here & spans]), since[here], "left")
        return found
