"""How much longer each request took than it would have alone, and what it lost that time to.

The engines' timing is learned from the log as the router learns it in service, by playing the log through the
same meters. A request is ranked by its delay over 0.5 s plus its unloaded time: a long answer is not late.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.core.prompt import pairs_in
from tailcut.core.spec.service import BATCH_TOKENS
from tailcut.core.timeline import Timeline
from tailcut.router.explain.table import Floats, Table
from tailcut.router.schedule.costs.fits import GRACE_S, Costs
from tailcut.router.schedule.costs.meter import Meter, Prefill
from tailcut.router.schedule.costs.timing import Timing

_SHOWN = 5
_WORTH_NAMING = 0.1
"""As a share of a request's delay."""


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


def timings_in(table: Table) -> dict[str, Timing]:
    """By pool."""
    pools, decode_pools = (
        {*table.pool, *table.prefill_pool},
        set(table.pool[table.pool != table.prefill_pool]),
    )
    costs = Costs(dict.fromkeys(pools, 1), {pool: pool in decode_pools for pool in pools})
    producers = list(zip(table.prefill_worker, table.prefill_pool, strict=True))
    consumers = list(zip(table.worker, table.pool, strict=True))
    meters = {
        place: Meter(BATCH_TOKENS, functools.partial(costs.observe, place[1]))
        for place in {*producers, *consumers}
    }
    count, readings = len(table.total), {}
    moments = np.minimum(
        np.tile(table.ended, 4), np.concatenate([table.sent, table.prefilled, table.flowing, table.ended])
    )
    new, context = np.maximum(1, table.prompt - table.cached), table.prompt + table.output / 2
    for event in np.argsort(moments, kind="stable").tolist():
        (stage, row), now = divmod(event, count), float(moments[event])
        producer, consumer = meters[producers[row]], meters[consumers[row]]
        is_seen = bool(table.has_first_token[row])
        if stage == 0:
            seconds = costs.timings[table.prefill_pool[row]].prefill_s(new[row], table.cached[row])
            readings[row] = consumer.read(now, with_unfinished=True)
            pairs = pairs_in(new[row], table.cached[row])
            producer.sent(row, Prefill(new[row], pairs, seconds, seconds, is_seen), now)
        elif stage == 1:
            producer.prefilled(row, 0, 0, now)
            consumer.add_answers(1, context[row], now)
        elif stage == 2 and is_seen:
            readings[row] = consumer.read(now)
        elif stage == 3:
            consumer.answered(readings.pop(row), max(1, int(table.output[row])), now, streamed=is_seen)
            consumer.add_answers(-1, -context[row], now)
    return costs.timings


class Delays:
    """Columns beside a table's, in seconds."""

    def __init__(self, answers: Sequence[Timeline], table: Table) -> None:
        self._answers = answers
        self._table = table
        by_pool = timings_in(table)
        # One `Timing` of columns prices every request at once.
        timing = Timing(*np.array([by_pool[pool] for pool in table.pool]).T)

        def prefill_s(cached: Floats) -> Floats:
            return np.asarray(timing.prefill_s(table.prompt - cached, cached))  # type: ignore[arg-type]

        self.prefill = prefill_s(table.cached)
        self.missed = self.prefill - prefill_s(table.repeated)
        steps = (table.prompt - table.repeated) / BATCH_TOKENS + table.output
        steps_s = steps * (timing.step + timing.answer + timing.context * (table.prompt + table.output / 2))
        self.unloaded = np.minimum(table.total, timing.overhead + self.prefill - self.missed + steps_s)
        self.delay = table.total - self.unloaded
        self.lateness = self.delay / (GRACE_S + self.unloaded)

    def _stalls(self, row: int, since: float, until: float) -> Floats:
        """What each other prompt took of the request's worker in that time."""
        table = self._table
        began = np.maximum(table.sent, table.prefilled - self.prefill)
        met = np.minimum(until, table.prefilled) - np.maximum(since, began)
        met[row] = 0
        return np.asarray(np.maximum(0, met) * (table.prefill_worker == table.worker[row]))

    def _whose(self, stalls: Floats) -> str:
        most = int(stalls.argmax())
        answer, others = self._answers[most], np.count_nonzero(stalls) - 1
        tenant = f" of tenant {answer.tenant}" if answer.tenant else ""
        tokens = self._table.prompt[most] - self._table.cached[most]
        more = f", and {others} more" if others else ""
        size = f"{tokens:,.0f} new tokens, {stalls[most]:.1f} s"
        return f"the prefill of request {answer.id}{tenant} ({size}){more}"

    def losses(self, row: int) -> list[Loss]:
        """Largest first. They add up to no more than its delay."""
        table, worker = self._table, self._table.worker[row]
        stalls = self._stalls(row, table.sent[row], table.ended[row])
        in_engine = float(np.nan_to_num(table.stages["engine_queue"][row]))
        behind_prompts = self._stalls(row, table.sent[row], table.sent[row] + in_engine).sum()
        missed = f"{table.repeated[row] - table.cached[row]:,.0f} tokens that had been sent before"
        left, found = float(self.delay[row]), []
        for cause, seconds, detail in (
            (
                "router-queue",
                table.parts["wait"][row],
                f"the router's queue, with pool {table.home[row]} as home",
            ),
            ("client", table.parts["client"][row], "its client's sending or reading"),
            ("transfer", np.nan_to_num(table.stages["transfer"][row]), f"the hand-off to {worker}"),
            ("cache-miss", self.missed[row], f"a cache miss on {worker}, of {missed}"),
            ("prefill", stalls.sum(), self._whose(stalls)),
            ("engine-queue", max(0, in_engine - behind_prompts), f"the queue inside {worker}"),
            ("decode", left, f"fuller or slower steps on {worker}"),
        ):
            found.append(Loss(cause, round(min(left, float(seconds)), 3), detail))
            left = max(0.0, left - float(seconds))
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
            if self.delay[row] > GRACE_S / 5
        ]
