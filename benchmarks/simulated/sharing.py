"""Simulated: three models on one GPU budget, against the smallest fixed fleet for each.

Each has six hours of a trace with a fourfold swing, and their peaks are two hours apart. Replicas start in
three minutes. An objective is held when queue-wait p95 is within 250 ms in 95% of minutes.
"""

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.support.day import STARTUP_S, TRAFFIC, Day, Result, spec_for
from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import source_of
from tailcut.core.scaling.loop import Round, ScalingLoop, share_budget
from tailcut.core.scaling.pools import Count
from tailcut.core.stats import RouterStats
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation

MODELS = {"Azure code": 6, "Azure conversation": 4, "Mooncake": 5}
"""Each model's traffic, with the size of fixed fleet that is tried first."""
RATE = 0.5
"""The share of the `autoscaling` benchmark's rate that each model gets."""
SHARES_OF_THE_SPLIT = (0.75, 0.875)
_MOST_MISSED = 0.05


def _smallest_fixed(day: Day, size: int) -> tuple[int, Result]:
    results: dict[int, Result] = {}
    while size and size not in results:
        result = results[size] = day.run(spec_for(day.profile, pools=False), [size], None)
        size += 1 if result.missed > _MOST_MISSED * result.minutes else -1
    return min((size, r) for size, r in results.items() if r.missed <= _MOST_MISSED * r.minutes)


def _shared(days: dict[str, Day], gpus: int) -> tuple[list[Result], int]:
    """Each model's result, and the most GPUs ever in use. The runs wait for each other at every decision."""
    specs = {name: spec_for(day.profile, pools=False) for name, day in days.items()}
    in_use: list[int] = []

    def share_out() -> None:
        held = {loops[name]: run.fleet.gpus for name, run in runs.items()}
        in_use.append(sum(held.values()))
        share_budget(gpus, held)

    together = threading.Barrier(len(days), share_out)

    class InStep(ScalingLoop):
        def step(self, now: float, counts: Mapping[str, Count], reports: Sequence[RouterStats]) -> Round:
            latest = super().step(now, counts, reports)
            with contextlib.suppress(threading.BrokenBarrierError):  # another model's day is over
                together.wait()
            return latest

    loops: dict[str, ScalingLoop] = {name: InStep(spec) for name, spec in specs.items()}

    def run_one(name: str) -> Result:
        try:
            return days[name].result_of(specs[name], runs[name])
        finally:
            together.abort()

    runs = {
        name: Simulation(spec, [gpus // len(days)], scaling=Scaling(loops[name], STARTUP_S))
        for name, spec in specs.items()
    }
    with ThreadPoolExecutor(len(days)) as threads:
        return list(threads.map(run_one, days)), max(in_use)


def _cells(results: Sequence[Result]) -> list[int]:
    return [round(sum(result.gpu_hours for result in results)), *(result.missed for result in results)]


def run(inputs: Inputs) -> None:
    days = {}
    for number, name in enumerate(MODELS):
        if source := source_of(inputs, name):
            days[name] = Day.of(source, RATE * TRAFFIC[name][0], TRAFFIC[name][1], number / len(MODELS))
    with ProcessPoolExecutor(2) as pool:
        sizes, results = zip(*pool.map(_smallest_fixed, days.values(), map(MODELS.get, days)), strict=True)
        rows = [[f"fixed at {' + '.join(map(str, sizes))}", sum(sizes), *_cells(results)]]
        budgets = [int(share * sum(sizes)) for share in SHARES_OF_THE_SPLIT]
        for gpus, (shared, most) in zip(
            budgets, pool.map(functools.partial(_shared, days), budgets), strict=True
        ):
            rows.append([f"a budget of {gpus}", most, *_cells(shared)])
    print_table(
        [
            "",
            "most GPUs",
            "GPU-hours",
            *(f"{name}: minutes missed of {r.minutes}" for name, r in zip(days, results, strict=True)),
        ],
        rows,
    )
