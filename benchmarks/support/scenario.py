"""A simulated fleet and its traffic, to be run under different policies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tailcut.core.files.spec import parse_spec, with_changes
from tailcut.tools.simulator import setup, workload
from tailcut.tools.simulator.engines import Batching
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic import report
from tailcut.tools.traffic.arrivals import Floats, poisson, replayed
from tailcut.tools.traffic.prompts import drawn


@dataclass
class Scenario:
    """A load of 1 is the rate that full engines serve with no cache hit."""

    requests: Sequence[workload.Request]
    load: float = 0.9
    slots: int = 32
    sim: dict[str, Any] = field(default_factory=dict)
    times: Floats | None = None
    count: int = 12_000
    replicas: int = 6
    burst_s: float = 2
    """The rate doubles for this long, in every six times as long."""

    def __post_init__(self) -> None:
        engine = {"slots": self.slots, "sim": self.sim}
        self.spec = parse_spec({"model": "m", "engine": engine, "router": {"maxQueue": 10**6}})
        self.counts = setup.shared_out(self.replicas, setup.work_by_pool(self.spec, self.requests))
        self.rate = self.load * setup.full_rate(self.spec, self.counts, self.requests)
        if self.times is None:
            self.stream = workload.repeated(self.requests, drawn(len(self.requests), self.count, 0))
            self.arrivals = (
                poisson(self.count, self.rate * self.burst_s / 2, 0, bursts=True) * self.burst_s / 2
            )
        else:
            self.stream, self.arrivals = list(self.requests), replayed(self.times, len(self.times), self.rate)

    def run(
        self,
        policy: str = "tailcut",
        batching: Batching | None = None,
        counts: Sequence[int] = (),
        **changes: Any,
    ) -> report.Summary:
        spec = with_changes(with_changes(self.spec, changes), {"router": {"policy": policy}})
        simulation = Simulation(spec, counts or self.counts, batching)
        return report.summarise(simulation.run(self.stream, self.arrivals))


def totals(summary: report.Summary) -> list[float]:
    """p99 of short requests, and p50 and p99 of all."""
    return [summary["short"]["total"]["p99"], summary["all"]["total"]["p50"], summary["all"]["total"]["p99"]]
