import asyncio
import sys

import grpc
import pytest
from commands import ROOT, tailcut
from scripted import DONE, answers, event, streams
from stack import SHORT, is_whole, until

from tailcut.client import AsyncClient, Client, Error

CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


async def call(kind, router, method, *arguments, retries=3, **options):
    """Every reply."""
    address = f"127.0.0.1:{router.ports.grpc}"

    def blocking():
        with Client(address, retries=retries) as client:
            result = getattr(client, method)(*arguments, **options)
            return list(result) if method == "stream" else [result]

    if kind == "sync":
        return await asyncio.to_thread(blocking)
    async with AsyncClient(address, retries=retries) as client:
        result = getattr(client, method)(*arguments, **options)
        return [reply async for reply in result] if method == "stream" else [await result]


both = pytest.mark.parametrize("kind", ["sync", "async"])


@both
@pytest.mark.parametrize("method", ["stream", "complete"])
async def test_a_full_queue_is_retried_a_bounded_number_of_times(stack, kind, method):
    router = await stack.router({"short": await stack.sim()}, slots=1, router={"maxQueue": 0})
    held = await router.hold()
    with pytest.raises(Error, match="queue is full") as caught:
        await call(kind, router, method, SHORT, retries=0)
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    calling = asyncio.create_task(call(kind, router, method, SHORT, max_tokens=2))
    await until(lambda: router.endings["short", "queue_full"] == 2)
    held.close()
    replies = await calling
    assert is_whole("".join(reply.text for reply in replies), 2)
    assert (replies[-1].pool, replies[-1].completion_tokens, replies[-1].timings_ms["total"] > 0) == (
        "short",
        2,
        True,
    )


@both
async def test_neither_a_mistake_nor_a_begun_answer_is_retried(stack, kind):
    worker = await stack.scripted(answers({"error": "bad"}, 400))
    router = await stack.router({"short": worker})
    with pytest.raises(Error, match="INVALID_ARGUMENT"):
        await call(kind, router, "complete", SHORT)
    worker.script = streams(event("a"), then_die=True)
    with pytest.raises(Error, match="cannot be continued"):
        await call(kind, router, "stream", SHORT, extra={"logprobs": True})
    assert len(worker.bodies) == 2


async def test_tool_calls_reasoning_and_logprobs_are_typed_fields(stack):
    logprobs = {"content": [{"token": "a", "logprob": -0.5, "bytes": [97]}]}
    said = [{"delta": {"reasoning": "hm"}}, {"delta": {"tool_calls": [CALL]}, "logprobs": logprobs}]
    worker = await stack.scripted(streams(*(event(choice=c) for c in said), event(finish="tool_calls"), DONE))
    turns = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "1"}]
    first, second, last = await call("async", await stack.router({"short": worker}), "stream", turns)
    assert (first.reasoning, second.tool_calls, second.logprobs, last.finish_reason) == (
        "hm",
        [CALL],
        logprobs,
        "tool_calls",
    )
    assert worker.bodies[0]["messages"] == turns


@pytest.mark.parametrize("example", ["grpc_client.py", "openai_client.py"])
async def test_the_examples_run(stack, example):
    ports = (await stack.three_pools()).ports
    address = f"127.0.0.1:{ports.grpc}" if "grpc" in example else f"http://127.0.0.1:{ports.http}/v1"
    result = await asyncio.to_thread(
        tailcut, address, command=[sys.executable, ROOT / "examples/clients" / example]
    )
    assert (result.returncode, "[simulated]" in result.stdout) == (0, True), result.stderr
