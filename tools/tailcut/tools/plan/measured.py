"""The timing that a request log shows, which overrides any estimate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import StepTiming
from tailcut.core.tiers import FLEX
from tailcut.router.explain.table import Table
from tailcut.router.explain.timings import timings_in
from tailcut.tools.hardware.timing import LEAST_STEP_MS, rounded
from tailcut.tools.plan.builds import Build
from tailcut.tools.timelines import read_timelines

_LEAST_MEASURED = 200
"""Streamed answers. Only a first token tells a prompt's time from its answer's."""
_MEASURED_ERROR = 0.05


def measured_in(path: Path, service: str | None = None) -> StepTiming | None:
    """The timing of the pool that answered most. None unless `path` is a request log with enough answers."""
    try:
        timelines, _ = read_timelines(str(path), service)
    except InputError:
        return None
    whole = [t for t in timelines if t.ending == "completed" and t.timings_ms.get("total")]
    streamed = [t for t in whole if t.timings_ms.get("first_token") and t.tier != FLEX]
    if len(streamed) < _LEAST_MEASURED:
        return None
    pools = [answer.pool or "" for answer in streamed]
    table = Table(sorted(whole, key=lambda answer: answer.timestamp))
    timing = timings_in(table)[max(sorted(set(pools)), key=pools.count)]
    terms = {
        "stepMs": max(LEAST_STEP_MS, 1e3 * timing.step),
        "tokenMs": 1e3 * timing.answer,
        "prefillMs": 1e3 * timing.prompt,
        "kvMs": 1e6 * timing.context,
        "pairsMs": 1e9 * timing.pair,
    }
    return StepTiming.model_validate({name: rounded(value) for name, value in terms.items()})


def _scales(timing: StepTiming) -> dict[str, float]:
    """By what each measured figure is carried over. Small terms follow large ones that have the same
    cause."""
    step_ms = timing.step_ms + timing.experts_ms / 2
    return {
        "step_ms": step_ms,
        "token_ms": timing.prefill_ms,
        "prefill_ms": timing.prefill_ms,
        "kv_ms": timing.kv_ms,
        "pairs_ms": timing.pairs_ms,
    }


def logged_on(builds: Sequence[Build], gpu: str, gpus: int | None) -> Build:
    """The build that a log is taken to be from. By default it is the narrowest of that GPU."""
    for build in builds:
        if build.layout.gpu.name == gpu and gpus in (None, build.gpus):
            return build
    raise InputError(
        f"the log is taken to be from {gpus or 'up to 8'} of the first --gpu, {gpu}, where this model could "
        "not start: put the log's own GPU first, and give its replicas' size with --logged-gpus"
    )


def with_timing(builds: Sequence[Build], measured: StepTiming, logged: Build) -> list[Build]:
    """The others differ from the `logged` one as their estimates do, and keep an estimate's margin."""
    base = _scales(logged.timing)

    def carried_to(build: Build) -> Build:
        ratios = {name: ms / base[name] if base[name] else 1.0 for name, ms in _scales(build.timing).items()}
        timing = measured.model_copy(
            update={name: rounded(getattr(measured, name) * by) for name, by in ratios.items()}
        )
        return replace(
            build, timing=timing, source=None, margin=_MEASURED_ERROR if build is logged else build.margin
        )

    return list(map(carried_to, builds))
