"""The request for a hand-off's first leg, and what its reply says. `core/handoff.py` has the protocol."""

import time
from dataclasses import dataclass
from typing import Any

import msgspec

from tailcut.core import handoff
from tailcut.core.http.client import TransportError
from tailcut.router.admit.body import with_changes
from tailcut.router.admit.routes import RESPONSES, TOKEN_IDS, Route
from tailcut.router.relay.promptusage import PromptUsage
from tailcut.router.relay.summary import EngineTimes, Summary, summary_of

_SENT_WITHIN_S = handoff.LEASE_S / 2
"""Older KV is not used. The other half of the lease is for the consumer to take the request and renew it."""
_ABOUT_THE_ANSWER = ("max_completion_tokens", "min_tokens", "stream_options", "stop", "stop_sequences")
"""Left out of a first leg. vLLM keeps no KV for an answer that a stop string has ended."""


class _FirstReply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None
    usage: msgspec.Raw = msgspec.Raw(b"null")


class _Sampling(msgspec.Struct):
    sampling_params: Any = None


def first_leg_body(body: list[bytes], route: Route) -> list[bytes]:
    """It differs from the request only in fields that have no bearing on the prompt."""
    one_token: dict[str, Any] = dict.fromkeys(_ABOUT_THE_ANSWER) | {"max_tokens": 1}
    if route is RESPONSES:
        one_token = {"stream_options": None, "stop": None, "max_output_tokens": 1, "store": False}
    elif route is TOKEN_IDS:
        given = msgspec.json.decode(b"".join(body), type=_Sampling).sampling_params
        fields = given.items() if isinstance(given, dict) else ()
        sampling = {name: value for name, value in fields if name not in _ABOUT_THE_ANSWER}
        one_token = {"stream_options": None, "sampling_params": sampling | {"max_tokens": 1}}
    return with_changes(body, one_token | {"stream": False, handoff.FIELD: handoff.KEEP_THE_KV}, route)


@dataclass(frozen=True)
class Kept:
    """What a first leg has left on its producer."""

    params: dict[str, Any] | None
    """Where the KV is. It is None if none was kept."""
    since: float
    """The earliest time at which its lease can have begun."""
    summary: Summary
    usage: PromptUsage

    @classmethod
    def of(cls, reply: bytes, sent_at: float) -> "Kept":
        """The router's own clock does not date the lease, since the reply may have waited to be read."""
        try:
            first = msgspec.json.decode(reply, type=_FirstReply)
        except ValueError:
            raise TransportError(f"its {handoff.FIELD} is not a JSON object") from None
        summary, params = summary_of([reply]), first.kv_transfer_params
        times = summary.engine or EngineTimes()
        in_engine_s = ((times.queue_time_ms or 0) + (times.time_to_first_token_ms or 0)) / 1000
        since = min(sent_at + in_engine_s, time.monotonic())
        is_kept = params and params.get("do_remote_prefill")
        return cls(
            params if is_kept else None,
            since,
            summary,
            PromptUsage(bytes(first.usage), summary.cached_tokens),
        )

    @property
    def is_usable(self) -> bool:
        return self.params is not None and time.monotonic() - self.since < _SENT_WITHIN_S
