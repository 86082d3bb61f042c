"""How long one step of an engine takes on a GPU."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from tailcut.core.errors import InputError
from tailcut.core.spec.engine import EngineSettings, Sim

DEFAULT = "h100-8b"
DRAFT_ACCEPTANCE = 0.7
DRAFT_COST = 0.08
"""Of the fixed part of a step, for each drafted token. Both are estimates for an EAGLE-like draft."""


@dataclass(frozen=True)
class Profile:
    """The timing of one model on one kind of GPU."""

    step_ms: float
    token_ms: float
    """For each answer that advances."""
    prefill_ms: float
    """For each prompt token."""
    kv_ms: float
    kv_tokens: int
    gpus: int
    batch_tokens: int = 2048
    prefix_caching: bool = True

    def step_s(self, decoding: float, prefill_tokens: float, kv_tokens: float) -> float:
        computing = self.token_ms * decoding + self.prefill_ms * prefill_tokens
        return (self.step_ms + computing + self.kv_ms * kv_tokens / 1000) / 1000

    def speculating(self, drafted: int) -> "Profile":
        """A step still stands for one token of each answer, and so costs a share of a verifying step."""
        gained = sum(DRAFT_ACCEPTANCE**n for n in range(drafted + 1))
        return replace(
            self,
            step_ms=self.step_ms * (1 + DRAFT_COST * drafted) / gained,
            token_ms=self.token_ms * (drafted + 1) / gained,
            kv_ms=self.kv_ms / gained,
        )


@functools.cache
def _profiles() -> dict[str, Profile]:
    listed = yaml.safe_load(Path(__file__).with_name("profiles.yaml").read_text())
    return {name: Profile(prefill_ms=fields["token_ms"], **fields) for name, fields in listed.items()}


def profile_names() -> list[str]:
    return list(_profiles())


def profile_of(engine: EngineSettings) -> Profile:
    sim = engine.sim or Sim.model_validate({})
    if (found := _profiles().get((sim.profile or DEFAULT).lower())) is None:
        raise InputError(f"there is no GPU profile {sim.profile!r}; there are: {', '.join(_profiles())}")
    if sim.tokens_per_second:
        found = replace(found, step_ms=1000 / sim.tokens_per_second, token_ms=0, prefill_ms=0, kv_ms=0)
    return replace(
        found.speculating(engine.speculative.tokens if engine.speculative else 0),
        kv_tokens=sim.kv_tokens or found.kv_tokens,
        batch_tokens=engine.batch_tokens or found.batch_tokens,
        prefix_caching=engine.prefix_caching is not False,
    )
