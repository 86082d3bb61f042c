"""One timed, streamed request to an OpenAI server or to a router's gRPC port."""

import contextlib
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
import msgspec

from tailcut.core.endings import RequestError
from tailcut.core.errors import InputError
from tailcut.core.http.client import Origin, TransportError
from tailcut.router.relay.chunks import Chunks
from tailcut.router.relay.reply import Relay
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc

_has_output = re.compile(rb'"(?:content|text|reasoning\w*)"\s*:\s*"[^"]|"tool_calls"\s*:\s*\[\s*\{').search
_predict_ms = re.compile(rb"predict;dur=([\d.]+)").search
_queue_ms = re.compile(rb"(?<!_)queue;dur=([\d.]+)").search


@dataclass(slots=True)
class Answer:
    """What a client saw of one answer."""

    reads: list[float] = field(default_factory=list)
    """When each piece of output came."""
    ended_at: float = math.inf
    tokens: int | None = None
    queue_wait_s: float = math.nan
    predict_s: float | None = None
    """What a Tailcut router took to predict its length. That needs only the router's CPU."""
    error: str = ""
    """Its kind."""
    message: str = ""


MoreHeaders = Callable[[dict[str, Any]], bytes]
"""Gives the header lines for one request over HTTP."""
Sender = Callable[[dict[str, Any], Answer], Awaitable[None]]


class _Timed(Relay):
    """The router's own reader of streams, so that a cut or failed answer is told from a whole one."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(Chunks(1, wants_usage=False, hides_usage=False), lambda: None, self._read)
        self._answer = answer
        self.headers: dict[bytes, bytes] = {}

    def begin(self, status: int, headers: dict[bytes, bytes], transport: Any) -> Callable[[bytes], None]:
        self.headers = headers
        return super().begin(status, headers, transport)

    def _read(self, events: bytes) -> None:
        if (self._answer.reads and not events.startswith((b"data: [DONE]", b":"))) or _has_output(events):
            self._answer.reads.append(time.monotonic())


async def _http(origin: Origin, model: str | None, api_key: str | None, more_headers: MoreHeaders) -> Sender:
    headers = b"authorization: Bearer %b\r\n" % "".join(api_key.split()).encode() if api_key else b""
    if not model:
        try:
            reply = await origin.fetch(b"/v1/models", headers=headers)
            if reply.status != 200:
                raise TransportError(f"it answered {reply.status}")
            model = msgspec.json.decode(reply.body)["data"][0]["id"]
        except (TransportError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot read the model from {origin.url}/v1/models: {error}") from None
    fixed = {"model": model, "stream": True, "stream_options": {"include_usage": True}}

    async def send(request: dict[str, Any], answer: Answer) -> None:
        relay, path = _Timed(answer), b"/v1/chat/completions" if "messages" in request else b"/v1/completions"
        try:
            await origin.request(
                path, relay, [msgspec.json.encode(request | fixed)], headers + more_headers(request)
            )
            relay.check_end()
            relay.result()
        except (TransportError, RequestError) as error:
            answer.error = f"HTTP {error.status}" if isinstance(error, RequestError) else str(error)
            answer.message = str(error)
            return
        answer.ended_at, summary = time.monotonic(), relay.summary()
        answer.tokens = summary.output_tokens
        timing = relay.headers.get(b"server-timing", b"")
        if predicted := _predict_ms(timing):
            answer.predict_s = float(predicted[1]) / 1000
        in_router = _queue_ms(timing)
        in_engine = summary.engine.queue_time_ms if summary.engine else None
        if in_router or in_engine is not None:
            answer.queue_wait_s = ((float(in_router[1]) if in_router else 0) + (in_engine or 0)) / 1000

    return send


def _grpc(channel: grpc.aio.Channel, model: str | None, api_key: str | None) -> Sender:
    generate = pb_grpc.InferenceStub(channel).Generate  # type: ignore[no-untyped-call]
    metadata = [("authorization", f"Bearer {api_key}")] if api_key else []

    async def send(request: dict[str, Any], answer: Answer) -> None:
        reply = pb.GenerateReply()
        try:
            async for reply in generate(pb.GenerateRequest(model=model, extra=request), metadata=metadata):
                if reply.text:
                    answer.reads.append(time.monotonic())
        except grpc.aio.AioRpcError as error:
            answer.error, answer.message = error.code().name, error.details() or ""
            return
        answer.ended_at, answer.tokens = time.monotonic(), reply.usage.completion_tokens
        answer.queue_wait_s = (reply.timings.queue_ms + reply.timings.engine_queue_ms) / 1000
        answer.predict_s = reply.timings.predict_ms / 1000

    return send


@contextlib.asynccontextmanager
async def connected(
    url: str, model: str | None = None, api_key: str | None = None, more_headers: MoreHeaders = lambda _: b""
) -> AsyncIterator[Sender]:
    if url.startswith("grpc://"):
        async with grpc.aio.insecure_channel(url[7:], [("grpc.enable_http_proxy", 0)]) as channel:
            probe = pb_grpc.InferenceStub(channel).Predict(pb.GenerateRequest(), timeout=5)  # type: ignore[no-untyped-call]
            if (await probe.code()).name in ("UNAVAILABLE", "UNIMPLEMENTED", "DEADLINE_EXCEEDED"):
                raise InputError(f"no Tailcut router answers gRPC at {url[7:]}")
            yield _grpc(channel, model, api_key)
    else:
        with contextlib.closing(Origin(url)) as origin:
            yield await _http(origin, model, api_key, more_headers)
