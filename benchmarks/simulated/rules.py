"""Simulated: each rule of the scheduler and of the autoscaler is turned off in turn.

For the scheduler, a cell is the change in short p99 / in the number late / in the p99 of all. The first row
only moves every arrival by a hundredth of a percent, so it shows how much of a change is chance.

For the autoscaler, the routers' reports of three hours of the `autoscaling` traffic, at half its rate, are
played again. A cell is the share of decisions that come out differently / the change in replicas asked for.
Where none differs, the run would be just the same.
"""

import math
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.support.day import FIRST_REPLICAS, STARTUP_S, TRAFFIC, Day, spec_for
from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import LOADS, Figures, Race, source_of
from tailcut.core.scaling.autoscaler import Autoscaler
from tailcut.core.scaling.loop import ScalingLoop
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.sources import Source

_REQUESTS = 4000
_AGENTS_TURNS = 1500
_CHANCE = "none: chance alone"

SCHEDULER: dict[str, tuple[str, object]] = {
    "hold behind prefills": ("costs.timing._ENOUGH_PREFILL_AHEAD_S", 1e9),
    "hold a prompt that stalls many": ("place.placement._MOST_STALL", math.inf),
    "large prompts are due later": ("scheduler.DELAY_PER_PREFILL_SECOND", 0),
    "long answers are due later": ("scheduler._DELAY_PER_DECODE_SECOND", 0),
    "distrust a poor predictor": ("costs.trust._PRIOR_ANSWERS", math.inf),
    "a busy replica is dearer": ("place.delay._PREFILL_SHARE_GROWTH", 0),
    "a session keeps its cache": ("place.turns._MISS", 0),
    "prefer the home pool": ("place.placement._AWAY_FROM_HOME", 0),
    "long prompts spare the short pool": ("place.placement._LONG_PROMPT_IN_SHORT_POOL", 0),
    "fewest in flight settles ties": ("place.placement._ALL_SLOTS_TAKEN", 0),
    "keep slots for short requests": ("place.reserve.RESERVE_SHARE", 0),
    "like pools share one fit": ("costs.fits._CLEARLY_BETTER", -math.inf),
    "learn nothing from tiny answers": ("costs.meter._LEAST_STEPS", 0),
    "learn during endless prefill": ("costs.meter._LONGEST_SPELL_S", math.inf),
    "believe engines' cache reports": ("replicas.replica._LEAST_BELIEVED_TOKENS", math.inf),
}
"""Each rule with a constant under tailcut.router.schedule, and the value that turns it off."""

AUTOSCALER: dict[str, tuple[str, object]] = {
    "size for bursts": ("forecast._BURST_QUANTILE", 0),
    "follow the trend": ("forecast._TREND", 0),
    "a wave counts as a burst": ("forecast._WAVE", 1),
    "forget traffic that has gone": ("sizing._MOST_OVER_RECENT", 1e9),
    "leave near counts alone": ("counts.SHRINK_MARGIN", 1),
    "wait longer after a wave": ("counts.PATIENCE_MAX", 1),
    "least headroom": ("autoscaler.LEAST_HEADROOM", 0),
    "drain a backlog": ("autoscaler.DRAIN_STARTS", math.inf),
    "start with a margin": ("margin.FIRST", 0),
    "a miss raises the margin": ("margin._STEP", 0),
    "half a step while replicas load": ("margin._OVERLOADED", 0),
    "the margin may go below zero": ("margin.LEAST", 0),
    "it falls faster with time": ("margin._FASTER_EVERY_MINUTES", math.inf),
    "a margin can grow a small fleet": ("margin._LEAST_BASE", 0),
    "give up what did not help": ("margin._FAR_MORE", math.inf),
}
"""The same under tailcut.core.scaling."""


def _scheduling(source: Source, load: float, slots: int) -> list[str]:
    count = _AGENTS_TURNS if source.has_sessions else _REQUESTS

    def figures(load: float) -> Figures:
        return Race(source, load, count=count, slots=slots).run("tailcut")

    usual, runs = figures(load), [figures(load * 1.0001)]
    for constant, value in SCHEDULER.values():
        with mock.patch(f"tailcut.router.schedule.{constant}", value):
            runs.append(figures(load))
    return [
        f"{run.short_p99 / usual.short_p99 - 1:+.0%} / {round(count * (run.late - usual.late)):+} / "
        f"{run.p99 / usual.p99 - 1:+.0%}"
        for run in runs
    ]


def _autoscaling(name: str, source: Source) -> list[str]:
    rate, profile = TRAFFIC[name]
    day = Day.of(source, rate / 2, profile, hours=3)
    spec, recorded = spec_for(day.profile, pools=True), list[Any]()
    autoscaler = Autoscaler(spec)

    def recording(*seen: Any) -> Any:
        recorded.append(seen)
        return autoscaler.decide(*seen)

    def replayed() -> Any:
        again = Autoscaler(spec)
        return np.array([sum(each.replicas for each in again.decide(*seen).values()) for seen in recorded])

    day.run(spec, FIRST_REPLICAS, Scaling(ScalingLoop(spec, recording), STARTUP_S))
    usual, runs = replayed(), []
    for constant, value in AUTOSCALER.values():
        with mock.patch(f"tailcut.core.scaling.{constant}", value):
            runs.append(replayed())
    return [f"{np.mean(run != usual):.0%} / {run.sum() / usual.sum() - 1:+.1%}" for run in runs]


def run(inputs: Inputs) -> None:
    sources = {name: source for name in [*LOADS, "agents"] if (source := source_of(inputs, name))}
    races = {name: (source, LOADS.get(name, 1.2), 256) for name, source in sources.items()}
    races["prompts, 8 slots"] = sources["prompts"], 0.135, 8  # that fills about 90% of the slots
    days = [name for name in TRAFFIC if name in sources]
    with ProcessPoolExecutor(2) as pool:
        columns = pool.map(_scheduling, *zip(*races.values(), strict=True))
        print_table(["rule turned off", *races], zip([_CHANCE, *SCHEDULER], *columns, strict=True))
        columns = pool.map(_autoscaling, days, map(sources.get, days))
        print_table(["rule turned off", *days], zip(AUTOSCALER, *columns, strict=True))
