"""The ways to make a fleet of the same GPUs, and a search for the one that suits the rivals best."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.support.traffics import RIVALS, Figures, Race
from tailcut.tools.simulator.engines import Batching
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic.report import Outcomes
from tailcut.workers.sim.profile import widths

SPLIT_LOADS = {"Mooncake": 0.6, "blend": 0.4, "Azure conversation": 0.3}
PROFILES = ("h100-8b", "h100-8b-cautious", "h100-70b-fp8")
LIKE = ("8x1", "4x2", "2x4", "1x8")
"""One pool, as replicas times their width. A width of 1 is the narrowest replica that holds the model."""
SPLIT = "4x1+1x4"
SPLITS = (SPLIT, "2x2+1x4", "1x4+1x4", "4x1+2x2", "6x1+1x2", "3x2+1x2", "2x1+3x2", "4x1+4x1", "6x1+2x1")
"""A prefill pool, and a decode pool."""
HANDING_OFF = ("llm-d-pd", "dynamo-pd")
_ENGINE_SETTINGS: dict[str, Iterable[Any]] = {
    "batch_tokens": (1024, 2048, 8192),
    "chunk_tokens": (None, 512),
    "least_prefill_first": (False, True),
}
_THRESHOLDS_TOKENS = (0, 512, 2048, 8192, 32_768)


@dataclass(frozen=True)
class Setup:
    """A policy, the shape of its fleet, and its engines' settings."""

    policy: str = "tailcut"
    shape: str = LIKE[0]
    batch_tokens: int = 2048
    chunk_tokens: int | None = None
    least_prefill_first: bool = False
    """Whether the balancer sends each request's uncached length as its priority in the engine."""
    threshold_tokens: int | None = None
    has_roles: bool = True
    link_gigabytes_per_second: float | None = None
    link_slows_midway: bool = field(default=False, repr=False)
    """To a tenth of its speed."""

    @property
    def pools(self) -> list[list[int]]:
        """The replicas of each, and their width."""
        return [[int(number) for number in pool.split("x")] for pool in self.shape.split("+")]

    def __str__(self) -> str:
        notes = {
            f"steps of {self.batch_tokens}": self.batch_tokens != Setup.batch_tokens,
            f"chunks of {self.chunk_tokens}": self.chunk_tokens,
            "priority": self.least_prefill_first,
            f"from {self.threshold_tokens} tokens": self.threshold_tokens is not None,
        }
        return ", ".join([self.policy, self.shape, *(note for note, applies in notes.items() if applies)])


_FIRST_TRIES = (
    Setup("lmetric", least_prefill_first=True),
    Setup(HANDING_OFF[0], SPLIT, least_prefill_first=True, threshold_tokens=2048),
)


def _descend(best: Setup, choices: Mapping[str, Iterable[Any]], score: Callable[[Setup], float]) -> Setup:
    """Tries every value of one setting at a time, until no single change is better."""
    while True:
        before = best
        for name, values in choices.items():
            best = min([best, *(replace(best, **{name: value}) for value in values)], key=score)
        if best == before:
            return best


class Contest:
    """Runs setups on one race's traffic, each at most once. Load is measured against the race's own fleet."""

    def __init__(self, race: Race) -> None:
        self.race = race
        self._gpus = [profile.gpus for profile in widths()[race.profile]]
        self.figures = functools.cache(self._figures)

    def _pool(self, role: str, width: int, setup: Setup) -> dict[str, Any]:
        engine = {
            "tensorParallel": width * self._gpus[0],
            "batchTokens": setup.batch_tokens,
            "prefillChunkTokens": setup.chunk_tokens,
            "sim": {"linkGigabytesPerSecond": setup.link_gigabytes_per_second},
        }
        has_role = setup.has_roles and len(setup.pools) > 1
        up_to = 64 if role == "prefill" else None
        return {"name": role, "role": role if has_role else None, "upToTokens": up_to, "engine": engine}

    def simulation(self, setup: Setup) -> Simulation:
        roles = ("prefill", "decode")[-len(setup.pools) :]
        pools = [self._pool(role, width, setup) for role, (_, width) in zip(roles, setup.pools, strict=True)]
        router = {"policy": setup.policy, "maxQueue": 10**6, "pdThresholdTokens": setup.threshold_tokens}
        spec = self.race.spec(setup.policy, pools=pools, router=router)
        batching = Batching(least_prefill_first=setup.least_prefill_first)
        return Simulation(spec, [count for count, _ in setup.pools], batching)

    def outcomes(self, setup: Setup) -> Outcomes:
        simulation, (requests, arrivals) = self.simulation(setup), self.race.traffic()

        def slow_the_links(_: int) -> None:
            for url in simulation.scheduler.replicas:
                simulation.fleet.continuous_at(url).link.seconds_per_token *= 10

        if setup.link_slows_midway:
            simulation.at(arrivals[-1] / 2, slow_the_links, 0)
        return simulation.run(requests, arrivals)

    def _figures(self, setup: Setup) -> Figures:
        return Figures.of(self.outcomes(setup))

    def possible(self, shapes: Iterable[str]) -> list[str]:
        """Those whose widths the race's profile has."""
        return [
            shape
            for shape in shapes
            if all(width * self._gpus[0] in self._gpus for _, width in Setup(shape=shape).pools)
        ]

    def best_rivals(self, figure: str, like: Sequence[Setup] = ()) -> list[Setup]:
        """The rivals with the least of one of the `Figures`, the better first. Just one hands off.

        With `like`, those rivals keep their engine settings, and only shapes and thresholds are searched.
        """
        score = functools.partial(self._score, figure)
        found = []
        for start in like or _FIRST_TRIES:
            choices: dict[str, Iterable[Any]] = {"shape": self.possible(LIKE), "policy": RIVALS}
            if start.policy in HANDING_OFF:
                choices = {"threshold_tokens": _THRESHOLDS_TOKENS, "shape": self.possible(SPLITS)}
                choices["policy"] = HANDING_OFF
            if like:
                del choices["policy"]
            if not self.possible([start.shape]):
                start = replace(start, shape=self.possible(LIKE)[-1])
            found.append(_descend(start, choices if like else choices | _ENGINE_SETTINGS, score))
        return sorted(found, key=score)

    def best_rival_on_own_fleet(self, figure: str) -> Setup:
        choices = {"policy": RIVALS, **_ENGINE_SETTINGS}
        return _descend(
            replace(_FIRST_TRIES[0], shape=f"{self.race.replicas}x1"),
            choices,
            functools.partial(self._score, figure),
        )

    def _score(self, figure: str, setup: Setup) -> float:
        return float(getattr(self.figures(setup), figure))
