"""Searches, with the simulator, for the cheapest service that meets an objective on some traffic.

Fleets are sized on the busiest stretch of the traffic. The winner and its rival then run on all of it.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec, with_changes
from tailcut.core.scaling.autoscaler import Autoscaler
from tailcut.core.spec.section import seconds
from tailcut.core.spec.service import API_VERSION, KIND, Spec
from tailcut.tools.simulator import setup
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic import report
from tailcut.tools.traffic.arrivals import Floats
from tailcut.workers.sim.profile import profile_of, profiles

SLOTS = (16, 64, 256)
STARTUP_S = 180
_SEARCHED, _CHECKED = 3000, 40_000
"""Requests."""
_MOST_REPLICAS = 1000
_NAMES = {1: ["all"], 2: ["short", "long"], 3: ["short", "medium", "long"]}


@dataclass(frozen=True)
class Gpu:
    """A timing profile and its price."""

    profile: str
    price: float
    """Of one GPU for an hour."""


def gpu_of(text: str, model: str) -> Gpu:
    """`h100=2.5` takes the profile of that GPU that is nearest to the model's size. A whole profile's name
    also does."""
    name, _, price = text.strip().lower().partition("=")
    if not re.fullmatch(r"\$?\d{1,6}([.,]\d+)?", price.strip()) or not (
        amount := float(price.strip(" $").replace(",", "."))
    ):
        raise InputError(f"--gpu takes a type and its price an hour, such as h100=2.50, not {text!r}")
    if (name := name.strip()) in profiles():
        return Gpu(name, amount)
    if not any(profile.startswith(f"{name}-") for profile in profiles()):
        raise InputError(f"there is no GPU profile {name!r}; there are: {', '.join(profiles())}")
    if not (size := re.search(r"(\d+(?:\.\d+)?)b\b", model.lower().replace("_", "-"))):
        raise InputError(
            f"the size of {model} is not in its name: give a whole profile, such as {name}-8b={amount:g}"
        )
    return Gpu(
        f"{name}-70b-fp8" if float(size[1]) > 24 else f"{name}-8b" + "-fp8" * ("fp8" in model.lower()), amount
    )


@dataclass
class Fleet:
    """One candidate, and how it fared."""

    gpu: Gpu
    spec: Spec
    counts: list[int]
    summary: report.Summary
    p95_s: float
    """Of what the objective measures."""
    meets: bool
    cost_per_hour: float

    @property
    def tails(self) -> tuple[float, float]:
        return self.summary["short"]["total"]["p99"] or 0.0, self.summary["all"]["total"]["p99"]


@dataclass
class Traffic:
    """Requests and their arrival times."""

    requests: Sequence[Request]
    arrivals: Floats

    def busiest(self, count: int) -> "Traffic":
        if len(self.requests) <= count:
            return self
        work = np.cumsum([request.output_tokens + request.prompt_tokens / 10 for request in self.requests])
        at = int(
            np.argmax((work[count:] - work[:-count]) / (self.arrivals[count:] - self.arrivals[:-count] + 1))
        )
        return Traffic(self.requests[at : at + count], self.arrivals[at : at + count] - self.arrivals[at])

    def run(self, gpu: Gpu, spec: Spec, counts: list[int], *, autoscale: bool = False) -> Fleet:
        scaling = Scaling(Autoscaler(spec).decide, STARTUP_S) if autoscale else None
        outcomes = Simulation(spec, counts, scaling=scaling).run(self.requests, self.arrivals)
        (measure, objective_s), summary = spec.objective.goal(), report.summarise(outcomes)
        p95_s, token_s = summary["all"][measure]["p95"], summary["all"]["between_tokens"]["p50"] or 0
        meets = (
            p95_s <= objective_s
            and token_s <= seconds(spec.objective.time_per_output_token or "1h")
            and not summary["failed"]
        )
        gpus = sum(counts) * profile_of(spec.engine).gpus
        if autoscale:
            gpus = (
                summary["gpu_hours"]
                * 3600
                / max(1.0, float(np.nanmax(np.nan_to_num(outcomes.total, posinf=0) + self.arrivals)))
            )
        return Fleet(gpu, spec, counts, summary, p95_s, meets, gpus * gpu.price)


def _rank(fleet: Fleet) -> tuple[bool, float, float]:
    return not fleet.meets, fleet.cost_per_hour if fleet.meets else fleet.p95_s, math.prod(fleet.tails)


class Planner:
    """One search."""

    def __init__(
        self, model: str, objective: dict[str, str], traffic: Traffic, advance: Callable[[], object]
    ) -> None:
        self._base = {"model": model, "objective": objective}
        parse_spec(self._base)
        self.all, self._peak, self._advance = traffic.busiest(_CHECKED), traffic.busiest(_SEARCHED), advance

    def _spec(self, gpu: Gpu, bounds: Sequence[int], slots: Sequence[int], policy: str = "tailcut") -> Spec:
        pools = [
            {"name": name, "upToTokens": bound, "maxReplicas": _MOST_REPLICAS, "engine": {"slots": count}}
            for name, bound, count in zip(_NAMES[len(slots)], [*bounds, None], slots, strict=True)
        ]
        engine = {"sim": {"profile": gpu.profile}}
        return parse_spec(self._base | {"engine": engine, "pools": pools, "router": {"policy": policy}})

    def _smallest(self, gpu: Gpu, spec: Spec, start: int = 0, most: int = _MOST_REPLICAS) -> Fleet:
        """The fewest replicas that meet the objective, or else the most that still helped."""
        peak, work = self._peak, setup.work_by_pool(spec, self._peak.requests)
        tried: dict[int, Fleet] = {}

        def meets(replicas: int) -> bool:
            tried[replicas] = peak.run(gpu, spec, setup.shared_out(replicas, work))
            return tried[replicas].meets

        low = min(most - 1, int(0.7 * sum(work) * len(peak.requests) / max(30.0, peak.arrivals[-1])))
        high = min(most, max(low + 1, start or math.ceil(low * 1.6)))
        while not meets(high):
            if (
                high >= most
                or len(tried) > 4
                or (low in tried and tried[high].p95_s > 0.9 * tried[low].p95_s > 0)
            ):
                self._advance()
                return tried[high]
            low, high = high, min(most, math.ceil(high * 1.6))
        while high - low > max(1, high // 25):
            middle = (low + high + bool(start)) // 2
            low, high = (low, middle) if meets(middle) else (middle, high)
        self._advance()
        return tried[high]

    def _layouts(self, slots: int) -> Iterator[tuple[list[int], list[int]]]:
        half, most = (int(q) for q in np.quantile([r.predicted for r in self._peak.requests], [0.4, 0.85]))
        yield [], [slots]
        yield [half], [slots, slots]
        yield [half], [2 * slots, slots // 2]
        yield [64, 512], [slots] * 3
        yield [half, max(most, half + 1)], [2 * slots, slots, slots // 2]

    @staticmethod
    def steps(gpus: Sequence[Gpu]) -> int:
        return len(gpus) * len(SLOTS) + 5 + 3

    def search(self, gpus: Sequence[Gpu]) -> tuple[Fleet, Fleet, Fleet]:
        """One shared pool behind a fewest-in-flight balancer, our best, and our best as it autoscales."""
        shared = min(
            (
                self._smallest(gpu, self._spec(gpu, [], [slots], "least-loaded"))
                for gpu in gpus
                for slots in SLOTS
            ),
            key=_rank,
        )
        gpu, replicas = shared.gpu, sum(shared.counts)
        single, *pooled = (
            self._smallest(gpu, self._spec(gpu, *layout), replicas, replicas + 1 + replicas // 4)
            for layout in self._layouts(shared.spec.slots_of(shared.spec.pools[0]))
        )
        # Pools must earn their place: on one replica there is nothing to split.
        best = min(
            (
                fleet
                for fleet in pooled
                if sum(fleet.counts) > 1 and helps(fleet, single) and helps(fleet, shared)
            ),
            key=_rank,
            default=single,
        )
        ranged = with_changes(best.spec, {"pools": self._ranges(best)})
        results = []
        for spec, counts, autoscale in (
            (shared.spec, shared.counts, False),
            (best.spec, best.counts, False),
            (ranged, best.counts, True),
        ):
            results.append(self.all.run(gpu, spec, counts, autoscale=autoscale))
            self._advance()
        return results[0], results[1], results[2]

    def _ranges(self, fleet: Fleet) -> list[dict[str, Any]]:
        """From what the quietest five minutes need, to half as much again as the peak."""
        per_spell = np.bincount((self.all.arrivals // 300).astype(int))[:-1]
        calm = per_spell.min() / per_spell.max() if len(per_spell) > 1 else 1.0
        least = setup.shared_out(
            max(1, math.ceil(calm * sum(fleet.counts))), [count + 1e-9 for count in fleet.counts]
        )
        return [
            pool.model_dump(by_alias=True, exclude_none=True)
            | {"minReplicas": low, "maxReplicas": min(_MOST_REPLICAS, max(low, math.ceil(1.5 * count), 1))}
            for pool, count, low in zip(fleet.spec.pools, fleet.counts, least, strict=True)
        ]


def helps(ours: Fleet, rival: Fleet) -> bool:
    if ours.meets != rival.meets or ours.cost_per_hour != rival.cost_per_hour:
        return _rank(ours) < _rank(rival)
    (short, every), (their_short, their_every) = ours.tails, rival.tails
    return every < 0.9 * their_every or (short < 0.8 * their_short and every < 1.1 * their_every)


def manifest(name: str, fleet: Fleet) -> dict[str, Any]:
    """The InferenceService that runs `fleet` on real GPUs."""
    timing, spec = profile_of(fleet.spec.engine), fleet.spec.model_dump(by_alias=True, exclude_none=True)
    engine: dict[str, Any] = {"type": "vllm", "gpus": timing.gpus, "batchTokens": timing.batch_tokens}
    if fleet.gpu.profile.endswith("fp8") and "fp8" not in fleet.spec.model.lower():
        engine["quantization"] = "fp8"
    written = {
        "model": spec["model"],
        "engine": engine,
        "objective": spec["objective"],
        "scaling": {"gpuPricePerHour": fleet.gpu.price},
        "pools": spec["pools"],
    }
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": written}
