"""One fleet on one stretch of traffic, run as `tailcut simulate` would run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tailcut.core.spec.section import seconds
from tailcut.core.spec.service import Spec
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request, sizes
from tailcut.tools.traffic import report
from tailcut.tools.traffic.arrivals import Floats
from tailcut.workers.sim.profile import Profile, profile_of

STARTUP_S = 180
_LONGEST_LULL_S = 30
_PARTS = 4
_LEAST_IN_A_PART = 100


@dataclass
class Fleet:
    """One candidate, and how it fared."""

    spec: Spec
    counts: list[int]
    summary: report.Summary
    p95_s: float
    """Of what the objective measures."""
    worst_p95_s: float
    """The same, in the worst quarter of the requests."""
    cost_per_hour: float

    @property
    def replicas(self) -> int:
        return sum(self.counts)

    @property
    def token_s(self) -> float:
        return float(self.summary["all"]["between_tokens"]["p50"] or 0)

    @property
    def overrun(self) -> float:
        """The worst of its figures over what the objective allows."""
        pace = self.spec.objective.time_per_output_token
        return max(self.worst_p95_s / self.spec.objective.goal()[1], self.token_s / seconds(pace or "1h"))

    @property
    def meets(self) -> bool:
        return self.overrun <= 1 and not self.summary["failed"]

    @property
    def tails(self) -> tuple[float, float]:
        return self.summary["short"]["total"]["p99"] or 0.0, self.summary["all"]["total"]["p99"]


@dataclass
class Traffic:
    """Requests and their arrival times."""

    requests: Sequence[Request]
    arrivals: Floats

    def busiest(self, count: int, profile: Profile) -> "Traffic":
        """The `count` requests in a row that offer work at the highest rate."""
        if len(self.requests) <= count:
            return self
        work_s = np.cumsum(profile.work_s(*sizes(self.requests)))
        span_s = self.arrivals[count:] - self.arrivals[:-count] + 1
        at = int(np.argmax((work_s[count:] - work_s[:-count]) / span_s))
        # A session's turn whose earlier turn is left out starts a session.
        requests = [
            replace(r, after=0) if r.after > n else r for n, r in enumerate(self.requests[at:][:count])
        ]
        return Traffic(requests, self.arrivals[at : at + count] - self.arrivals[at])

    def without_lulls(self) -> "Traffic":
        """Idle time is slow to simulate, and tells nothing about a fleet of fixed size."""
        return Traffic(self.requests, np.minimum(np.diff(self.arrivals, prepend=0), _LONGEST_LULL_S).cumsum())

    def run(self, spec: Spec, counts: list[int], *, autoscale: bool = False) -> Fleet:
        scaling = Scaling.of(spec, STARTUP_S) if autoscale else None
        simulation = Simulation(spec, counts, scaling=scaling)
        outcomes = simulation.run(self.requests, self.arrivals)
        summary, (measure, _) = report.summarise(outcomes), spec.objective.goal()
        p95_s, times = summary["all"][measure]["p95"], getattr(outcomes, measure)
        parts = np.array_split(times, max(1, min(_PARTS, len(times) // _LEAST_IN_A_PART)))
        worst_p95_s = max(float(np.quantile(part, 0.95, method="inverted_cdf")) for part in parts)
        gpus: float = sum(counts) * profile_of(spec.engine).gpus
        if autoscale:
            gpus = simulation.fleet.gpu_s / (int(simulation.now) + 1)
        cost = gpus * (spec.scaling.gpu_price_per_hour or 0)
        return Fleet(spec, counts, summary, p95_s, max(p95_s, worst_p95_s), cost)
