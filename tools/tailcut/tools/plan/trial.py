"""Runs one fleet on the traffic or on a part of it, as `tailcut simulate` would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.core.files.spec import parse, parse_spec
from tailcut.core.spec.objective import Objective
from tailcut.core.spec.service import Spec
from tailcut.tools.plan.shapes import Candidate, Counts, Shape
from tailcut.tools.plan.traffic import Traffic
from tailcut.tools.simulator import attainment
from tailcut.tools.simulator.attainment import Figure
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import sizes
from tailcut.tools.traffic import report

STARTUP_S = 180
_MOST_SHOWN = 5000
"""Fleets are compared with each other on up to so many requests, and otherwise on the hardest part."""


@dataclass
class Fleet:
    """A candidate, and how it fared."""

    candidate: Candidate
    summary: report.Summary
    p95_s: float
    """Of what the objective measures, over all the requests."""
    worst_p95_s: float
    worst: Figure
    """Of all the objective's figures in all the parts, the one that is highest for its bound."""
    cost_per_hour: float

    @property
    def meets(self) -> bool:
        return self.worst.overrun <= 1 and not self.summary["failed"]

    @property
    def short_p99_s(self) -> float:
        return float(self.summary["short"]["total"]["p99"] or 0)

    @property
    def p99_s(self) -> float:
        return float(self.summary["all"]["total"]["p99"])


class _MissedError(Exception):
    """So many requests are late already that the rest of the run could not mend it."""


class Trials:
    """The traffic and the objective of one plan."""

    def __init__(self, traffic: Traffic, objective: dict[str, str]) -> None:
        self.aim = objective
        self.objective = parse(Objective, objective, root="objective")
        self.traffic = traffic.split_at_long_pauses().without_stragglers()
        self.parts = self.traffic.each_part()

    def _spec(self, candidate: Candidate, *, slowed: bool) -> Spec:
        sims = [candidate.simulated(build, slowed=slowed) for build in candidate.shape.builds]
        return parse_spec(candidate.spec(self.aim, sims) | {"router": {"policy": candidate.policy}})

    def busy_gpus(self, shape: Shape, part: int) -> float:
        """The fewest GPUs that a part's work would keep busy. Either pool may serve either kind of work."""
        work = self.parts[part].work_a_second
        return sum(
            min(shape.gpus_for(b, kind, self.objective.token_s) for b in shape.builds) for kind in work
        )

    def splits(self, shape: Shape, gpus: int) -> list[Counts]:
        """Sessions take several times as long to simulate, so only their likeliest split is tried."""
        splits = shape.likely_splits(gpus, *self.traffic.work_a_second)
        return splits[:1] if self.traffic.has_sessions else splits

    def alone(self, shape: Shape) -> report.Outcomes:
        """Each request on an idle replica of the widest build, with all that could be cached."""
        profile, traffic = shape.profile(shape.builds[-1]), self.traffic
        (prompt, output), new = sizes(traffic.requests), traffic.new_tokens
        first_s = profile.unloaded_s(new, np.ones(len(new)))
        total_s = first_s + profile.unloaded_s(prompt, output) - profile.unloaded_s(prompt, np.ones(len(new)))
        no_gaps = np.zeros(0), np.zeros((0, 3))
        return report.Outcomes(
            traffic.arrivals, output, total_s, np.zeros(len(new)), first_s, total_s, *no_gaps
        )

    def overrun_alone(self, shape: Shape) -> float:
        """Above 1, no count of this shape could meet the objective."""
        alone = self.alone(shape)
        return max(
            f.overrun for part in self.traffic.parts for f in attainment.figures(self.objective, alone, part)
        )

    def most_useful_replicas(self, shape: Shape) -> int:
        """With this many, nearly every request would have a replica to itself."""
        arrivals, ends = self.traffic.arrivals, np.sort(self.traffic.arrivals + self.alone(shape).total)
        return 2 * int(np.max(np.arange(len(arrivals)) + 1 - np.searchsorted(ends, arrivals)))

    def _judged(
        self, candidate: Candidate, run: report.Outcomes, cost: float, *, whole: bool = True
    ) -> Fleet:
        """A run on the whole traffic is judged in each part."""
        parts = self.traffic.parts if whole else [np.arange(len(run.total))]
        by_part = [list(attainment.figures(self.objective, run, part)) for part in parts]
        worst = max((figure for figures in by_part for figure in figures), key=lambda figure: figure.overrun)
        summary = report.summarise(run)
        p95_s = summary["all"][self.objective.goal().measure]["p95"]
        worst_p95_s = max(figures[0].seconds for figures in by_part)
        return Fleet(candidate, summary, p95_s, worst_p95_s, worst, cost)

    def outcomes(self, candidate: Candidate, *, slowed: bool = False) -> report.Outcomes:
        simulation = Simulation(self._spec(candidate, slowed=slowed), candidate.counts)
        return simulation.run(self.traffic.requests, self.traffic.arrivals)

    def run_slowed(self, candidate: Candidate) -> Fleet:
        """On all of the traffic, judged in each part."""
        return self._judged(candidate, self.outcomes(candidate, slowed=True), candidate.cost_per_hour)

    @property
    def shows_all(self) -> bool:
        return len(self.traffic.requests) <= _MOST_SHOWN and not self.traffic.has_sessions

    def run(self, candidate: Candidate, hardest_part: int) -> Fleet:
        """For the figures that are shown."""
        traffic = self.traffic if self.shows_all else self.parts[hardest_part]
        simulation = Simulation(self._spec(candidate, slowed=False), candidate.counts)
        run = simulation.run(traffic.requests, traffic.arrivals)
        return self._judged(candidate, run, candidate.cost_per_hour, whole=self.shows_all)

    def run_autoscaled(self, candidate: Candidate, least: Sequence[int]) -> Fleet:
        """It starts at the candidate's counts, and may fall to `least`."""
        spec = self._spec(candidate, slowed=False)
        for pool, count in zip(spec.pools, least, strict=True):
            pool.min_replicas = count
        simulation = Simulation(spec, candidate.counts, scaling=Scaling.of(spec, STARTUP_S))
        run = simulation.run(self.traffic.requests, self.traffic.arrivals)
        cost = candidate.shape.price * simulation.fleet.gpu_s / (int(simulation.now) + 1)
        return self._judged(candidate._replace(counts=tuple(least)), run, cost)

    def p99_s_if_met(self, candidate: Candidate, part: int) -> float:
        """On one part, with slowed steps. It is infinite if the objective is missed, which ends the run
        early."""
        traffic = self.parts[part]
        simulation = Simulation(self._spec(candidate, slowed=True), candidate.counts)
        limits = (*self.objective.goal()[:2], 0.05), ("total", self.objective.total_s, 0.01)

        def check(_: int) -> None:
            for measure, bound_s, share in limits:
                if np.mean(simulation.least_times(measure) > bound_s) > share:
                    raise _MissedError

        try:
            run = simulation.run(traffic.requests, traffic.arrivals, check)
        except _MissedError:
            return math.inf
        figures = attainment.figures(self.objective, run)
        is_met = np.isfinite(run.total).all() and all(figure.overrun <= 1 for figure in figures)
        return float(np.quantile(run.total, 0.99)) if is_met else math.inf
