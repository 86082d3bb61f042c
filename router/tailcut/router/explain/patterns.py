"""What slow requests have in common."""

import numpy as np

from tailcut.router.explain.table import Floats, Mask, Spans, Table, at_once

_NEW_WORKER_S = 300
_STANDSTILL_S = 0.5


def period_s(table: Table, slow: Mask) -> float | None:
    """The time between spells of slow requests, if it is regular, overall or on the worker that has most."""
    if not slow.any():
        return None
    workers, counts = np.unique(table.worker[slow], return_counts=True)
    for chosen in (slow, slow & (table.worker == workers[counts.argmax()])):
        order = np.argsort(table.arrival[chosen])
        starts, ends = table.arrival[chosen][order], table.ended[chosen][order]
        breaks = np.flatnonzero(starts[1:] > np.maximum.accumulate(ends)[:-1]) + 1
        gaps = np.diff([np.median(spell) for spell in np.split(ends, breaks)])
        between = ~chosen & (table.arrival > starts[0]) & (table.arrival < starts[-1])
        if len(gaps) >= 3 and between.sum() >= len(gaps):
            laps = gaps / np.median(gaps)
            regular = (np.abs(laps - np.round(laps)) < 0.15) & (laps > 0.5) & (laps < 3.5)
            if regular.mean() >= 0.8:
                return float(np.median(gaps))
    return None


def on_slow_workers(table: Table, slow: Mask) -> Mask:
    """The requests of workers on which many are slow, if few are on the others."""
    workers, places = np.unique(table.worker, return_inverse=True)
    shares = np.bincount(places, slow) / np.bincount(places)
    here = np.isin(table.worker, workers[shares > 0.25])
    stands_out = here.any() and (~here).sum() >= 10 and slow[here].mean() > 4 * slow[~here].mean()
    return np.asarray(here & stands_out)


def during_a_standstill(table: Table, stalled_s: Floats) -> Mask:
    """The requests that ran on a worker, or waited for it, while most of its answers stalled at once.

    A standstill leaves a backlog, so it is taken to hold requests up for as long again afterwards.
    """
    stalled = stalled_s > _STANDSTILL_S
    answering = Spans(table.worker, table.flowing, table.ended)
    beside = Spans(table.worker, table.flowing, table.flowing + 1e-3)
    running, stalling = (
        beside.shared_with(answering, weights) / 1e-3 for weights in (1.0, stalled.astype(float))
    )
    is_inside = stalled & (stalling > 2.5) & (stalling > 0.5 * running)
    held_up = Spans(table.worker, table.flowing, table.ended + stalled_s)
    present = Spans(table.worker, table.arrival, table.ended)
    return present.shared_with(held_up, is_inside.astype(float)) > 1e-6


def on_a_new_worker(table: Table, slow: Mask) -> Mask:
    """Slow requests of workers that were slow from their first request, and recovered or joined late."""
    found, born = np.zeros(len(slow), bool), table.sent - table.worker_age
    for worker in np.unique(table.worker[slow]):
        here = np.flatnonzero((table.worker == worker) & ~np.isnan(born))
        here = here[np.argsort(table.sent[here])]
        for life in np.split(here, np.flatnonzero(np.diff(born[here]) > 2) + 1):
            if not len(life) or table.worker_age[life[0]] > _NEW_WORKER_S or not slow[life[:2]].all():
                continue
            since = table.sent[life] - table.sent[life[0]]
            early = since <= 0.6 * since[-1]
            recovered = slow[life][~early].sum() <= 0.15 * slow[life].sum()
            if recovered or born[life[0]] > 0.5 * table.arrival.max():
                found[life] = slow[life]
    return found


def waited_for_a_start(table: Table) -> Mask:
    """Requests that waited mostly for their model's first request to be sent on, as while an adapter loads,
    or for a first worker."""
    wait_s = table.sent - table.arrival
    first_sent = {model: table.sent[table.model == model].min() for model in np.unique(table.model)}
    for_the_model = np.array([first_sent[model] for model in table.model]) - table.arrival > wait_s / 2
    was_idle = at_once(table.sent, table.ended, table.arrival) == 0
    return np.asarray(for_the_model | (was_idle & (table.worker_age < wait_s / 2)))


def in_lulls(table: Table, delayed: Mask) -> bool:
    """Whether requests start late when their worker is idle, or when few others are arriving."""
    if delayed.sum() < 3:
        return False
    at_sending = Spans(table.worker, table.sent, table.sent + 1e-4)
    idle = at_sending.shared_with(Spans(table.worker, table.flowing, table.ended)) < 1e-6
    if idle.any() and delayed[idle].mean() > 0.7 and idle[delayed].mean() > 0.5:
        return True
    span_s, ordered = max(0.5, table.median), np.sort(table.arrival)
    near: Floats = (
        np.searchsorted(ordered, table.arrival + span_s)
        - np.searchsorted(ordered, table.arrival - span_s) * 1.0
    )
    return bool(not delayed.all() and np.median(near[delayed]) < 0.4 * np.median(near[~delayed]))


def mispredicted(table: Table) -> Mask:
    """Long answers that were predicted into the first pool, and ran there."""
    homes = sorted(
        set(table.home), key=lambda home: float(np.nanmin([np.inf, *table.predicted[table.home == home]]))
    )
    if homes[0] != "short" and (len(homes) == 1 or homes[0] == "medium"):
        return np.zeros(len(table.home), bool)
    outran = table.output > np.maximum(128, 4 * table.predicted)
    return np.asarray(outran & (table.home == homes[0]) & (table.pool == homes[0]))


def has_two_clusters(total: Floats) -> bool:
    """Whether a hundredth or more of requests lie beyond a range of times that almost none have."""
    ordered, few = np.log(np.sort(total) + 1e-3), max(1, len(total) // 200)
    jumps = (ordered[few:] - ordered[:-few])[len(total) // 10 : -max(3, len(total) // 100)]
    return bool(len(jumps) and jumps.max() > np.log(1.6))
