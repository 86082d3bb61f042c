"""What is kept about one request: a line of the request log. It holds no prompt, no answer and no key."""

from typing import Annotated, Any

import msgspec

from tailcut.core.tiers import STANDARD

FORMAT_VERSION = 1
STAGES = (
    "receive",
    "predict",
    "queue",
    "network",
    "engine_queue",
    "prefill",
    "transfer",
    "decode",
    "send",
    "unattributed",
)
"""In order. Those that are known add up to the total."""


class Features(msgspec.Struct):
    """A prompt as the predictor saw it."""

    terms: bytes
    """Sorted hashes, as little-endian 32-bit numbers."""
    measures: dict[str, float]


class Timeline(msgspec.Struct, kw_only=True):
    """One request's sizes and times."""

    version: int = FORMAT_VERSION
    timestamp: float
    """Of its arrival, in seconds since 1970."""
    id: str = ""
    api: str = ""
    operation: str = ""
    client: str = ""
    """The address that it came from."""
    tenant: str = ""
    tier: str = STANDARD
    ending: str = ""
    service: str = ""
    model: str = ""
    """The name that was called, if it is served."""
    revision: str = ""
    home: str | None = None
    pool: str | None = None
    worker: str | None = None
    worker_age_s: float | None = None
    """How long the router had been using that worker."""
    hand_off: str | None = None
    """If it was begun in two legs: moved, stayed (with the KV unused), failed or cancelled."""
    prefill_pool: str | None = None
    prefill_worker: str | None = None
    """Where its first leg ran. `pool` and `worker` gave the answer."""
    prefill_rank: int | None = None
    """The data-parallel rank that computed its prompt, where a worker has several."""
    attempts: int = 0
    predicted_tokens: int | None = None
    predicted_p90: int | None = None
    prompt_tokens: int | None = None
    repeated_tokens: int | None = None
    """Leading tokens of the prompt that a recent one had too."""
    repeats: str | None = None
    """The id of the latest request that had them."""
    cached_tokens: int | None = None
    """Of the prompt, where the engine says."""
    output_tokens: int | None = None
    choices: Annotated[int, msgspec.Meta(ge=1)] = 1
    finish_reason: str | None = None
    timings_ms: dict[str, float | None]
    """STAGES, None where unknown. Also total, first_token (from arrival), and stalls (a part of decode)."""
    features: Features | msgspec.UnsetType = msgspec.UNSET


def timeline_of(record: dict[str, Any]) -> Timeline:
    """One line of a request log. Raises ValueError."""
    if isinstance(version := record.get("version"), int) and version > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}; upgrade Tailcut to read it")
    return msgspec.convert(record, Timeline, strict=False)
