"""Routes beside chat and completions, and pools that run a smaller model."""

import asyncio
import json

import pytest
from aiohttp import web
from scripted import DONE, answers, event, streams
from stack import CHAT, LONG, SHORT, chat, chunks_of, until


def named(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.dumps({"type": kind} | fields).encode())


STREAMS = {
    "/v1/responses": [
        named("response.output_text.delta", delta="Hi"),
        named(
            "response.completed",
            response={"status": "completed", "usage": {"input_tokens": 4, "output_tokens": 7}},
        ),
    ],
    "/v1/messages": [
        named("message_start", message={"usage": {"input_tokens": 4}}),
        named("content_block_delta", delta={"text": "Hi"}),
        named(
            "message_delta", delta={"stop_reason": "end_turn"}, usage={"input_tokens": 4, "output_tokens": 7}
        ),
        named("message_stop"),
    ],
}
ASKED = chat(SHORT, input=SHORT, prompt=SHORT)


@pytest.mark.parametrize("path", STREAMS)
async def test_named_events_are_relayed_and_counted_and_a_cut_is_an_error(stack, path):
    worker = await stack.scripted(streams(*STREAMS[path]))
    router = await stack.router({"short": worker})
    assert (await router.post(ASKED | {"stream": True}, path))[1] == b"".join(STREAMS[path])
    assert json.loads(router.whole.recorder.log.recent[-1])["output_tokens"] == 7
    worker.script = streams(*STREAMS[path][:-1])
    assert b"\n\nevent: error\n" in (await router.post(ASKED | {"stream": True}, path))[1]


async def test_state_on_one_worker_is_refused_and_no_other_route_is_reached(stack):
    worker = await stack.scripted()
    router = await stack.router({"short": worker})
    reply, body = await router.post({"input": "Hi", "previous_response_id": "r1"}, "/v1/responses")
    assert (reply.status, b"previous_response_id is not supported" in body) == (400, True)
    paths = [
        "/v1/load_lora_adapter",
        "/sleep",
        "/metrics",
        "/stats",
        "/v1/responses/r1/cancel",
        "/tokenize/%2e%2e/sleep",
    ]
    assert ({(await router.post(ASKED, path))[0].status for path in paths}, worker.paths) == ({404}, [])


POOLS = [{"name": "short", "upToTokens": 64, "model": "small"}, {"name": "long"}]


@pytest.mark.parametrize(
    ("asked", "headers", "answered_by"),
    [
        (chat(SHORT, model="m"), {}, "small"),
        (chat(SHORT, model="m"), {"x-tailcut-exact-model": "true"}, "m"),
        (chat(LONG, model="m", max_tokens=99), {}, "m"),
        (chat(LONG, model="small", max_tokens=99), {}, "small"),
    ],
)
async def test_a_smaller_model_answers_its_pools_requests_unless_declined(stack, asked, headers, answered_by):
    router = await stack.router(
        {"short": await stack.sim(model="small"), "long": await stack.sim()}, pools=POOLS
    )
    assert json.loads((await router.post(asked, headers=headers))[1])["model"] == answered_by


async def test_lending_never_changes_the_model(stack):
    router = await stack.router(
        {"short": await stack.sim(model="small"), "long": await stack.sim(speed=50)}, slots=1, pools=POOLS
    )
    held = await router.hold()
    assert (await router.post(chat(LONG), headers={"x-tailcut-timeout": "0.3"}))[0].status in (429, 504)
    assert len(router.parts.scheduler.running) == 1
    held.close()


async def test_while_the_smaller_model_has_no_replica_the_service_s_own_answers(stack):
    router = await stack.router({"long": await stack.sim()}, pools=POOLS)
    assert json.loads((await router.post(chat(SHORT)))[1])["model"] == "m"
    assert router.parts.overview.stats().pools["short"].slot_seconds > 0


