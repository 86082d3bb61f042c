"""How long one step of an engine takes on a GPU."""

from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from tailcut.core.errors import InputError

DEFAULT = "h100-8b"


@dataclass(frozen=True)
class Profile:
    step_ms: float
    token_ms: float
    kv_ms: float
    kv_tokens: int
    gpus: int

    def step_s(self, tokens: int, kv_tokens: float) -> float:
        return (self.step_ms + self.token_ms * tokens + self.kv_ms * kv_tokens / 1000) / 1000


def profile(
    name: str | None = None, tokens_per_second: float | None = None, kv_tokens: int | None = None
) -> Profile:
    profiles = yaml.safe_load(Path(__file__).with_name("profiles.yaml").read_text())
    if (fields := profiles.get((name or DEFAULT).lower())) is None:
        raise InputError(f"there is no GPU profile {name!r}; there are: {', '.join(profiles)}")
    found = Profile(**fields)
    if tokens_per_second:
        found = replace(found, step_ms=1000 / tokens_per_second, token_ms=0, kv_ms=0)
    return replace(found, kv_tokens=kv_tokens or found.kv_tokens)
