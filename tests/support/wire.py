"""What the router relies on in an engine's OpenAI API. The sim, torch and vllm engines are held to it.

A test module imports these tests, and supplies `url`: an engine with a context of 2,048 tokens and 4 slots.
"""

import asyncio
import json
import re

import aiohttp
import pytest
from stack import CHAT, chat, chunks_of, text_of

STORY = "Tell me a long story about a lighthouse."
USAGE = {"include_usage": True, "continuous_usage_stats": True}


@pytest.fixture
async def http(url):
    async with aiohttp.ClientSession(url) as session:
        yield session


async def post(http, body, path=CHAT):
    async with http.post(path, json={"temperature": 0} | body) as reply:
        return reply.status, await reply.read()


async def running(http):
    async with http.get("/metrics") as reply:
        return float(re.search(r"^vllm:num_requests_running\S* (\S+)", await reply.text(), re.M)[1])


async def test_it_names_its_model_context_and_kv_size(http):
    async with http.get("/v1/models") as reply:
        assert (await reply.json())["data"][0]["max_model_len"] == 2048
    async with http.get("/metrics") as reply:
        assert re.search(r'kv_cache_size_tokens="\d+"', await reply.text())


async def test_a_stream_has_a_role_first_running_usage_a_finish_and_a_usage_chunk(http):
    _, body = await post(http, chat(STORY, max_tokens=6, stream=True, stream_options=USAGE))
    first, *middle, last = chunks_of(body)
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert (middle[-1]["choices"][0]["finish_reason"], middle[-1]["usage"]["completion_tokens"]) == (
        "length",
        6,
    )
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)
    assert last["metrics"]["queue_time_ms"] >= 0
    assert len({chunk["id"] for chunk in (first, *middle, last)}) == 1
    assert body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("path", "asked"), [(CHAT, chat(STORY)), ("/v1/completions", {"prompt": "Once upon a"})]
)
async def test_streamed_and_whole_answers_agree(http, path, asked):
    whole = json.loads((await post(http, asked | {"max_tokens": 3}, path))[1])
    streamed = chunks_of((await post(http, asked | {"max_tokens": 3, "stream": True}, path))[1])
    [choice] = whole["choices"]
    assert text_of(streamed) == (choice.get("text") or choice["message"]["content"]) != ""
    assert all(chunk["choices"] for chunk in streamed)
    assert whole["usage"]["total_tokens"] == whole["usage"]["prompt_tokens"] + 3


async def test_a_stop_string_ends_the_answer_before_itself(http):
    [choice] = json.loads((await post(http, chat(STORY, max_tokens=20, stop=[" "])))[1])["choices"]
    assert (" " in choice["message"]["content"], choice["finish_reason"]) == (False, "stop")


async def test_several_choices_are_numbered_and_counted_together(http):
    whole = json.loads((await post(http, chat(STORY, max_tokens=3, n=2, temperature=0.5)))[1])
    assert ([choice["index"] for choice in whole["choices"]], whole["usage"]["completion_tokens"]) == (
        [0, 1],
        6,
    )


async def test_an_over_long_prompt_and_an_unknown_model_are_refused(http):
    status, body = await post(http, chat("word " * 3000))
    assert (status, "maximum context length is 2048" in json.loads(body)["error"]["message"]) == (400, True)
    assert (await post(http, chat("Hi", model="other")))[0] == 404


async def test_streams_run_together_and_closing_them_stops_them(http):
    asked = chat(STORY, max_tokens=1500, min_tokens=1500, stream=True, temperature=0)
    replies = [await http.post(CHAT, json=asked) for _ in range(2)]
    for reply in replies:
        await reply.content.readline()
    async with asyncio.timeout(15):
        while await running(http) != 2:
            await asyncio.sleep(0.05)
        for reply in replies:
            reply.close()
        while await running(http):
            await asyncio.sleep(0.05)
