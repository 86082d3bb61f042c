"""A key's limits: what a request claims of them, and what its client is told."""

import math

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.router.admit.body import Asked
from tailcut.router.admit.quota import MINUTE_S, NOTHING, Claim, Use


def has_shared_limits(key: Key) -> bool:
    return bool(key.max_concurrent or key.requests_per_minute or key.tokens_per_minute)


def refuse_oversized(key: Key, asked: Asked) -> None:
    """Refuses what no wait would let in."""
    if key.max_tokens and not 0 < asked.most_tokens <= key.max_tokens:
        shared = f", shared among its {asked.sequences} choices" * (asked.sequences > 1)
        raise RequestError(
            Ending.FORBIDDEN, f"this key needs a max_tokens of at most {key.max_tokens}{shared}"
        )
    if key.max_concurrent and asked.sequences > key.max_concurrent:
        raise RequestError(Ending.FORBIDDEN, _at_once(key))


def _at_once(key: Key) -> str:
    return f"this key's limit is {key.max_concurrent} requests at once, and each choice counts as one"


def seconds_of_tokens(key: Key, tokens: int) -> float:
    return MINUTE_S * tokens / key.tokens_per_minute if key.tokens_per_minute else 0.0


def claim_for(key: Key, tier: str, asked: Asked, prompt_tokens: int, output_tokens: int) -> Claim:
    """`output_tokens` is a prediction, so it refuses nothing for good: at worst it needs a whole minute's
    tokens.

    Each tier has an account of its own, so that a tenant's batch does not lock its users out. So has each
    `tokensPerMinute`, or a long answer under a small limit would lock out the tenant's keys with larger ones.
    """
    if key.tokens_per_minute and prompt_tokens > key.tokens_per_minute:
        message = (
            f"this prompt has about {prompt_tokens} tokens, and this key's limit is {key.tokens_per_minute} "
            "tokens a minute, so no wait would let it in"
        )
        raise RequestError(Ending.FORBIDDEN, message)
    # Texts end quickly, so a larger batch of them may run, but only alone.
    running = max(asked.sequences, min(asked.texts, key.max_concurrent)) if key.max_concurrent else 0
    requests_s = MINUTE_S / key.requests_per_minute if key.requests_per_minute else 0.0
    tokens_s = min(MINUTE_S, seconds_of_tokens(key, prompt_tokens + output_tokens))
    account = f"{key.tenant} {tier} {key.tokens_per_minute or 0}"
    return Claim(account, Use(requests_s, tokens_s, running), key.max_concurrent or 0)


def refusal(key: Key, lack: Use) -> RequestError | None:
    """It names the limit that needs the longest wait. Nobody knows when a running request will end."""
    if lack == NOTHING:
        return None
    wait_s, message = max(
        (lack.requests_s, f"this key's limit is {key.requests_per_minute} requests a minute"),
        (lack.tokens_s, f"this key's limit is {key.tokens_per_minute} tokens a minute"),
        (float(bool(lack.running)), _at_once(key)),
    )
    return RequestError(Ending.RATE_LIMITED, message, retry_after_s=math.ceil(wait_s))


def _as_duration(seconds: float) -> str:
    """As OpenAI spells it: 20ms, 1.5s or 6m0s."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{milliseconds / 1000:g}s"
    return f"{milliseconds}ms" if 0 < milliseconds < 1000 else f"{milliseconds / 1000:g}s"


def allowance(key: Key, used: Use, share: float) -> list[tuple[str, str]]:
    """OpenAI's headers. `share` is the part of each limit that this router may use."""
    headers = []
    for unit, limit, used_s in (
        ("requests", key.requests_per_minute, used.requests_s),
        ("tokens", key.tokens_per_minute, used.tokens_s),
    ):
        if limit:
            remaining = max(0, math.floor(limit * share * (1 - used_s / MINUTE_S) + 1e-3))
            headers += [
                (f"x-ratelimit-limit-{unit}", str(limit)),
                (f"x-ratelimit-remaining-{unit}", str(remaining)),
                (f"x-ratelimit-reset-{unit}", _as_duration(used_s)),
            ]
    return headers
