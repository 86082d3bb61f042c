"""The real router and sockets on a virtual clock, while events make what the router has learned untrue.

Each cell is Tailcut's answers over least-loaded's: in the first 15 s after the event, and in the next 15 s.
It also counts any requests that Tailcut refused or cut off, beyond those that least-loaded did.
"""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

from benchmarks.support import virtualclock
from benchmarks.support.events import EVENTS, Event, Scene
from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.standin import FORMS, StandIn
from tailcut.core.files.spec import parse_spec
from tailcut.core.http.client import Origin
from tailcut.core.spec.lineup import Lineup, RevisionRoute
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.fleet.workers import Address
from tailcut.router.predict.live import LivePredictor
from tailcut.router.wiring.router import Files, Router
from tailcut.router.wiring.serving import Ports, serving

SPAN_S = 15
ENGINES = {form: (form, True) for form in FORMS} | {"additive, no metrics": ("additive", False)}
"""The form of each one's timing, and whether it has metrics."""


class Counts(NamedTuple):
    """What became of the requests in one run."""

    at_first: int
    """Answers in the first span after the event."""
    then: int
    """Answers in the second."""
    refused: int


def _router(event: Event, engines: list[StandIn], policy: str) -> Router:
    spec = parse_spec({"model": "m", "engine": {"slots": event.slots}, "router": {"policy": policy}})
    router, lineup = (
        Router(spec.router, Files()),
        Lineup(revisions=[RevisionRoute.unnamed(RouterConfig.of(spec))]),
    )
    hosted = router.host(lineup, Files().belongings)
    router.publish([hosted])
    hosted.set_workers(Address(engine.url, pool) for engine, pool in zip(engines, event.pools, strict=True))
    return router


async def _watch(event: Event, engines: list[StandIn], policy: str) -> Counts:
    async with contextlib.AsyncExitStack() as exits:
        for engine in engines:
            await exits.enter_async_context(engine.serving())
        ports = await exits.enter_async_context(
            serving(_router(event, engines, policy), Ports("127.0.0.1", 0, 0))
        )
        tasks = await exits.enter_async_context(asyncio.TaskGroup())
        scene = Scene(Origin(f"http://127.0.0.1:{ports.http}"), engines, tasks)
        await event.happen(scene)
        event_at = time.monotonic()
        await asyncio.sleep(2 * SPAN_S)
        scene.is_over = True
        spans = [(at - event_at) // SPAN_S for at in scene.answered_at]
    return Counts(spans.count(0), spans.count(1), scene.refused)


def counts_of(event_name: str, engine_name: str, policy: str) -> Counts:
    event, (form, has_metrics) = EVENTS[event_name], ENGINES[engine_name]
    engines = [StandIn(FORMS[form], event.slots, has_metrics=has_metrics) for _ in event.pools]
    # The predictor recalibrates, but does not retrain: that takes a process, which runs on the real clock.
    with mock.patch.object(LivePredictor, "keep_training", asyncio.Event().wait):
        return virtualclock.run(lambda: _watch(event, engines, policy))


def _row(event_name: str) -> list[str]:
    logging.disable(logging.WARNING)
    cells = []
    for engine_name in ENGINES:
        ours, theirs = (counts_of(event_name, engine_name, policy) for policy in ("tailcut", "least-loaded"))
        refused = f", {ours.refused - theirs.refused} refused" * (ours.refused > theirs.refused)
        cells.append(f"{ours.at_first / theirs.at_first:.2f} / {ours.then / theirs.then:.2f}{refused}")
    return [event_name, *cells]


def run(_: Inputs) -> None:
    with ProcessPoolExecutor(2) as pool:
        print_table(["event", *ENGINES], pool.map(_row, EVENTS))
