"""From a gRPC request, as it came off the wire, to the OpenAI JSON that a worker is sent."""

from typing import Any, NamedTuple

import msgspec
from google.protobuf import struct_pb2
from google.protobuf.message import DecodeError

from tailcut.core.endings import Ending, RequestError
from tailcut.core.structs import from_struct
from tailcut.router.admit.body import Asked, admit
from tailcut.router.admit.routes import CHAT, COMPLETIONS
from tailcut.v1 import inference_pb2 as pb


class GrpcCall(NamedTuple):
    """What the message does not say."""

    stream: bool
    default_model: str


def _json(extra: struct_pb2.Struct) -> dict[str, Any]:
    try:
        return from_struct(extra)
    except (ValueError, RecursionError) as error:
        raise RequestError(Ending.INVALID, f"extra cannot be sent as JSON: {error}") from None


def _body_of(request: pb.GenerateRequest, *, stream: bool, default_model: str) -> tuple[bytes, bool]:
    """The OpenAI request, and whether it is a chat."""
    body = _json(request.extra)
    if request.messages:
        body["messages"] = [{"role": m.role, "content": m.content} | _json(m.extra) for m in request.messages]
    if request.prompt:
        body["prompt"] = request.prompt
    if ("messages" in body) == ("prompt" in body):
        raise RequestError(Ending.INVALID, "give either messages or prompt")
    for name in ("max_tokens", "temperature", "top_p", "seed"):
        if request.HasField(name):
            body[name] = getattr(request, name)
    given = {
        "model": request.model or default_model,
        "stop": list(request.stop),
        "priority": request.priority,
        "service_tier": request.service_tier,
    }
    body |= {name: value for name, value in given.items() if value}
    body.pop("stream_options", None)
    body["stream"] = stream
    if stream:
        body["stream_options"] = {"include_usage": True}
    return msgspec.json.encode(body), "messages" in body


def admit_message(message: bytes, call: GrpcCall) -> tuple[Asked, bytes]:
    try:
        request = pb.GenerateRequest.FromString(message)
    except DecodeError as error:
        raise RequestError(Ending.INVALID, f"the message is not a GenerateRequest: {error}") from None
    body, chat = _body_of(request, stream=call.stream, default_model=call.default_model)
    return admit(body, CHAT if chat else COMPLETIONS)
