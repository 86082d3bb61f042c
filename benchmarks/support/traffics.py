"""The kinds of traffic that engines of real size are judged on, and the figures that are taken of a run.

- **Load** is the share of the fleet's time that would go to tokens if nothing were cached.
- **Short** is the third of requests with the least unloaded time, prefill included.
- **Late** is over 0.5 s plus three times the unloaded time.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support.inputs import Inputs
from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.service import Spec
from tailcut.tools.simulator import setup, sources, workload
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic import report
from tailcut.tools.traffic.arrivals import Floats, poisson, replayed
from tailcut.workers.sim.profile import profile_of

TAU = str(workload.DEFAULT_TAU)
RIVALS = ["llm-d-weighted", "llm-d-sticky", "dynamo", "lmetric"]
LOADS = {"Mooncake": 0.6, "blend": 0.5, "Azure code": 0.15, "Azure conversation": 0.45, "prompts": 0.6}
_FILES = {"Mooncake": "mooncake*", "Azure code": "Azure*_code.csv", "Azure conversation": "Azure*_conv.csv"}
_CONTEXT_TOKENS = 131_072
_MOST_TURNS = 30


class Figures(NamedTuple):
    """What one run achieved. Times are in seconds."""

    short_p99: float
    late: float
    p99: float
    cache_hits: float
    first_token_p90: float

    @classmethod
    def of(cls, run: report.Outcomes) -> "Figures":
        short = run.total[report.thirds(run.unloaded) == 0]
        short_p99, p99 = (float(np.quantile(times, 0.99, method="nearest")) for times in (short, run.total))
        late, hits = float(1 - run.on_time.mean()), run.more.get("prefix_hit_rate", 0)
        return cls(short_p99, late, p99, hits, float(np.quantile(run.first_token, 0.9, method="nearest")))

    def __str__(self) -> str:
        return f"{self.short_p99:.1f} / {100 * self.late:.1f} / {self.p99:.1f}"


def source_of(inputs: Inputs, name: str) -> sources.Source | None:
    if name == "prompts":
        requests = [replace(r, output_tokens=min(2048, r.output_tokens)) for r in inputs.requests]
        return replace(sources.opened(None), requests=requests)
    if name == "agents":
        return _agents(inputs)
    if name != "blend":
        return inputs.trace(_FILES[name], TAU)
    mooncake, code, conversation = (inputs.trace(pattern, TAU) for pattern in _FILES.values())
    if not (mooncake and code and conversation) or mooncake.times is None:
        return None
    first = replace(mooncake, requests=mooncake.requests[:3000], times=mooncake.times[:3000])
    return sources.mixed([first, code, conversation], 0)


def _agents(inputs: Inputs) -> sources.Source | None:
    """Each session's first 30 turns, as far as they fit an 8B model's context, with no pause over a minute.
    Every subagent's turns are kept likewise, as a session of their own if they come later than that."""
    if (source := inputs.trace("coding_agent*", TAU)) is None:
        return None
    kept: list[workload.Request] = []
    places: dict[int, tuple[int, int]] = {}
    """For each request that is kept: its place among those, and which turn of its agent it is."""
    for index, request in enumerate(source.requests):
        before = index - request.after
        is_first = not request.after or (request.is_nested and not source.requests[before].is_nested)
        place, turn = places.get(before, (len(kept), 0 if is_first else _MOST_TURNS))
        turn = 1 if is_first else turn + 1
        if turn <= _MOST_TURNS and request.prompt_tokens + request.output_tokens <= _CONTEXT_TOKENS:
            places[index] = len(kept), turn
            kept.append(replace(request, after=len(kept) - place, think_s=min(60, request.think_s)))
    return replace(source, requests=kept)


@dataclass(frozen=True)
class Race:
    """Some traffic, and a fleet of like engines that compute 2,048 tokens a step."""

    source: sources.Source
    load: float
    replicas: int = 8
    profile: str = "h100-8b-served"
    count: int | None = None
    seed: int = 0
    slots: int = 256

    def spec(self, policy: str, **changes: Any) -> Spec:
        engine = {"slots": self.slots, "batchTokens": 2048, "sim": {"profile": self.profile}}
        return parse_spec(
            {"model": "m", "engine": engine, "router": {"policy": policy, "maxQueue": 10**6}} | changes
        )

    def traffic(self) -> tuple[list[workload.Request], Floats]:
        requests = self.source.stream(self.count or len(self.source.requests), self.seed)
        work_s = profile_of(self.spec("tailcut").engine).work_s(*workload.sizes(requests))
        rate = self.load * self.replicas / float(work_s.mean())
        if self.source.times is None:
            return requests, poisson(len(requests), rate, self.seed, bursts=not self.source.has_sessions)
        times = replayed(self.source.times, len(requests), None)
        return requests, times * len(times) / times[-1] / rate

    def outcomes(self, policy: str, **changes: Any) -> report.Outcomes:
        """The replicas are shared among the pools by their work."""
        spec = self.spec(policy, **changes)
        counts = setup.shared_out(self.replicas, setup.work_by_pool(spec, self.source.requests))
        return Simulation(spec, counts).run(*self.traffic())

    def run(self, policy: str, **changes: Any) -> Figures:
        return Figures.of(self.outcomes(policy, **changes))
