"""What works on an engine works through the router: its usage, routes and headers."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from scripted import DONE, answers, event, hangs, streams
from stack import CHAT, SHORT, chat, chunks_of, message, text_of, until

from tailcut.client import AsyncClient
from tailcut.router.admit.body import admit
from tailcut.router.admit.routes import ROUTES
from tailcut.router.api import keepalive

RUNNING = {"include_usage": True, "continuous_usage_stats": True}


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}, RUNNING])
@pytest.mark.parametrize(
    "fields", [{}, {"n": 2}, {"tools": [{"type": "function"}]}], ids=["one", "two", "tools"]
)
async def test_a_client_gets_usage_exactly_where_the_engine_would_put_it(stack, options, fields):
    worker = await stack.sim()
    router = await stack.router({"short": worker})
    asked = chat("Say 9 tokens.", stream=True, stream_options=options, **fields)

    def usages(body):
        return [(c.get("usage") or {}).get("completion_tokens") for c in chunks_of(body)]

    async with aiohttp.request("POST", worker.url + CHAT, json=asked) as direct:
        assert usages((await router.post(asked))[1]) == usages(await direct.read())
    assert json.loads(router.whole.recorder.log.recent[-1])["output_tokens"] == 9 * fields.get("n", 1)


async def test_the_fingerprint_stays_on_the_last_chunk_that_the_client_sees(stack):
    usage = b'data: {"choices":[],"usage":{"completion_tokens":1},"system_fingerprint":"v1"}\n\n'
    router = await stack.router({"short": await stack.scripted(streams(event("a", "stop", 1), usage, DONE))})
    [chunk] = chunks_of((await router.post(chat(SHORT, stream=True)))[1])
    assert (chunk["system_fingerprint"], "usage" in chunk) == ("v1", False)


@pytest.mark.parametrize("path", [path.decode() for path, route in ROUTES.items() if route.read])
async def test_each_json_route_needs_a_key_and_gains_only_a_salt(stack, path, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: secret-of-web, tenant: web}]")
    worker = await stack.scripted(answers({"any": "thing"}))
    router = await stack.router({"short": worker}, files={"keys": keys})
    asked = chat(SHORT, input=SHORT, prompt=SHORT) if path != "/invocations" else chat(SHORT)
    assert (await router.post(asked, path))[0].status == 401
    reply, body = await router.post(asked, f"{path}?beta=true", headers={"x-api-key": "secret-of-web"})
    assert (reply.status, json.loads(body)) == (200, {"any": "thing"})
    salt = worker.bodies[0].pop("cache_salt", None)
    assert (worker.paths, worker.bodies, bool(salt)) == ([path], [asked], ROUTES[path.encode()].needs_gpu)


@pytest.mark.parametrize(
    ("path", "asked", "tokens", "slots"),
    [
        (b"/v1/messages/count_tokens", chat("word " * 8000), 2, 1),
        (b"/v1/rerank", {"query": "word " * 800, "documents": ["text " * 80] * 10}, 11_000, 1),
        (b"/inference/v1/generate", {"token_ids": [7] * 5000, "sampling_params": {"n": 2}}, 5000, 2),
        (b"/v1/chat/completions/batch", {"messages": [chat("word " * 800)["messages"]] * 3}, 3000, 3),
        (b"/v1/embeddings", {"messages": [chat("word " * 800)["messages"]] * 3}, 3000, 1),
        (b"/v1/embeddings", {"input": [[12345] * 1000] * 300}, 300_000, 1),
    ],
    ids=range(6),
)
def test_a_route_costs_what_it_asks_of_a_gpu(path, asked, tokens, slots):
    prompt = admit(json.dumps(asked).encode(), ROUTES[path])[0].prompt
    assert (prompt.tokens, prompt.choices) == (pytest.approx(tokens, rel=0.02), slots)


@pytest.mark.parametrize("size", [100, 1 << 20])
async def test_a_sound_file_is_transcribed_into_whatever_the_engine_answers_with(stack, size):
    async def script(request):
        return web.Response(text=f"heard {len(worker.bodies[-1]['file'].file.read())} bytes")

    def form(model):
        made = aiohttp.FormData({"model": model})
        made.add_field("file", b"\xff\r\n\0" * (size // 4), filename="a.wav")
        return made

    worker = await stack.scripted(script)
    router = await stack.router({"short": worker})
    async with router.http.post("/v1/audio/transcriptions", data=form("m")) as reply:
        assert (reply.content_type, await reply.text()) == ("text/plain", f"heard {size} bytes")
    async with router.http.post("/v1/audio/transcriptions", data=form("other")) as reply:
        assert reply.status == 404


async def test_ids_reach_the_engine_and_so_does_the_keys_priority_but_no_more(stack, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(
        "keys: [{key: secret-of-jobs, tenant: jobs, highestPriority: 5}]"
    )
    worker = await stack.scripted(answers({}))
    router = await stack.router({"short": worker}, files={"keys": keys})
    passed = {"x-request-id": "r1", "x-session-id": "s1", "x-claude-code-session-id": "s2"}
    headers = passed | {"x-api-key": "secret-of-jobs", "cookie": "a=b"}
    await router.post(chat(SHORT), headers=headers)
    assert {name: worker.headers[0].get(name) for name in headers} == dict.fromkeys(headers) | passed
    assert (worker.bodies[0]["priority"], worker.headers[0]["x-vllm-priority"]) == (5, "5")
    for fields, priority in [({}, "0"), ({"priority": 0}, "7")]:
        reply, _ = await router.post(chat(SHORT, **fields), headers=headers | {"x-vllm-priority": priority})
        assert reply.status == 403


@pytest.mark.parametrize(
    ("origins", "allowed"), [(None, None), (["https://App.example/"], "https://app.example")]
)
async def test_a_browser_may_call_only_from_a_listed_origin(stack, origins, allowed):
    router = await stack.router({"short": await stack.sim()}, router={"corsOrigins": origins})
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, expected in [("https://app.example", allowed), ("https://other.example", None)]:
        preflight = await router.http.options(CHAT, headers=asks | {"origin": origin})
        assert preflight.headers.get("access-control-allow-headers") == (expected and "authorization")
        for asked in (chat(SHORT, stream=True), {"messages": 1}):
            reply, _ = await router.post(asked, headers={"origin": origin})
            assert reply.headers.get("access-control-allow-origin") == expected


async def test_a_page_may_read_every_header_of_ours(stack):
    router = await stack.router({"short": await stack.sim()}, router={"corsOrigins": ["*"]})
    router.parts.catalog.route.name = "r1"
    reply, _ = await router.post(chat(SHORT), headers={"origin": "https://app.example"})
    ours = {name.lower() for name in reply.headers if name.lower().startswith("x-")}
    assert "x-tailcut-revision" in ours
    assert ours <= set(reply.headers["access-control-expose-headers"].split(", "))


async def test_a_stream_that_waits_is_kept_alive_on_both_apis_and_a_quick_refusal_keeps_its_status(
    stack, monkeypatch
):
    monkeypatch.setattr(keepalive, "EVERY_S", 0.05)
    router = await stack.router({"short": await stack.sim(1, speed=100)}, slots=1, router={"maxQueue": 3})
    held = await router.hold()
    waiting, call = await router.hold(SHORT), router.grpc.Generate(message(SHORT))
    assert (waiting.headers["x-accel-buffering"], await waiting.content.readline()) == (
        "no",
        b": keep-alive\n",
    )
    async with AsyncClient(f"127.0.0.1:{router.ports.grpc}") as client:
        first_piece = asyncio.ensure_future(anext(pieces := client.stream(SHORT)))
        assert [(await call.read()).ByteSize() for _ in range(3)] == [0, 0, 0]
        assert (await router.post(chat(SHORT, stream=True)))[0].status == 429
        held.close()
        assert (await first_piece).text.startswith("[simulated]")
        await pieces.aclose()
    assert text_of(chunks_of(await waiting.read())).startswith("[simulated]")


async def test_a_refusal_after_a_keep_alive_is_an_error_event(stack, monkeypatch):
    monkeypatch.setattr(keepalive, "EVERY_S", 0.02)
    router = await stack.router(
        {"short": await stack.sim(1, speed=50)}, slots=1, router={"queueTimeout": "0.4s"}
    )
    held = await router.hold()
    reply, body = await router.post(chat(SHORT, stream=True))
    assert (reply.status, chunks_of(body)[-1]["error"]["code"], DONE in body) == (200, "unavailable", False)
    held.close()


async def test_a_grpc_stream_is_kept_alive_while_its_engine_sends_only_comments(stack, monkeypatch):
    monkeypatch.setattr(keepalive, "EVERY_S", 0.03)
    worker = await stack.scripted(streams(event("a"), *[b": ping\n\n"] * 150, event("b", "stop"), DONE))
    replies = [reply async for reply in (await stack.router({"short": worker})).grpc.Generate(message(SHORT))]
    assert 0 in [reply.ByteSize() for reply in replies[1:]]


@pytest.mark.parametrize(
    ("path", "asked", "answer"),
    [
        ("/v1/messages/count_tokens", chat(SHORT), {"input_tokens": 9}),
        ("/v1/completions/render", {"prompt": SHORT}, [{"token_ids": [1]}]),
    ],
)
async def test_work_for_a_workers_cpu_waits_for_no_slot(stack, path, asked, answer):
    worker = await stack.scripted(
        lambda request: (hangs if request.path == CHAT else answers(answer))(request)
    )
    router = await stack.router({"short": worker}, slots=1)
    held = asyncio.create_task(router.post(chat(SHORT)))
    await until(lambda: worker.open)
    assert json.loads((await router.post(asked, path, headers={"x-tailcut-timeout": "5"}))[1]) == answer
    held.cancel()
