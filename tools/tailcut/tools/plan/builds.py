"""The replicas that a plan may buy: each GPU on offer, at each width and quantization that vLLM can start."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import Engine, StepTiming
from tailcut.core.spec.hostcache import only_mirrors
from tailcut.core.spec.launch import VLLM_IMAGE
from tailcut.core.spec.section import GIB
from tailcut.core.spec.service import BATCH_TOKENS, SLOTS
from tailcut.tools.hardware import gpus, quantization
from tailcut.tools.hardware.gpus import Gpu
from tailcut.tools.hardware.layout import EXPERT_PARALLEL_FLAG, Layout
from tailcut.tools.hardware.model import Model
from tailcut.tools.hardware.timing import Source, timed

WIDTHS = 1, 2, 4, 8
ESTIMATED_ERROR = 0.15
"""The share by which real steps may be slower than estimated ones. docs/planning.md has the evidence."""
_BATCH_TOKENS_FOR_PICTURES = 8192
"""Some models with pictures do not start unless a whole picture fits in one step."""
_CONTEXT_STEP = 1024
_ON_AMD = {"gpuResource": "amd.com/gpu", "image": VLLM_IMAGE.replace(":", "-rocm:")}


class Offer(NamedTuple):
    """A kind of GPU, and the price of one for an hour."""

    gpu: Gpu
    price: float

    @classmethod
    def of(cls, text: str) -> "Offer":
        name, _, price = (part.strip(" $") for part in text.rpartition("="))
        if not re.fullmatch(r"\d{1,6}([.,]\d+)?", price) or not (amount := float(price.replace(",", "."))):
            raise InputError(f"--gpu takes a type and its price an hour, such as h100=2.50, not {text!r}")
        return cls(gpus.named(name), amount)


@dataclass(frozen=True, eq=False)
class Build:
    """One replica that would start."""

    layout: Layout
    price: float
    """Of one of its GPUs for an hour."""
    engine: dict[str, Any]
    """As a spec gives it."""
    context_tokens: int
    """The longest context that it surely holds, up to the model's."""
    timing: StepTiming
    source: Source | None
    """None where the timing was measured."""
    margin: float
    """It must meet the objective with steps that are slower by this share."""

    @property
    def gpus(self) -> int:
        return self.layout.gpus

    def with_host_cache(self, gib_per_gpu: int) -> "Build":
        """It gets none if that much would only mirror its GPUs' KV."""
        if gib_per_gpu * GIB <= self.layout.kv_bytes:
            return self
        return replace(self, engine=self.engine | {"hostCache": f"{gib_per_gpu * self.gpus}Gi"})

    def is_kin_of(self, other: "Build") -> bool:
        """Whether they differ in width alone, and so can hand KV to each other."""
        ours, theirs = ((b.layout.gpu, b.price, b.layout.quantization) for b in (self, other))
        return ours == theirs


def with_host_caches(builds: Sequence[Build], gib_per_gpu: int) -> list[Build]:
    """Raises InputError if it could help none of them."""
    least_bytes = min(build.layout.kv_bytes for build in builds)
    if gib_per_gpu * GIB <= least_bytes:
        raise InputError(f"for each GPU, {only_mirrors(f'{gib_per_gpu}Gi', least_bytes)}")
    return [build.with_host_cache(gib_per_gpu) for build in builds]


def _laid_out(model: Model, gpu: Gpu, width: int, quantized: str | None) -> tuple[dict[str, Any], Layout]:
    batch_tokens = _BATCH_TOKENS_FOR_PICTURES if model.takes_pictures else BATCH_TOKENS
    engine: dict[str, Any] = {"gpus": width, "batchTokens": batch_tokens}
    engine |= ({"quantization": quantized} if quantized else {}) | (_ON_AMD if gpu.maker == "amd" else {})
    if Layout.of(model, gpu, Engine.model_validate(engine), SLOTS).splits_experts_blocks:
        engine["args"] = [EXPERT_PARALLEL_FLAG]
    return engine, Layout.of(model, gpu, Engine.model_validate(engine), SLOTS)


def _longest_context(layout: Layout) -> int:
    most = layout.model.context_tokens
    lengths = [0, *range(_CONTEXT_STEP, most, _CONTEXT_STEP), most]
    too_long = bisect.bisect_left(lengths, True, lo=1, key=lambda n: not layout.holds(n, surely=True))
    return lengths[too_long - 1]


@dataclass(frozen=True)
class Wanted:
    """What the replicas are for."""

    model: Model
    usual_tokens: int
    longest_tokens: int
    """These two are of a request's prompt and answer together."""
    may_quantize: bool = False
    source: Source = "auto"

    def builds(self, offers: Sequence[Offer]) -> list[Build]:
        """In the order of the offers, the narrowest first. Raises InputError if there is none."""
        is_plain = self.model.quantization == quantization.NONE
        formats = [None, "fp8"] if self.may_quantize and is_plain else [None]
        builds, problems = [], {}
        for (gpu, price), quantized, width in itertools.product(offers, formats, WIDTHS):
            engine, layout = _laid_out(self.model, gpu, width, quantized)
            context_tokens = _longest_context(layout)
            if layout.problem or context_tokens < self.longest_tokens:
                no_room = f"its KV could not hold the longest request, of {self.longest_tokens:,} tokens"
                problems[gpu.name] = f"{layout}: {layout.problem or no_room}"
            else:
                estimate = timed(layout, self.usual_tokens, self.source)
                builds.append(Build(layout, price, engine, context_tokens, *estimate, ESTIMATED_ERROR))
        if not builds:
            cure = "--quantize, " * (is_plain and not self.may_quantize)
            raise InputError(
                "no replica within one node could start, so there is no spec. "
                f"{'; '.join(problems.values())}. "
                f"Try {cure}a quantized checkpoint, or a GPU with more memory. "
                "Or write a spec with engine.nodes, which plan does not search."
            )
        return builds
