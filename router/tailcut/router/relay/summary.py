"""What is read from the end of an answer."""

from collections.abc import Iterable
from typing import Annotated

import msgspec


class EngineTimes(msgspec.Struct):
    """vLLM's own timings of one request."""

    queue_time_ms: float | None = None
    time_to_first_token_ms: float | None = None
    generation_time_ms: float | None = None


class Summary(msgspec.Struct):
    """An answer's counts, and how it finished."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None
    engine: EngineTimes | None = None
    cached_tokens: int | None = None

    @property
    def cached_share(self) -> float | None:
        if self.cached_tokens is None or not self.prompt_tokens:
            return None
        return self.cached_tokens / self.prompt_tokens

    @property
    def engine_wait_s(self) -> float | None:
        if self.engine is None or self.engine.queue_time_ms is None:
            return None
        return max(0.0, self.engine.queue_time_ms / 1000)


_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]


class _Details(msgspec.Struct):
    cached_tokens: _Count | None = None


class _CoheresCounts(msgspec.Struct):
    input_tokens: Annotated[float, msgspec.Meta(ge=0, le=1 << 30)] | None = None
    output_tokens: Annotated[float, msgspec.Meta(ge=0, le=1 << 30)] | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    billed_units: _CoheresCounts | None = None

    @property
    def all_prompt_tokens(self) -> int:
        """/v1/messages leaves out of `input_tokens` what was read from the cache or written to it."""
        in_cache = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        billed = round(self.billed_units.input_tokens or 0) if self.billed_units else 0
        return self.prompt_tokens or (self.input_tokens or 0) + in_cache or billed

    @property
    def all_output_tokens(self) -> int | None:
        if self.billed_units and self.billed_units.output_tokens is not None:
            return round(self.billed_units.output_tokens)
        return self.output_tokens if self.completion_tokens is None else self.completion_tokens

    @property
    def cached_tokens(self) -> int | None:
        details = self.prompt_tokens_details or self.input_tokens_details
        return details.cached_tokens if details else self.cache_read_input_tokens


class _Stop(msgspec.Struct):
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    usage: _Usage | None = None


class _End(msgspec.Struct):
    """The fields of chat, completions, responses, messages and Cohere's routes together."""

    usage: _Usage | None = None
    meta: _Usage | None = None
    metrics: EngineTimes | None = None
    choices: list[_Stop] = []
    response: "_End | None" = None
    delta: _Stop | str | None = None
    stop_reason: str | None = None
    status: str | None = None


_end = msgspec.json.Decoder(_End)
_CAPPED = {"max_tokens": "length", "incomplete": "length"}


def summary_of(payloads: Iterable[bytes | bytearray]) -> Summary:
    """A later payload overrides an earlier one."""
    found = Summary()
    for data in payloads:
        try:
            end = _end.decode(data)
        except (ValueError, RecursionError):
            continue
        end = end.response or end
        if usage := end.usage or end.meta or (end.delta.usage if isinstance(end.delta, _Stop) else None):
            found.prompt_tokens = usage.all_prompt_tokens or found.prompt_tokens
            if usage.cached_tokens is not None:
                found.cached_tokens = usage.cached_tokens
            found.output_tokens = usage.all_output_tokens
        reason = (
            end.stop_reason or end.status or (end.delta.stop_reason if isinstance(end.delta, _Stop) else None)
        )
        reason = end.choices[-1].finish_reason if end.choices else reason
        found.finish_reason = _CAPPED.get(str(reason), str(reason)) if reason else found.finish_reason
        found.engine = end.metrics or found.engine
    return found
