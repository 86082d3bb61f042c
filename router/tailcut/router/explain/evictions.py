"""Finds prompts that came back to a worker after it had evicted them, and says what the cheapest cure is.

An engine evicts what was used least recently. So a prompt is gone once its worker has handled, since its last
use, more distinct tokens than the cache holds. The least such count among the misses is about the size of the
cache, and a high one is the size that would have done.
"""

from collections.abc import Sequence

import numpy as np

from tailcut.core.timeline import Timeline
from tailcut.router.explain.delays import Delays
from tailcut.router.explain.table import Table

_LEAST_LOST_TOKENS = 1024
"""A smaller miss is within the error of the router's estimate of a prompt's size."""
_MOST_MEASURED = 200
_TOO_BUSY = 0.7
"""If new prompts alone take this share of the workers' time, then no cache is enough."""
_GAIN_OF_WIDER = 1.12
"""An 8B model has this much more KV on two H100s together than apart. Larger models gain more."""


def _earlier_rows(answers: Sequence[Timeline]) -> list[int]:
    """For each request, the row of the one that it repeats, or -1."""
    latest: dict[str | None, int] = {}
    rows = []
    for row, answer in enumerate(answers):
        rows.append(latest.get(answer.repeats, -1))
        latest[answer.id] = row
    return rows


class Evictions:
    """Those of one table."""

    def __init__(self, answers: Sequence[Timeline], table: Table, delays: Delays) -> None:
        self._table = table
        self._delays = delays
        self._earlier = earlier = np.array(_earlier_rows(answers))
        was_computed = (earlier >= 0) & (table.prefilled[earlier] <= table.sent)
        has_missed = was_computed & (table.repeated - table.cached >= _LEAST_LOST_TOKENS)
        came_back = has_missed & (table.prefill_worker[earlier] == table.prefill_worker)
        # The router often knows that a turn's history has been evicted, and then sends it anywhere.
        is_turn = (
            has_missed & (table.repeated > 0.9 * table.prompt[earlier]) & (table.cached < table.repeated / 2)
        )
        self.missed = came_back | (is_turn & (came_back.sum() > is_turn.sum() / 20))
        """Which requests lost their cache."""
        self.lost_s = delays.missed * self.missed
        """The time that each spent computing it again."""
        self.share_of_prefill = float(self.lost_s.sum() / max(1e-9, delays.prefill.sum()))

    def _tokens_since_last_use(self, row: int) -> float:
        table, earlier = self._table, self._earlier
        since = (table.ended >= table.ended[earlier[row]]) & (table.sent < table.sent[row])
        since &= table.prefill_worker == table.prefill_worker[earlier[row]]
        is_counted_already = (earlier >= 0) & since[earlier]
        return float((table.prompt - table.repeated * is_counted_already)[since].sum())

    def evidence(self) -> str:
        lost_tokens = np.median((self._table.repeated - self._table.cached)[self.missed])
        return (
            f"{self.missed.sum():,} requests repeated a prompt that had been evicted, typically "
            f"{lost_tokens:,.0f} tokens of it. Computing those again was {self.share_of_prefill:.0%} of all "
            "prefill"
        )

    def cure(self) -> str:
        table, rows = self._table, np.flatnonzero(self.missed)
        workers_s = len(set(table.prefill_worker)) * float(table.ended.max())
        if (busy := float((self._delays.prefill - self.lost_s).sum()) / workers_s) > _TOO_BUSY:
            return (
                f"More replicas are the cheapest cure, since new prompts alone take {min(1, busy):.0%} of "
                "the workers' time. Raise pools[].minReplicas or maxReplicas."
            )
        counts = [self._tokens_since_last_use(row) for row in rows[:: -(-len(rows) // _MOST_MEASURED)]]
        held, needed = np.quantile(counts, [0.05, 0.9])
        if needed <= _GAIN_OF_WIDER * held:
            return (
                "Wider replicas are the cheapest cure, since the caches are only a little too small, and "
                "fewer copies of the weights leave more room for KV. Double engine.gpus, and halve the "
                "replicas."
            )
        times = max(2, int(np.ceil(needed / max(1.0, held))))
        return (
            f"Host memory is the cheapest cure: set engine.hostCache to about {times} times what a "
            "replica caches now. If the hosts cannot spare that, try wider replicas, which leave more room "
            f"for KV on the same GPUs. More replicas would take up to {times} times the GPUs."
        )
