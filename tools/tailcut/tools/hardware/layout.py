"""A model on the GPUs of one replica: whether vLLM can start that way, and what room is left for KV.

vLLM takes a share of each GPU's memory. The weights and the largest step's working memory come out of that,
and the rest is KV. It refuses to start unless one request of the full context length fits there.
"""

from dataclasses import dataclass
from typing import Self

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import Engine
from tailcut.core.spec.section import GIB
from tailcut.core.spec.service import BATCH_TOKENS
from tailcut.tools.hardware import quantization
from tailcut.tools.hardware.gpus import Gpu
from tailcut.tools.hardware.model import Model
from tailcut.tools.hardware.quantization import Quantization

EXPERT_PARALLEL_FLAG = "--enable-expert-parallel"
_MEMORY_SHARE = 0.92
"""vLLM's default for --gpu-memory-utilization."""
_DRIVER_BYTES = 0.45 * GIB
"""What a GPU's driver keeps of the memory that it reports."""
_ENGINE_BYTES = 1.0 * GIB
"""CUDA's context and captured graphs."""
_COLLECTIVES_BYTES = 0.6 * GIB
_SAMPLING_BYTES = 20
"""For each slot and each token of the vocabulary: five copies of the scores."""
_DOUBT = 0.03
"""The share of a GPU's memory by which these estimates may be too hopeful."""


def _share_in(engine: Engine) -> float:
    given = "".join(engine.all_flags.values("--gpu-memory-utilization"))
    try:
        return min(1.0, float(given or _MEMORY_SHARE))
    except ValueError:
        raise InputError(f"--gpu-memory-utilization takes a share such as 0.9, not {given!r}") from None


@dataclass(frozen=True)
class Layout:
    """One replica. Sizes in bytes are those of one of its GPUs."""

    model: Model
    gpu: Gpu
    quantization: Quantization
    width: int
    stages: int
    ranks: int
    spreads_experts: bool
    """Each GPU holds some experts whole, and not a slice of every one."""
    kv_bits: int
    slots: int
    batch_tokens: int
    """These two are for each rank."""
    memory_share: float
    given_kv_bytes: int | None

    @classmethod
    def of(cls, model: Model, gpu: Gpu, engine: Engine, slots: int) -> Self:
        """`slots` is over all ranks."""
        flags, weights = engine.all_flags, model.quantization
        asked = "".join(flags.values("--quantization")) or engine.quantization
        if asked and weights == quantization.NONE:
            weights = quantization.by_name(asked) or weights
        kv_type = "".join(flags.values("--kv-cache-dtype")) or engine.kv_cache_type or ""
        return cls(
            model,
            gpu,
            weights,
            engine.width,
            engine.stages,
            engine.ranks,
            spreads_experts=EXPERT_PARALLEL_FLAG in flags or "-ep" in flags,
            kv_bits=8 if "fp8" in kv_type.lower() else 16,
            slots=slots // engine.ranks,
            batch_tokens=flags.number("--max-num-batched-tokens") or engine.batch_tokens or BATCH_TOKENS,
            memory_share=_share_in(engine),
            given_kv_bytes=flags.number("--kv-cache-memory-bytes"),
        )

    def __str__(self) -> str:
        name = self.gpu.name.upper()
        gpus = f"{self.gpus} {name}s" if self.gpus > 1 else f"one {name}"
        stored = f" in {self.quantization.name.upper()}" * (self.quantization != quantization.NONE)
        return f"{self.model.name}{stored} on {gpus}"

    @property
    def gpus(self) -> int:
        return self.width * self.stages * self.ranks

    @property
    def dense_bytes(self) -> float:
        """This and the next three are as if there were one stage."""
        model, spared = self.model, 0.0
        if self.quantization.spares_attention:
            spared = model.dense_parameters if model.expert else model.attention_parameters
        return (16 * spared + self.quantization.bits * (model.dense_parameters - spared)) / 8 / self.width

    @property
    def expert_bytes(self) -> float:
        """The ranks of a replica share one copy of the experts."""
        return self.model.expert_parameters * self.quantization.bits / 8 / (self.width * self.ranks)

    @property
    def layer_token_bytes(self) -> float:
        """The KV of one token in one layer. A head is never split, so past one head a GPU, it is copied."""
        return max(1.0, self.model.kv_heads / self.width) * self.model.kv_values * self.kv_bits / 8

    def request_bytes(self, context_tokens: float) -> float:
        state_bytes = 4 * self.model.state_values / self.width
        return self.layer_token_bytes * self.model.layer_tokens(context_tokens) + state_bytes

    @property
    def weight_bytes(self) -> float:
        return (
            2 * self.model.embedding_parameters / self.width + self.dense_bytes + self.expert_bytes
        ) / self.stages

    @property
    def kv_bytes(self) -> float:
        """The room for KV. It is below zero where the weights do not fit."""
        model = self.model
        step_bytes = 2 * self.batch_tokens * (6 * model.hidden + 3 * model.mlp / self.width)
        working_bytes = step_bytes + _SAMPLING_BYTES * self.slots * model.vocabulary
        reserved_bytes = _ENGINE_BYTES + _COLLECTIVES_BYTES * (self.gpus > 1)
        usable_bytes = self.memory_share * (self.gpu.memory_gib * GIB - _DRIVER_BYTES)
        return self.given_kv_bytes or usable_bytes - self.weight_bytes - working_bytes - reserved_bytes

    def kv_tokens(self, usual_tokens: int) -> int:
        """Over all ranks. With sliding windows it depends on how long requests usually are."""
        requests = self.kv_bytes * self.stages / self.request_bytes(usual_tokens)
        return max(1, int(self.ranks * requests * usual_tokens))

    def holds(self, context_tokens: int, *, surely: bool = False) -> bool:
        """Whether one request of that length fits. A step's new tokens come on top of a sliding window."""
        extra_bytes = self.layer_token_bytes * self.model.window_layers * self.batch_tokens
        states_bytes = self.slots * self.request_bytes(0)  # every slot must have room for its state
        needed = max(states_bytes, self.request_bytes(context_tokens) + extra_bytes) / self.stages
        return needed <= self.kv_bytes - surely * _DOUBT * self.gpu.memory_gib * GIB

    @property
    def splits_experts_blocks(self) -> bool:
        """Whether slicing every expert would cut through a block of quantized weights."""
        return bool(self.model.expert % (self.width * self.ranks * self.quantization.block))

    @property
    def problem(self) -> str | None:
        """Why vLLM could not start it, whatever the context length."""
        model, width = self.model, self.width
        if model.heads % width or (model.kv_heads % width and width % model.kv_heads):
            return f"its {model.heads} heads and {model.kv_heads} KV heads do not divide among {width} GPUs"
        if not model.expert and model.mlp % (width * self.quantization.block):
            return f"its quantized weights do not divide among {width} GPUs"
        if self.splits_experts_blocks and not self.spreads_experts and self.quantization.block > 1:
            return f"its quantized experts divide among {self.gpus} GPUs only with {EXPERT_PARALLEL_FLAG}"
        if self.gpu.maker == "amd" and self.quantization.name == "nvfp4":
            return "NVFP4 weights need an NVIDIA GPU"
        if self.kv_bytes <= 0:
            return (
                f"the weights take {self.weight_bytes / GIB:,.0f} GiB of each GPU, which has "
                f"{self.gpu.memory_gib:.0f} GiB, and at --gpu-memory-utilization {self.memory_share:g} that "
                "leaves no room for KV"
            )
        return None
