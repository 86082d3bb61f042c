"""The present values of the counters and gauges that belong to a revision or to its service's predictor."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from tailcut.router.predict.live import LivePredictor
from tailcut.router.telemetry.overview import Overview

Reading = tuple[str, float | None, Mapping[str, str]]
"""A metric's name after `tailcut.`, its value and its labels."""


def of_revision(overview: Overview) -> Iterator[Reading]:
    stats = overview.stats()
    costs = overview.scheduler.costs
    replicas, now = overview.scheduler.replicas.values(), time.monotonic()
    serving = Counter(replica.pool for replica in stats.replicas if replica.serving)
    for route in overview.config.pools:
        pool, labels = stats.pools[route.name], {"pool": route.name}
        yield "demand.slot_seconds", pool.slot_seconds + pool.shed_slot_seconds, labels
        yield "demand.replica_seconds", pool.offered.seconds, labels
        for tier, seconds in pool.tier_seconds.items():
            yield "replica.seconds", seconds, labels | {"tier": tier}
        yield "waiting_requests", pool.waiting, labels
        yield "busy_slots", pool.running, labels
        yield "replicas", serving[route.name], labels
        yield "slots", overview.scheduler.pools.slots[route.name], labels
        if reaches := [each.host.reach_tokens for each in replicas if each.pool == route.name]:
            yield "host_cache.tokens", statistics.median(reaches), labels
        if (error := costs.error(route.name)) is not None:
            yield "costs.error", error, labels
            yield "costs.step_seconds", costs.timings[route.name].step_s(1, 1000), labels
            yield "costs.prefill_seconds", costs.timings[route.name].prefill_s(1000), labels
            if links := [each.link for each in replicas if each.pool == route.name and each.role == "decode"]:
                yield "costs.transfer_seconds", 1000 * max(link.s_per_token(now) for link in links), labels
    for outcome, count in overview.scheduler.sessions.turns.items():
        yield "session.turns", count, {"outcome": outcome}
    yield "sessions", sum(replica.sessions or 0 for replica in stats.replicas), {}
    yield "prompt_size.error", overview.sizes.error, {}
    yield "flex.recalls", overview.scheduler.flex.recalls, {}
    yield "flex.waiting_requests", len(overview.scheduler.flex.queue), {}
    yield "flex.running_requests", len(overview.scheduler.flex.running), {}
    yield "slow_replicas", sum(replica.is_laggard for replica in overview.scheduler.replicas.values()), {}
    yield "peers.disagreeing", len(overview.mesh.view.disagreeing), {}
    yield "peers.cut_off", int(overview.mesh.view.beat.is_cut_off), {}
    yield "peers.apart", len(overview.mesh.apart), {}
    yield "objective.seconds", overview.config.goal.within_s, {"measure": overview.config.goal.measure}


def of_predictor(predictor: LivePredictor) -> Iterator[Reading]:
    stats = predictor.stats(time.monotonic())
    for (predicted, true), count in predictor.quality.confusion.items():
        yield "predictor.answers", count, {"predicted": predicted, "true": true}
    yield "predictor.healthy", int(not stats.problem), {}
    for name in ("tau", "p90_coverage", "drift"):
        yield f"predictor.{name}", getattr(stats, name), {}
