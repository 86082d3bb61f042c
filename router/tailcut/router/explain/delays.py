"""How much longer each request took than it would have alone, and what it lost that time to.

The learned timing says what the other requests on its worker must have cost it. What is left over is
*unexplained*, and only that can point to a fault of the worker. A request is ranked by its delay over 0.5 s
plus its unloaded time, so a long answer is not a late one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.core.spec.service import BATCH_TOKENS
from tailcut.core.timeline import Timeline
from tailcut.router.explain.table import Floats, Spans, Table, Words
from tailcut.router.explain.timings import timings_in
from tailcut.router.schedule.costs.fits import GRACE_S
from tailcut.router.schedule.costs.timing import Timing

_SHOWN = 5
_WORTH_SHOWING = 0.2
"""A lateness. For a tiny request it is a delay of 0.1 s."""
_WORTH_NAMING = 0.1
"""As a share of a request's delay."""
_TIMINGS_ERROR = 1.5
"""Time is unexplained only beyond this many times what the timing expects."""
_HEALTHY_QUANTILE = 0.3
"""A fault slows some answers and misleads the fit. So the quicker ones of each pool set its true pace."""


@dataclass
class Loss:
    """One part of a request's delay."""

    cause: str
    """router-queue, engine-queue, prefill, transfer, cache-miss, client or decode."""
    seconds: float
    detail: str


@dataclass
class Delayed:
    """One of the most delayed requests."""

    id: str
    total_s: float
    unloaded_s: float
    losses: list[Loss]


