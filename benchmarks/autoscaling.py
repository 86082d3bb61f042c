"""Simulated: six hours from the Azure conversation trace, a 3-minute start, and a queue-wait p95 of 250
ms."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.baselines import Hpa
from benchmarks.inputs import Inputs, print_table
from tailcut.core.files.spec import parse_spec
from tailcut.core.scaling.autoscaler import Autoscaler
from tailcut.tools.simulator import setup, sources
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic.arrivals import Floats, replayed

HOURS, STARTUP_S, PEAK_REPLICAS, STEP_AT_H = 6, 180, 15, 4.5
ENGINE = {"slots": 8, "sim": {"profile": "h200-70b-fp8"}}


@dataclass
class Day:
    """Six hours of arrivals, to be run under each rule."""

    source: sources.Source
    arrivals: Floats
    in_order: bool = False
    """The trace's lengths drift twofold over its hour. Replayed in order, that is a wave every 13 minutes."""

    @classmethod
    def of(cls, source: sources.Source) -> "Day":
        """The trace's gaps, on a clock that runs faster as the load swings from 1 to 4 and back, with a
        step."""
        assert source.times is not None
        spec = parse_spec({"model": "m", "engine": ENGINE})
        peak_rate = setup.full_rate(spec, [0, 0, PEAK_REPLICAS], source.requests)
        clock = np.arange(HOURS * 3600.0)
        rate = peak_rate * (0.625 - 0.375 * np.cos(2 * np.pi * clock / len(clock)))
        due = (rate * np.where(clock >= STEP_AT_H * 3600, 1.5, 1)).cumsum()
        # Less the trace's own drift over its hour, which would be a second swing.
        own = replayed(source.times, int(due[-1]), 1)
        minutes = np.arange(0, len(own), round(300 * len(source.times) / source.times[-1]))
        return cls(
            source,
            np.interp(np.interp(own, own[minutes], minutes, right=due[-1] + 1), due, clock, right=np.nan),
        )

    def run(self, rule: str, *settings: Any) -> tuple[str, float, int, int, int]:
        """Its name, GPU-hours, missed minutes, most replicas, and changes of direction."""
        pools = [{"name": "all", "minReplicas": 1, "maxReplicas": 60}]
        if rule == "tailcut":
            bounds = {"short": 64, "medium": 512, "long": None}
            pools = [
                {"name": n, "upToTokens": b, "minReplicas": n == "short", "maxReplicas": 60}
                for n, b in bounds.items()
            ]
        spec = parse_spec({"model": "m", "engine": ENGINE, "pools": pools, "router": {"maxQueue": 10**6}})
        counts, scaling = setup.shared_out(7, setup.work_by_pool(spec, self.source.requests)), None
        if rule == "fixed":
            counts = [settings[0]]
        elif rule == "tailcut":
            scaling = Scaling(Autoscaler(spec).decide, STARTUP_S)
        else:
            setpoint, mean_s, hold_s = settings
            hpa = Hpa(setpoint, running=rule == "running", mean_s=mean_s, hold_s=hold_s, most=20)
            scaling = Scaling(hpa.decide, STARTUP_S, every_s=5)
        arrivals, simulation = (
            self.arrivals[~np.isnan(self.arrivals)],
            Simulation(spec, counts, scaling=scaling),
        )
        source = self.source if self.in_order else replace(self.source, times=None)
        outcome = simulation.run(source.stream(len(arrivals), 0), arrivals)
        totals = np.array([sum(wanted) for wanted in simulation.fleet.history] or counts)
        turns = np.count_nonzero(np.diff(np.sign(np.diff(totals)[np.diff(totals) != 0])))
        missed = setup.minutes_within_objective(spec, outcome).count(False)
        return (
            " ".join(map(str, (rule, *settings))),
            outcome.more["gpu_hours"],
            missed,
            int(totals.max()),
            int(turns),
        )


def _table(day: Day) -> Iterator[tuple[str, float, int, int, int]]:
    cases: list[tuple[Any, ...]] = [("tailcut",), ("waiting", 0.05, 60, 600)]
    cases += itertools.product(["running"], [5, 5.5, 6], [15, 60], [300, 600])
    cases += [("fixed", replicas) for replicas in (17, 18, 19)]
    with ProcessPoolExecutor(2) as pool:
        yield from (run.result() for run in [pool.submit(day.run, *case) for case in cases])


def run(inputs: Inputs) -> None:
    if source := inputs.trace("Azure*_conv.csv"):
        print(
            "HPA rules are named: metric, setpoint for each replica, seconds averaged, seconds before a fall."
        )
        print("They are also told the best maxReplicas, 20, which Tailcut is not.")
        heads = ["GPU-hours", "missed minutes of 360", "most replicas", "reversals"]
        print_table(["lengths shuffled", *heads], _table(Day.of(source)))
        print_table(["lengths in order", *heads], _table(replace(Day.of(source), in_order=True)))
