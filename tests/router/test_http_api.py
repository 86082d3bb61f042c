import asyncio
import json
import re

import openai
import pytest
from scripted import DONE, answers, event, streams
from stack import CHAT, LONG, SHORT, chat, chunks_of, is_whole, text_of


async def test_the_openai_client_chats_completes_and_lists_models(stack):
    router = await stack.three_pools()
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="none") as client:
        assert [model.id async for model in client.models.list()] == ["m"]
        whole = await client.chat.completions.create(model="m", **chat("Say 9 tokens."))
        assert is_whole(whole.choices[0].message.content, 9)
        assert whole.usage.completion_tokens == 9
        stream = await client.chat.completions.create(model="m", stream=True, **chat("Say 9 tokens."))
        assert is_whole("".join([chunk.choices[0].delta.content async for chunk in stream]), 9)
        stream = await client.completions.create(model="m", prompt="Say 7 tokens.", stream=True)
        assert is_whole("".join([chunk.choices[0].text async for chunk in stream]), 7)
        with pytest.raises(openai.NotFoundError, match="this serves m"):
            await client.chat.completions.create(model="other", **chat("Hi"))


async def test_short_and_long_prompts_go_home_and_the_reply_says_so(stack):
    router = await stack.three_pools()
    short, _ = await router.post(chat(SHORT), headers={"x-request-id": "mine-1"})
    long = await router.hold(LONG)
    assert (short.headers["x-tailcut-pool"], long.headers["x-tailcut-pool"]) == ("short", "long")
    assert int(short.headers["x-tailcut-predicted-tokens"]) <= 64
    assert int(long.headers["x-tailcut-predicted-tokens"]) > 512
    assert short.headers["x-request-id"] == "mine-1"
    assert {"predict", "queue", "prefill", "decode", "total"} <= set(
        re.findall(r"(\w+);dur=", short.headers["server-timing"])
    )


async def test_max_tokens_caps_the_prediction_and_a_prediction_caps_nothing(stack):
    router = await stack.three_pools()
    reply, _ = await router.post(chat(LONG, max_tokens=5))
    assert (reply.headers["x-tailcut-predicted-tokens"], reply.headers["x-tailcut-pool"]) == ("5", "short")
    worker = await stack.scripted()
    await (await stack.router({"short": worker})).post(chat(SHORT, stream=True))
    assert set(worker.bodies[0]) == {"messages", "stream", "stream_options"}


@pytest.mark.parametrize("asked", [False, True])
async def test_a_usage_chunk_comes_only_when_asked_for(stack, asked):
    router = await stack.three_pools()
    options = {"stream_options": {"include_usage": True}} if asked else {}
    _, body = await router.post(chat("Say 5 tokens.", stream=True, **options))
    assert sum(not chunk["choices"] for chunk in chunks_of(body)) == asked
    assert body.endswith(DONE)


async def test_unknown_fields_survive_in_both_directions(stack):
    worker = await stack.scripted(streams(event("a", "stop", novel={"x": [1]}, choice={"odd": 2}), DONE))
    router = await stack.router({"short": worker})
    request = chat("Hi", stream=True, novel={"big": 2**70}, stream_options={"own": 1})
    request["messages"][0]["name"] = "me"
    [chunk] = chunks_of((await router.post(request))[1])
    assert (chunk["novel"], chunk["choices"][0]["odd"]) == ({"x": [1]}, 2)
    [seen] = worker.bodies
    assert (seen["novel"], seen["messages"]) == (request["novel"], request["messages"])
    assert seen["stream_options"]["own"] == 1


async def test_a_workers_own_refusal_reaches_the_client_as_it_was(stack):
    refusal = {"error": {"message": "too long", "type": "BadRequestError", "param": "x", "code": 400}}
    router = await stack.router({"short": await stack.scripted(answers(refusal, 400))})
    reply, body = await router.post(chat("Hi", stream=True))
    assert (reply.status, json.loads(body)) == (400, refusal)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"a":' + b"[" * 100_000, "nested"),
        ({}, "messages must be a list"),
        ({"messages": ["hi"]}, "role"),
        (chat(5), "content"),
        (chat("Hi", max_tokens="9"), "max_tokens"),
        (chat("Hi", max_tokens=-1), "max_tokens"),
        (chat("Hi", stream="yes"), "stream"),
        (chat("Hi", n=0), "n must"),
        (chat("Hi", model=3), "model"),
    ],
    ids=range(12),
)
async def test_a_bad_request_gets_400_with_its_cause(stack, body, named):
    reply, text = await (await stack.three_pools()).post(body)
    assert reply.status == 400
    assert named in json.loads(text)["error"]["message"]


async def test_a_large_body_arrives_whole(stack):
    worker = await stack.scripted()
    router = await stack.router({"short": worker})
    request = chat("é" * 2_000_000, stream=True)
    reply, body = await router.post(request)
    assert (reply.status, text_of(chunks_of(body))) == (200, "hi")
    assert worker.bodies[0]["messages"] == request["messages"]
    reply, body = await router.post(chat("é" * 500_000, n=0))
    assert (reply.status, b"n must" in body) == (400, True)


async def test_a_request_id_that_is_unfit_for_a_header_is_replaced(stack):
    reply, _ = await (await stack.three_pools()).post(chat(SHORT), headers={"x-request-id": "<b> a"})
    assert re.fullmatch("[0-9a-f]{24}", reply.headers["x-request-id"])


async def test_a_client_that_offers_h2c_is_answered_over_http_1(stack):
    router = await stack.three_pools()
    body = json.dumps(chat("Say 3 tokens.")).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", router.ports.http)
    head = "POST %s HTTP/1.1\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n"
    writer.write((head % (CHAT, len(body))).encode() + body)
    assert b'"completion_tokens":3' in await reader.read()
    writer.close()


async def test_demand_and_queue_wait_are_published_for_each_pool(stack):
    router = await stack.three_pools()
    await router.post(chat(SHORT))
    metrics = await router.admin("/metrics")
    assert 'tailcut_queue_wait_seconds_count{pool="short"} 1.0' in metrics
    assert 'tailcut_demand_slot_seconds_total{pool="long"} 0.0' in metrics
    assert 'tailcut_requests_total{ending="completed",pool="short"} 1.0' in metrics
    assert json.loads(await router.admin("/stats"))["pools"]["short"]["slot_seconds"] > 0