class Delays:
    """Columns beside a table's, in seconds."""

    def __init__(self, answers: Sequence[Timeline], table: Table) -> None:
        self._answers = answers
        self._table = table
        by_pool = timings_in(table)

        def timing_in(pools: Words) -> Timing:
            """One `Timing` of columns prices every request at once."""
            return Timing(*np.array([by_pool[pool] for pool in pools]).T)

        def prefill_s(cached: Floats) -> Floats:
            return np.asarray(for_prompts.prefill_s(table.prompt - cached, cached))  # type: ignore[arg-type]

        for_prompts, timing = timing_in(table.prefill_pool), timing_in(table.pool)
        self.prefill = prefill_s(table.cached)
        self.missed = self.prefill - prefill_s(table.repeated)
        """The part of `prefill` that some cache could have saved."""
        done = np.where(table.has_first_token, table.prefilled, table.sent + self.prefill)
        self.prefills = Spans(table.prefill_worker, np.maximum(table.sent, done - self.prefill), done)
        self._starting = Spans(table.prefill_worker, table.sent, done)
        flowing = np.maximum(table.flowing, done)
        self._answering = Spans(table.worker, flowing, table.ended - table.known["send"])

        alone_s, beside_others_s = self._step_times(timing)
        prompt_steps = 1 + (table.prompt - table.repeated) / BATCH_TOKENS
        answer_steps = np.maximum(0, table.output - 1)
        least_s = timing.overhead + self.prefill - self.missed + (prompt_steps + answer_steps) * alone_s
        self.unloaded = np.minimum(table.total, least_s)
        self.delay = table.total - self.unloaded
        self.lateness = self.delay / (GRACE_S + self.unloaded)
        self.is_late = table.total > GRACE_S + 3 * self.unloaded

        before, during = self.beside_prefills(1.0)
        start_s = timing.overhead + self.prefill + (1 + prompt_steps) * beside_others_s
        answer_s = answer_steps * beside_others_s
        self.parts = self._within_the_delay(
            wait=table.known["queue"],
            client=table.known["receive"] + table.known["send"],
            transfer=table.known["transfer"],
            missed=self.missed,
            prefills=before + during,
            late_start=self._starting.seconds - _TIMINGS_ERROR * (before + start_s),
            slow_tokens=self._answering.seconds - _TIMINGS_ERROR * (during + answer_s),
            fuller_steps=answer_steps * (beside_others_s - alone_s),
        )
        """What each delay went to. `late_start` and `slow_tokens` are the unexplained parts."""

    def beside_prefills(self, weights: Floats | float) -> tuple[Floats, Floats]:
        """The time that other requests' prefills took of its worker, before its first token and after."""
        before = self._starting.shared_with(self.prefills, weights) - self.prefills.seconds * weights
        return np.maximum(0, before), self._answering.shared_with(self.prefills, weights)

    def _step_times(self, timing: Timing) -> tuple[Floats, Floats]:
        """The time of a step on an idle worker, and beside the answers that it really ran with."""
        table, answering = self._table, self._answering
        own_s = timing.answer + timing.context * (table.prompt + table.output / 2)
        batch_s = np.maximum(
            own_s, answering.shared_with(answering, own_s) / np.maximum(1e-6, answering.seconds)
        )
        expected_s = (table.output - 1) * (timing.step + batch_s) + self.beside_prefills(1.0)[1]
        pace = np.ones(len(own_s))
        for pool in np.unique(table.pool):
            if (telling := (table.pool == pool) & (table.output >= 5) & (expected_s > 0)).sum() >= 10:
                paces = answering.seconds[telling] / expected_s[telling]
                pace[table.pool == pool] = np.quantile(paces, _HEALTHY_QUANTILE)
        return pace * (timing.step + own_s), pace * (timing.step + batch_s)

    def _within_the_delay(self, **parts: Floats) -> dict[str, Floats]:
        """The surest parts come first, and the later ones get only what is left."""
        left = self.delay
        for name, seconds in parts.items():
            parts[name] = np.clip(seconds, 0, left)
            left = left - parts[name]
        return parts

    def _whose_prefill(self, row: int) -> str:
        table, prefills = self._table, self.prefills
        met = np.minimum(table.ended[row], prefills.ends) - np.maximum(table.sent[row], prefills.starts)
        met = np.maximum(0, met) * np.isin(prefills.worker, [table.worker[row], table.prefill_worker[row]])
        met[row] = 0
        most = int(met.argmax())
        answer, others = self._answers[most], np.count_nonzero(met) - 1
        tenant = f" of tenant {answer.tenant}" if answer.tenant else ""
        size = f"{table.prompt[most] - table.cached[most]:,.0f} new tokens, {met[most]:.1f} s"
        more = f", and {others} more" if others > 0 else ""
        return f"the prefill of request {answer.id}{tenant} ({size}){more}"

    def losses(self, row: int) -> list[Loss]:
        """Largest first. They add up to its delay."""
        table, worker = self._table, self._table.worker[row]
        part = {name: float(seconds[row]) for name, seconds in self.parts.items()}
        missed = f"{table.repeated[row] - table.cached[row]:,.0f} tokens that had been sent before"
        found = [
            Loss("router-queue", part["wait"], f"the router's queue, with pool {table.home[row]} as home"),
            Loss("client", part["client"], "its client's sending or reading"),
            Loss("transfer", part["transfer"], f"the hand-off to {worker}"),
            Loss("cache-miss", part["missed"], f"a cache miss on {table.prefill_worker[row]}, of {missed}"),
            Loss("prefill", part["prefills"], self._whose_prefill(row)),
            Loss("engine-queue", part["late_start"], f"the queue inside {table.prefill_worker[row]}"),
        ]
        rest_s = max(0.0, float(self.delay[row]) - sum(loss.seconds for loss in found))
        found.append(Loss("decode", rest_s, f"fuller or slower steps on {worker}"))
        for loss in found:
            loss.seconds = round(loss.seconds, 3)
        return sorted(found, key=lambda loss: -loss.seconds)

    def worst(self) -> list[Delayed]:
        return [
            Delayed(
                self._answers[row].id,
                round(float(self._table.total[row]), 3),
                round(float(self.unloaded[row]), 3),
                [loss for loss in self.losses(row) if loss.seconds > _WORTH_NAMING * self.delay[row]],
            )
            for row in np.argsort(-self.lateness)[:_SHOWN].tolist()
            if self.lateness[row] > _WORTH_SHOWING
        ]
