"""Simulated: the error of the learned costs against the true timing, on profiles that it is not told of.

It is the median over the prefills and steps of the traffic's own requests, after so many of them.
"""

from collections.abc import Iterator

import numpy as np

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import LOADS, Race, source_of
from tailcut.core.prompt import pairs_in
from tailcut.tools.simulator.run import Simulation
from tailcut.workers.sim.profile import profile_of

PROFILES = ["h100-8b", "h200-70b-fp8", "b200-8b-fp8"]


def _errors(race: Race) -> str:
    spec, (requests, arrivals) = race.spec("tailcut", pools=[{"name": "all"}]), race.traffic()
    simulation, true = Simulation(spec, [race.replicas]), profile_of(spec.engine)
    simulation.run(requests, arrivals)
    learned = simulation.scheduler.costs.timings["all"]
    prefills, steps = [], []
    for number, request in enumerate(requests):
        tokens, answers = request.prompt_tokens, 1 + number % 16
        # With the steps that it takes, as a prompt alone on an engine would be timed.
        chunks = -(-tokens // true.batch_tokens)
        true_s = true.step_s(0, tokens, 0, pairs_in(tokens, 0)) + (chunks - 1) * true.step_s(0, 0, 0)
        prefills.append((learned.prefill_s(tokens) + chunks * learned.step) / true_s)
        steps.append(learned.step_s(answers, answers * tokens) / true.step_s(answers, 0, answers * tokens))
    return " / ".join(f"{np.median(np.abs(np.array(ratios) - 1)):.0%}" for ratios in (prefills, steps))


def _rows(inputs: Inputs) -> Iterator[list[object]]:
    for name, load in LOADS.items():
        if source := source_of(inputs, name):
            yield [name, *(_errors(Race(source, load, profile=profile, count=500)) for profile in PROFILES)]


def run(inputs: Inputs) -> None:
    print_table(["prefill / step, after 500 requests", *PROFILES], _rows(inputs))
