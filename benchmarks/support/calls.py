"""One request over each API, as its text, its count of tokens and its finish."""

import json
from typing import Any

import aiohttp
import grpc

from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc

Json = dict[str, Any]
Said = tuple[str, int, str]
_FINISHES = {"end_turn": "stop", "completed": "stop", "max_tokens": "length", "incomplete": "length"}


class CutError(Exception):
    """An answer that ended in an explicit error."""


async def _post(http: aiohttp.ClientSession, url: str, body: Json) -> tuple[list[Json], str]:
    """The events of a stream, or an unstreamed reply alone; and the reply as it came."""
    async with http.post(url, json=body) as reply:
        text = await reply.text()
    if reply.status != 200:
        raise CutError(reply.status)
    events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    events = events or [json.loads(text)]
    if error := events[-1].get("response", events[-1]).get("error"):
        raise CutError(error["code"])
    return events, text


async def openai(http: aiohttp.ClientSession, url: str, body: Json) -> Said:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    usage = {"stream_options": {"include_usage": True}} if body["stream"] else {}
    chunks, text = await _post(http, url + path, body | usage)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    said = "".join(
        (choice.get("delta") or choice.get("message") or {}).get("content") or choice.get("text", "")
        for choice in choices
    )
    as_one = len({chunk["id"] for chunk in chunks}) == 1 and (
        not body["stream"] or text.endswith("[DONE]\n\n")
    )
    return said, chunks[-1]["usage"]["completion_tokens"], choices[-1]["finish_reason"] if as_one else ""


async def messages(http: aiohttp.ClientSession, url: str, body: Json) -> Said:
    events, _ = await _post(http, f"{url}/v1/messages", body)
    if not body["stream"]:
        [reply] = events
        return reply["content"][0]["text"], reply["usage"]["output_tokens"], _FINISHES[reply["stop_reason"]]
    said = "".join(event.get("delta", {}).get("text", "") for event in events)
    kinds = [event["type"] for event in events]
    if kinds.count("message_start") != 1 or kinds[-1] != "message_stop":
        return said, 0, ""
    return said, events[-2]["usage"]["output_tokens"], _FINISHES[events[-2]["delta"]["stop_reason"]]


async def responses(http: aiohttp.ClientSession, url: str, body: Json) -> Said:
    asked = {"input": body["messages"], "max_output_tokens": body["max_tokens"], "stream": body["stream"]}
    events, _ = await _post(http, f"{url}/v1/responses", asked)
    reply = events[-1].get("response", events[-1])
    if "status" not in reply:
        return "", 0, ""
    streamed = "".join(event.get("delta", "") for event in events)
    said = streamed if body["stream"] else reply["output"][0]["content"][0]["text"]
    return said, reply["usage"]["output_tokens"], _FINISHES[reply["status"]]


async def over_grpc(channel: grpc.aio.Channel, body: Json) -> Said:
    stub = pb_grpc.InferenceStub(channel)  # type: ignore[no-untyped-call]
    call = (stub.Generate if body["stream"] else stub.Complete)(pb.GenerateRequest(extra=body))
    try:
        replies = [reply async for reply in call] if body["stream"] else [await call]
    except grpc.aio.AioRpcError as error:
        raise CutError(f"{error.code().name} {str(error.details())[:60]}") from None
    finally:
        call.cancel()
    return "".join(r.text for r in replies), replies[-1].usage.completion_tokens, replies[-1].finish_reason
