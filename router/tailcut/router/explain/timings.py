"""Learns the engines' timing from a log, by playing it through the meters that the router learns with."""

import functools

import numpy as np

from tailcut.core.prompt import pairs_in
from tailcut.core.spec.service import BATCH_TOKENS
from tailcut.router.explain.table import Table
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.meter import Meter, Prefill
from tailcut.router.schedule.costs.timing import Timing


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
