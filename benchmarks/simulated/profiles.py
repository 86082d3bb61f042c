"""Fits the simulator's GPU profiles to NVIDIA's aiconfigurator, which works offline from measured kernels.

It prints each fit for `profiles.yaml`, and the error of the profile that is shipped.
"""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from aiconfigurator_core.sdk.engine import EngineHandle
from scipy.optimize import nnls

from benchmarks.support.inputs import Inputs, print_table
from tailcut.core.prompt import pairs_in
from tailcut.workers.sim.profile import widths

MODELS = {"8b": "meta-llama/Meta-Llama-3.1-8B", "70b": "meta-llama/Meta-Llama-3.1-70B"}
LONGEST = 100_000


def _steps(engine: Any, kv_tokens: int) -> Iterator[tuple[tuple[float, ...], float]]:
    """Answers that advance, prompt tokens, KV read and pairs; and the milliseconds that such a step takes."""
    for answers in (1, 4, 16, 32, 64, 128, 256):
        for context in (256, 1000, 4000, 16_000, LONGEST):
            if answers * context <= kv_tokens:
                yield (answers, 0, answers * context, 0), engine.predict_decode_latency(answers, context)
    for new in (128, 512, 1024, 2048, 8192):
        for cached in (0, 2048, 8192, 32_768, LONGEST - new):
            yield (0, new, 0, pairs_in(new, cached)), engine.predict_prefill_latency(1, cached + new, cached)


def _rows() -> Iterator[list[object]]:
    for name, shipped in ((name, each) for name, known in widths().items() for each in known):
        gpu, size, *_ = name.split("-")
        modes = {"gemm_quant_mode": "fp8"} if name.endswith("fp8") else {}
        engine = EngineHandle.compile(MODELS[size], f"{gpu}_sxm", "vllm", tp_size=shipped.gpus, **modes)
        steps, true_ms = map(np.array, zip(*_steps(engine, shipped.kv_tokens), strict=True))
        terms = np.column_stack([np.ones(len(steps)), steps / [1, 1, 1e3, 1e6]])
        fit, _ = nnls(terms / true_ms[:, None], np.ones(len(steps)))  # for the least relative error
        names = "step_ms", "token_ms", "prefill_ms", "kv_ms", "pairs_ms"
        errors = np.abs([1000 * shipped.step_s(*step) for step in steps] / true_ms - 1)
        fitted = ", ".join(f"{field}: {value:.3g}" for field, value in zip(names, fit, strict=True))
        yield [name, shipped.gpus, fitted, f"{np.median(errors):.1%}", f"{errors.max():.0%}"]


def run(inputs: Inputs) -> None:
    logging.getLogger("aiconfigurator_core").setLevel(logging.ERROR)
    print_table(["profile", "GPUs", "fit", "median error of a step", "largest"], _rows())
