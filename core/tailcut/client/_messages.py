"""Between Python values and the gRPC messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import grpc
from google.protobuf.json_format import MessageToDict

from tailcut.core.structs import from_struct
from tailcut.v1 import inference_pb2 as pb

Messages = str | Sequence[Mapping[str, Any]]
"""One message from the user, or a conversation in OpenAI's shape."""


class Options(TypedDict, total=False):
    """What a call may ask for, beside its messages."""

    model: str
    max_tokens: int
    temperature: float
    top_p: float
    stop: Sequence[str]
    seed: int
    priority: int
    service_tier: str
    """With "flex", the request runs only on spare time."""
    extra: Mapping[str, Any]
    """Any other field of the engine's request, such as tools, response_format, logprobs or n."""


class Error(Exception):
    """A call that did not end in a whole answer."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(f"{code.name}: {message}")
        self.code = code


@dataclass(frozen=True)
class Reply:
    """A whole answer, or a piece of a stream. A stream's last piece has the fields from `finish_reason`
    on."""

    text: str
    index: int
    reasoning: str
    tool_calls: list[dict[str, Any]]
    logprobs: dict[str, Any] | None
    extra: dict[str, Any]
    """Whatever else the engine sent, in its own shape. Several whole choices are under `choices`."""
    finish_reason: str
    model: str
    pool: str
    request_id: str
    predicted_tokens: int
    prompt_tokens: int
    completion_tokens: int
    timings_ms: dict[str, float]
    revision: str = ""


def request_of(messages: Messages, options: Options) -> pb.GenerateRequest:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    fields: dict[str, Any] = {**options, "extra": dict(options.get("extra", {}))}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return pb.GenerateRequest(
        messages=[pb.Message(role=turn["role"], extra=dict(turn)) for turn in turns], **fields
    )


def reply_of(message: pb.GenerateReply) -> Reply:
    extra = from_struct(message.extra)
    choice = (extra.get("choices") or [{}])[0]
    said = choice.get("message") or choice.get("delta") or {}
    timings = MessageToDict(message.timings, preserving_proto_field_name=True)
    return Reply(
        text=message.text,
        index=message.index,
        reasoning=said.get("reasoning") or said.get("reasoning_content") or "",
        tool_calls=said.get("tool_calls") or [],
        logprobs=choice.get("logprobs"),
        extra=extra,
        finish_reason=message.finish_reason,
        model=message.model,
        pool=message.pool,
        request_id=message.request_id,
        predicted_tokens=message.predicted_tokens,
        prompt_tokens=message.usage.prompt_tokens,
        completion_tokens=message.usage.completion_tokens,
        timings_ms={name.removesuffix("_ms"): ms for name, ms in timings.items()},
        revision=message.revision,
    )
