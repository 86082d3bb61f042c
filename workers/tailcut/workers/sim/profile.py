"""How long one step of an engine takes on a GPU."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import EngineSettings, Sim
from tailcut.core.spec.hostcache import host_cache_bytes, only_mirrors

Floats = NDArray[np.float64]

DEFAULT = "h100-8b"
DRAFT_ACCEPTANCE = 0.7
DRAFT_COST = 0.08
"""Of the fixed part of a step, for each drafted token. Both are estimates for an EAGLE-like draft."""
LINK_GIGABYTES_PER_GPU = 20
"""What a replica can receive in a second, for each of its GPUs. It is 40% of a 400 Gb/s port."""
HOST_GIGABYTES_PER_GPU = 40
"""What it can load from host memory. Others measured 83 GB/s on an H100, for both directions together."""


@dataclass(frozen=True)
class Profile:
    """The timing of one model on a replica of so many GPUs of one kind."""

    step_ms: float
    token_ms: float
    """For each answer that advances."""
    prefill_ms: float
    """For each prompt token."""
    kv_ms: float
    """For each 1,000 tokens of KV that those answers read."""
    pairs_ms: float
    """For each million pairs of a new prompt token and an earlier one."""
    kv_tokens: int
    gpus: int
    kv_bytes: int = 131_072
    """Of one token."""
    experts_ms: float = 0.0
    expert_share: float = 0.0
    """These two are as in `StepTiming`."""
    batch_tokens: int = 2048
    prefill_chunk_tokens: int | None = None
    """The most of one prompt that a step computes."""
    prefix_caching: bool = True
    link_gigabytes_per_second: float = LINK_GIGABYTES_PER_GPU
    """How fast it receives KV from other replicas."""
    host_cache_tokens: int = 0
    host_gigabytes_per_second: float = HOST_GIGABYTES_PER_GPU

    def step_s(self, decoding: float, prefill_tokens: float, kv_tokens: float, pairs: float = 0) -> float:
        computing = self.token_ms * decoding + self.prefill_ms * prefill_tokens
        attending = self.kv_ms * kv_tokens / 1e3 + self.pairs_ms * pairs / 1e6
        return (self.weights_ms(decoding + prefill_tokens) + computing + attending) / 1000

    def weights_ms(self, tokens: float) -> float:
        """The part of a step that its tokens share. With experts it grows, until all of them are read."""
        if not self.experts_ms:
            return self.step_ms
        return self.step_ms + self.experts_ms * (1 - math.pow(1 - self.expert_share, tokens))

    def work_s(self, prompt: Floats, output: Floats) -> Floats:
        """The time that requests add to an engine's steps, with no cache hit."""
        prefill_ms = self.prefill_ms * prompt + self.pairs_ms * prompt**2 / 2e6
        decode_ms = (output - 1) * (self.token_ms + self.kv_ms * (prompt + output / 2) / 1e3)
        return np.asarray((prefill_ms + decode_ms) / 1000)

    def unloaded_s(self, prompt: Floats, output: Floats) -> Floats:
        """The time that each request takes alone, with no cache hit."""
        prompts_ms = np.ceil(prompt / self.batch_tokens) * self.weights_ms(self.batch_tokens)
        return np.asarray(
            self.work_s(prompt, output) + (prompts_ms + (output - 1) * self.weights_ms(1)) / 1000
        )

    def speculating(self, drafted: int) -> "Profile":
        """A step still stands for one token of each answer, and so costs a share of a verifying step."""
        gained = sum(DRAFT_ACCEPTANCE**n for n in range(drafted + 1))
        return replace(
            self,
            step_ms=self.step_ms * (1 + DRAFT_COST * drafted) / gained,
            token_ms=self.token_ms * (drafted + 1) / gained,
            kv_ms=self.kv_ms / gained,
            experts_ms=self.experts_ms / gained,
            expert_share=1 - (1 - self.expert_share) ** (drafted + 1),
        )


@functools.cache
def widths() -> dict[str, list[Profile]]:
    """Each named profile at every width that is known, the narrowest first."""
    listed = yaml.safe_load(Path(__file__).with_name("profiles.yaml").read_text())
    return {name: [Profile(*row) for row in rows] for name, rows in listed.items()}


def profiles() -> dict[str, Profile]:
    """Each named profile, on the fewest GPUs that hold its model."""
    return {name: known[0] for name, known in widths().items()}


def profile_of(engine: EngineSettings) -> Profile:
    """A width that is not known is timed as the next narrower one."""
    sim = engine.sim or Sim.model_validate({})
    if (known := widths().get((sim.profile or DEFAULT).lower())) is None:
        raise InputError(f"there is no GPU profile {sim.profile!r}; there are: {', '.join(widths())}")
    found = next((each for each in reversed(known) if each.gpus <= engine.width), known[0])
    if sim.timing:
        gpus = found.gpus if sim.profile else engine.width * engine.stages * engine.ranks
        found = replace(found, gpus=gpus, **sim.timing.model_dump())
    given_batch_tokens = engine.all_flags.number("--max-num-batched-tokens")
    if sim.tokens_per_second:
        found = Profile(1000 / sim.tokens_per_second, 0, 0, 0, 0, found.kv_tokens, found.gpus, found.kv_bytes)
    kv_tokens, kv_bytes = sim.kv_tokens or found.kv_tokens, sim.kv_bytes or found.kv_bytes
    if 0 < host_cache_bytes(engine) <= kv_tokens * kv_bytes:
        raise InputError(only_mirrors(str(engine.host_cache), kv_tokens * kv_bytes))
    return replace(
        found.speculating(engine.speculative.tokens if engine.speculative else 0),
        kv_tokens=kv_tokens,
        kv_bytes=kv_bytes,
        host_cache_tokens=host_cache_bytes(engine) // kv_bytes,
        host_gigabytes_per_second=sim.host_gigabytes_per_second or HOST_GIGABYTES_PER_GPU * found.gpus,
        batch_tokens=engine.ranks * (given_batch_tokens or engine.batch_tokens or found.batch_tokens),
        prefill_chunk_tokens=engine.prefill_chunk_tokens,
        prefix_caching=engine.prefix_caching is not False,
        link_gigabytes_per_second=sim.link_gigabytes_per_second or LINK_GIGABYTES_PER_GPU * found.gpus,
    )