async def test_only_an_events_own_type_ends_or_fails_a_stream(stack):
    echo = {"metadata": {"type": "response.completed", "finish_reason": "error"}}
    failing = await stack.scripted(streams(named("error", error={"message": "boom"})))
    cut = await stack.scripted(streams(named("response.created", response=echo), STREAMS["/v1/responses"][0]))
    router = await stack.router({"short": failing, "long": cut})
    reply, body = await router.post(ASKED | {"stream": True}, "/v1/responses")
    assert (reply.headers["x-tailcut-pool"], b"ended before" in body) == ("long", True)
    failing.script = answers(echo)
    assert (await router.post(ASKED, "/v1/responses"))[0].status == 200


@pytest.mark.parametrize(
    ("path", "ending"),
    [
        ("/v1/responses", [named("response.completed", response={"status": "cancelled"})]),
        ("/v1/messages", [named("message_delta", delta={"stop_reason": None}), named("message_stop")]),
    ],
)
async def test_a_stream_that_the_engine_aborted_does_not_end_as_whole(stack, path, ending):
    router = await stack.router({"short": await stack.scripted(streams(*STREAMS[path][:-1][:2], *ending))})
    _, body = await router.post(ASKED | {"stream": True}, path)
    assert (b"event: error" in body, ending[-1] in body) == (True, False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, '{"object": "error", "message": "boom"}'),
        (CHAT, '{"choices": [{"finish_reason": "stop"}, {"finish_reason": null}]}'),
        ("/v1/embeddings", '{"error": {"message": "boom"}}'),
        ("/v1/embeddings", "\n<!DOCTYPE html><title>Sign in</title>"),
        ("/v1/responses", "<html>Bad gateway</html>"),
        ("/v1/responses", '{"status": "cancelled", "error": null}'),
        ("/v1/messages", '{"type": "message", "content": []}'),
    ],
)
async def test_a_200_that_holds_no_whole_answer_is_a_failure(stack, path, body):
    kind = "application/json" if body.startswith("{") else "text/html"
    worker = await stack.scripted(lambda _: asyncio.sleep(0, web.Response(text=body, content_type=kind)))
    router = await stack.router({"short": worker})
    assert (await router.post(ASKED, path))[0].status == 502


@pytest.mark.parametrize(
    ("second", "is_whole"),
    [
        ([], False),
        ([event("b", choice={"index": 1})], False),
        ([event("b", "stop", choice={"index": 1})], True),
    ],
)
@pytest.mark.parametrize("path", [CHAT, "/invocations"])
async def test_a_stream_is_whole_only_with_every_choice_that_was_asked_for(stack, second, is_whole, path):
    router = await stack.router({"short": await stack.scripted(streams(*second, event("a", "stop"), DONE))})
    assert (DONE in (await router.post(chat(SHORT, n=2, stream=True), path))[1]) == is_whole


@pytest.mark.parametrize(("given", "asked"), [(1, 3), (0, 1)])
async def test_and_so_is_an_unstreamed_answer(stack, given, asked):
    worker = await stack.scripted(answers({"choices": [{"finish_reason": "stop"}] * given}))
    reply, body = await (await stack.router({"short": worker})).post(chat(SHORT, n=asked))
    assert (reply.status, b"%d of the %d choices" % (given, asked) in body) == (502, True)


async def test_response_created_is_no_first_token_so_another_worker_can_still_answer(stack):
    whole = [named("response.created", response={"id": "second"}), *STREAMS["/v1/responses"]]
    dies = await stack.scripted(streams(named("response.created", response={"id": "first"}), then_die=True))
    router = await stack.router({"short": dies, "long": await stack.scripted(streams(*whole))})
    assert (await router.post(ASKED | {"stream": True}, "/v1/responses"))[1] == b"".join(whole)


async def test_when_a_smaller_models_last_replica_dies_the_services_own_takes_what_has_not_begun(stack):
    small = await stack.sim(1, speed=50, model="small")
    router = await stack.router({"short": small, "long": await stack.sim()}, slots=1, pools=POOLS)
    hinted = {"x-tailcut-expected-tokens": "5"}
    begun = await router.hold(headers=hinted)
    waiting = asyncio.create_task(router.post(chat(SHORT), headers=hinted))
    await until(lambda: router.waiting)
    await small.kill()
    async with asyncio.timeout(10):
        assert json.loads((await waiting)[1])["model"] == "m"
        assert "error" in chunks_of(await begun.read())[-1]
