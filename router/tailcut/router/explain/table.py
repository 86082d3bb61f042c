"""Whole answers as columns: their sizes, where they ran, and when."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailcut.core.ranks import replica_name
from tailcut.core.timeline import STAGES, Timeline

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Words = NDArray[np.str_]


def at_once(starts: Floats, ends: Floats, at: Floats) -> NDArray[np.int64]:
    """How many of the spans hold each moment."""
    return np.searchsorted(np.sort(starts), at, "left") - np.searchsorted(np.sort(ends), at, "left")


class Spans:
    """A span of time for each request, on some worker."""

    def __init__(self, worker: Words, starts: Floats, ends: Floats) -> None:
        self.worker = worker
        self.starts = starts
        self.ends = np.maximum(starts, ends)

    @property
    def seconds(self) -> Floats:
        return self.ends - self.starts

    def shared_with(self, others: "Spans", weights: Floats | float = 1.0) -> Floats:
        """For each span: the seconds that it shares with each of `others` on its worker, times their
        weights, added up."""
        shared, weights = np.zeros(len(self.worker)), np.broadcast_to(weights, len(others.worker))
        for worker in np.intersect1d(self.worker, others.worker):
            ours, theirs = self.worker == worker, others.worker == worker
            moments = np.concatenate([others.starts[theirs], others.ends[theirs]])
            order = np.argsort(moments)
            level = np.concatenate([weights[theirs], -weights[theirs]])[order].cumsum()
            so_far = np.concatenate([[0], (level[:-1] * np.diff(moments[order])).cumsum()])
            until, since = (np.interp(at[ours], moments[order], so_far) for at in (self.ends, self.starts))
            shared[ours] = np.maximum(0, until - since)
        return shared


class Table:
    """Times are in seconds, from the first arrival. Each data-parallel rank counts as a worker."""

    def __init__(self, answers: Sequence[Timeline]) -> None:
        def column(name: str) -> Floats:
            return np.array([getattr(answer, name) for answer in answers], float)

        def words(name: str) -> Words:
            return np.array([getattr(answer, name) or "" for answer in answers])

        names = (*STAGES, "total", "first_token")
        times_ms = np.array([[answer.timings_ms.get(name) for name in names] for answer in answers], float)
        self.stages = dict(zip(names, times_ms.T / 1000, strict=True))
        """NaN where unknown."""
        self.known = known = {name: np.nan_to_num(values) for name, values in self.stages.items()}
        self.total = known["total"]
        self.median = float(np.median(self.total))
        self.slowest = self.worst(self.total)
        """The hundredth that the diagnosis is about, which it may choose otherwise."""

        self.home, self.pool, self.client, self.model = map(words, ("home", "pool", "client", "model"))
        has_legs = words("prefill_worker") != ""
        self.prefill_worker = np.array(
            [replica_name(each.prefill_worker or each.worker or "", each.prefill_rank) for each in answers]
        )
        self.worker = np.where(has_legs, words("worker"), self.prefill_worker)
        self.prefill_pool = np.where(has_legs, words("prefill_pool"), self.pool)
        self.worker_age = column("worker_age_s")

        self.prompt = np.nan_to_num(column("prompt_tokens"))
        self.output = np.nan_to_num(column("output_tokens")) / column("choices")
        self.predicted = column("predicted_tokens")
        cached, repeated = column("cached_tokens"), np.nan_to_num(column("repeated_tokens"))
        # Where an engine does not say what it had cached, no miss can be seen.
        self.cached = np.minimum(self.prompt, np.where(np.isnan(cached), repeated, cached))
        self.repeated = np.clip(repeated, self.cached, self.prompt)

        self.has_first_token = ~np.isnan(self.stages["first_token"])
        self.arrival = column("timestamp") - answers[0].timestamp
        self.sent = self.arrival + known["receive"] + known["predict"] + known["queue"]
        self.flowing = np.maximum(self.sent, self.arrival + known["first_token"])
        """When its first token came. Where that is unknown, it is when the request was sent."""
        self.prefilled = np.maximum(self.sent, self.flowing - known["transfer"])
        self.ended = self.arrival + self.total

    def worst(self, values: Floats) -> Mask:
        """The top hundredth."""
        chosen = np.zeros(len(values), bool)
        chosen[np.argsort(values)[-max(2, math.ceil(len(values) / 100)) :]] = True
        return chosen
