"""The GPUs that a plan may use: their price, and their timing for the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import StepTiming
from tailcut.core.tiers import FLEX
from tailcut.router.explain.delays import timings_in
from tailcut.router.explain.table import Table
from tailcut.tools.simulator import hardware
from tailcut.tools.timelines import read_timelines
from tailcut.workers.sim.profile import profiles

LEAST_MEASURED = 200
"""Streamed answers. Only a first token tells a prompt's time from its answer's."""
_LEAST_STEP_MS = 0.1


@dataclass(frozen=True)
class Gpu:
    """A timing profile and its price."""

    profile: str
    price: float
    """Of one GPU for an hour."""
    timing: StepTiming | None = None
    """Instead of the profile's."""


def gpu_of(text: str, model: str) -> Gpu:
    """`h100=2.5` takes that GPU's nearest profile to the model. A whole profile's name also does."""
    name, _, price = (part.strip(" $") for part in text.lower().partition("="))
    if not re.fullmatch(r"\d{1,6}([.,]\d+)?", price) or not (amount := float(price.replace(",", "."))):
        raise InputError(f"--gpu takes a type and its price an hour, such as h100=2.50, not {text!r}")
    if name in profiles():
        return Gpu(name, amount)
    if name not in hardware.gpu_types():
        raise InputError(f"there is no GPU profile {name!r}; there are: {', '.join(profiles())}")
    if (billions := hardware.billions_of(model)) is None:
        raise InputError(
            f"the size of {model} is not in its name: give a whole profile, such as {name}-8b={amount:g}"
        )
    return Gpu(hardware.nearest_profile(name, billions, fp8="fp8" in model.lower()), amount)


def measured_in(path: Path, service: str | None = None) -> StepTiming | None:
    """The timing of the pool that answered most. None unless `path` is a request log with enough answers."""
    try:
        timelines, _ = read_timelines(str(path), service)
    except InputError:
        return None
    whole = [t for t in timelines if t.ending == "completed" and t.timings_ms.get("total")]
    streamed = [t for t in whole if t.timings_ms.get("first_token") and t.tier != FLEX]
    if len(streamed) < LEAST_MEASURED:
        return None
    pools = [answer.pool or "" for answer in streamed]
    table = Table(sorted(whole, key=lambda answer: answer.timestamp))
    timing = timings_in(table)[max(sorted(set(pools)), key=pools.count)]
    terms = {
        "stepMs": max(_LEAST_STEP_MS, 1e3 * timing.step),
        "tokenMs": 1e3 * timing.answer,
        "prefillMs": 1e3 * timing.prompt,
        "kvMs": 1e6 * timing.context,
        "pairsMs": 1e9 * timing.pair,
    }
    return StepTiming.model_validate({name: _rounded(value) for name, value in terms.items()})


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def with_timing(gpus: Sequence[Gpu], measured: StepTiming) -> list[Gpu]:
    """The first is the one that was measured. The others differ from it as their profiles do."""
    first = profiles()[gpus[0].profile]

    def carried_to(gpu: Gpu) -> StepTiming:
        profile = profiles()[gpu.profile]
        terms = {n: _rounded(ms * getattr(profile, n) / getattr(first, n)) for n, ms in measured}
        return measured.model_copy(update=terms)

    return [replace(gpu, timing=carried_to(gpu)) for gpu in gpus]
