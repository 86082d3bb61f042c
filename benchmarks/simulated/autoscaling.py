"""Simulated: six hours of each trace with a fourfold swing, a 3-minute start, and a queue-wait p95 of 250 ms.

Every rule runs behind Tailcut's scheduler, so only the scaling differs. A HorizontalPodAutoscaler's rules are
tuned on the very run, to Tailcut's GPU-hours, and are told the best fixed size as their maxReplicas.
"""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.optimize import brentq

from benchmarks.support.baselines import EVERY_S, METRICS, Hpa, Rule
from benchmarks.support.day import FIRST_REPLICAS, HOURS, STARTUP_S, TRAFFIC, Day, Result, spec_for
from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import source_of
from tailcut.core.scaling.autoscaler import Autoscaler, Decision
from tailcut.core.scaling.loop import ScalingLoop
from tailcut.core.scaling.pools import Count
from tailcut.core.scaling.windows import Window
from tailcut.tools.simulator import sources
from tailcut.tools.simulator.fleet import Scaling

SHAPES = [(16, 300), (120, 900)]
"""Each is the seconds over which a rule averages, and the seconds that it waits before a fall."""
_NEAR = 0.03
_FIRST_WAITING = 0.05

Row = tuple[str, Result]


class Race:
    """One trace under each rule."""

    def __init__(self, day: Day) -> None:
        self._day = day
        self._one_pool = spec_for(day.profile, pools=False)
        self._samples: dict[str, list[float]] = {metric: [] for metric in METRICS}
        """What each rule would have seen during Tailcut's run."""
        self.ours = self._tailcut()

    def _tailcut(self) -> Result:
        spec = spec_for(self._day.profile, pools=True)
        scaler = Autoscaler(spec)

        def decide(
            now: float, counts: Mapping[str, Count], windows: Mapping[str, Window] | None
        ) -> Mapping[str, Decision]:
            if windows and not round(now) % EVERY_S:
                for metric, of in METRICS.items():
                    self._samples[metric].append(sum(map(of, windows.values())))
            return scaler.decide(now, counts, windows)

        return self._day.run(spec, FIRST_REPLICAS, Scaling(ScalingLoop(spec, decide), STARTUP_S))

    def fixed(self) -> dict[int, Result]:
        """Sizes on both sides of the smallest that misses no more than Tailcut."""
        results: dict[int, Result] = {}
        size = round(1.2 * self.ours.gpu_hours / HOURS)
        while size and size not in results:
            results[size] = self._day.run(self._one_pool, [size], None)
            size += 1 if results[size].missed > self.ours.missed else -1
        return dict(sorted(results.items()))

    def _setpoint(self, rule: Rule, gpu_hours: float) -> float:
        """The setpoint that would spend these GPU-hours, if the samples did not depend on the replicas."""

        def overspent(log_setpoint: float) -> float:
            hpa, counts = Hpa(rule._replace(setpoint=math.exp(log_setpoint))), [sum(FIRST_REPLICAS)]
            for step, sample in enumerate(self._samples[rule.metric]):
                counts.append(hpa.replicas(step * EVERY_S, counts[-1], sample))
            return float(np.mean(counts)) * HOURS - min(gpu_hours, 0.97 * rule.most * HOURS)

        return math.exp(brentq(overspent, -12, 20, xtol=1e-3))

    def _run(self, rule: Rule) -> tuple[Rule, Result]:
        scaling = Scaling(ScalingLoop(self._one_pool, Hpa(rule).decide), STARTUP_S, EVERY_S)
        return rule, self._day.run(self._one_pool, [sum(FIRST_REPLICAS)], scaling)

    def _first(self, rule: Rule) -> tuple[Rule, Result]:
        return self._run(rule._replace(setpoint=self._setpoint(rule, self.ours.gpu_hours)))

    def _corrected(self, rule: Rule, result: Result) -> Iterator[tuple[Rule, Result]]:
        """Runs a rule once more with a better setpoint, if the first try spent too much or too little."""
        over = result.gpu_hours / self.ours.gpu_hours
        if abs(over - 1) > _NEAR and rule.metric == "waiting":
            yield self._run(rule._replace(setpoint=rule.setpoint * over**6))
        elif abs(over - 1) > _NEAR:
            yield self._run(rule._replace(setpoint=self._setpoint(rule, self.ours.gpu_hours / over)))

    def rules(self, most: int) -> Iterator[tuple[Rule, Result]]:
        shapes = [self._first(Rule("running", 0, *shape, most)) for shape in SHAPES]
        yield from shapes
        best = min(shapes, key=lambda tried: tried[1].missed)
        yield from self._corrected(*best)
        for tried in (
            self._first(best[0]._replace(metric="KV")),
            self._run(Rule("waiting", _FIRST_WAITING, *SHAPES[-1], most)),
        ):
            yield tried
            yield from self._corrected(*tried)


def rows(name: str, source: sources.Source) -> Iterator[Row]:
    race = Race(Day.of(source, *TRAFFIC[name]))
    yield "Tailcut", race.ours
    fixed = race.fixed()
    yield from ((f"fixed at {size}", result) for size, result in fixed.items())
    most = min(size for size, result in fixed.items() if result.missed <= race.ours.missed)
    yield from ((str(rule), result) for rule, result in race.rules(most))


def _table(name: str, source: sources.Source) -> list[tuple[object, ...]]:
    return [(rule, *result) for rule, result in rows(name, source)]


def run(inputs: Inputs) -> None:
    traces = {name: source for name in TRAFFIC if (source := source_of(inputs, name))}
    with ProcessPoolExecutor(2) as pool:
        for name, table in zip(traces, pool.map(_table, traces, traces.values()), strict=True):
            print_table([name, "GPU-hours", "missed minutes", "of", "reversals"], table)
