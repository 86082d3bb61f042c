"""A worker that fails, dies or hangs costs no answer, or gives a clear error."""

import asyncio
import json
import socket

import grpc
import pytest
from scripted import DONE, answers, event, hangs, streams
from stack import CHAT, SHORT, chat, chunks_of, is_whole, message, text_of, until

from tailcut.router.fleet.workers import Address

WHOLE = streams(event("fine", tokens=1), event(finish="stop", tokens=1), DONE)
HALF = streams(event("one", tokens=1), event(" two\n", tokens=2), then_die=True)


async def two(stack, first, second, **spec):
    """A router whose short requests go to `first`, and then to `second`."""
    workers = await stack.scripted(first), await stack.scripted(second)
    return await stack.router({"short": workers[0], "long": workers[1]}, **spec), *workers


@pytest.mark.parametrize(
    "failure",
    [
        streams(then_die=True),
        answers({"error": "boom"}, 500),
        answers({"error": "leaving"}, 503),
        streams(DONE),
    ],
)
async def test_a_failure_before_the_first_token_is_retried_elsewhere(stack, failure):
    router, first, second = await two(stack, failure, WHOLE)
    reply, body = await router.post(chat(SHORT, stream=True))
    assert (reply.status, text_of(chunks_of(body)), reply.headers["x-tailcut-pool"]) == (200, "fine", "long")
    assert first.bodies[0] == second.bodies[0]


async def test_a_worker_that_was_ejected_and_is_back_gets_a_request_that_the_other_keeps_declining(stack):
    async def declines_once_the_other_is_back(request):
        if len(busy.bodies) > 1:
            router.parts.workers.update([Address(busy.url, "short"), Address(flaky.url, "long")])
            await until(lambda: len(router.parts.scheduler.replicas) == 2)
        return await answers({"error": "busy"}, 503)(request)

    async def leaves_once(request):
        if len(flaky.bodies) > 1:
            return await WHOLE(request)
        router.parts.workers.update([Address(busy.url, "short")])
        return await streams(then_die=True)(request)

    router, busy, flaky = await two(stack, declines_once_the_other_is_back, leaves_once)
    reply, body = await router.post(chat(SHORT, stream=True))
    assert (reply.status, text_of(chunks_of(body))) == (200, "fine")


async def test_a_clients_own_mistake_is_not_retried(stack):
    router, _, second = await two(stack, answers({"error": {"message": "bad"}}, 400), WHOLE)
    assert ((await router.post(chat(SHORT)))[0].status, second.bodies) == (400, [])


@pytest.mark.parametrize("way", ["chat", "completions", "grpc"])
@pytest.mark.parametrize("cap", [None, 40])
async def test_an_answer_goes_on_when_its_worker_dies(stack, way, cap):
    workers = {pool: await stack.sim(speed=200) for pool in ("short", "long")}
    router, text, tokens = await stack.router(workers), "Say 60 tokens.", cap or 60
    fields = {"max_tokens": cap, "stream": True, "stream_options": {"include_usage": True}}

    async def ask():
        if way == "grpc":
            replies = [reply async for reply in router.grpc.Generate(message(text, max_tokens=cap))]
            return (
                "".join(r.text for r in replies),
                replies[-1].usage.completion_tokens,
                replies[-1].finish_reason,
            )
        asked = (chat(text), CHAT) if way == "chat" else ({"prompt": text}, "/v1/completions")
        chunks = chunks_of((await router.post(asked[0] | fields, asked[1]))[1])
        assert (len({chunk["id"] for chunk in chunks}), sum("usage" in chunk for chunk in chunks)) == (1, 1)
        return (
            text_of(chunks),
            chunks[-1]["usage"]["completion_tokens"],
            chunks[-2]["choices"][0]["finish_reason"],
        )

    asking = asyncio.create_task(ask())
    await until(lambda: any(worker.generated > 20 for worker in workers.values()))
    await next(worker for worker in workers.values() if worker.running).kill()
    said, counted, finish = await asking
    assert (is_whole(said, tokens), counted, finish) == (True, tokens, "length" if cap else "stop")
    assert json.loads(router.whole.recorder.log.recent[-1])["attempts"] == 2


async def test_space_that_a_chat_template_would_trim_is_said_once(stack):
    router, _, second = await two(stack, HALF, streams(event("\nthree", "stop", 2), DONE))
    _, body = await router.post(chat(SHORT, stream=True, max_tokens=9))
    assert text_of(chunks_of(body)) == "one two\nthree"
    [asked] = second.bodies
    assert (asked["messages"][-1]["content"], asked["max_tokens"], asked["continue_final_message"]) == (
        "one two",
        7,
        True,
    )


async def test_an_engine_that_aborts_an_answer_does_not_end_it(stack):
    aborts = streams(event("one"), event(finish="abort"), DONE)
    router, *_ = await two(stack, aborts, streams(event(" two", "stop"), DONE))
    _, body = await router.post(chat(SHORT, stream=True))
    assert (text_of(chunks_of(body)), b"abort" in body, body.count(DONE)) == ("one two", False, 1)


@pytest.mark.parametrize(
    ("script", "cap", "finish"),
    [(HALF, 2, "length"), (streams(event("one two\n", "stop", 2), then_die=True), 9, "stop")],
)
async def test_an_answer_that_lacks_only_its_ending_is_given_one(stack, script, cap, finish):
    router, _, second = await two(stack, script, WHOLE)
    _, body = await router.post(
        chat(SHORT, stream=True, max_tokens=cap, stream_options={"include_usage": True})
    )
    *_, last, usage = chunks = chunks_of(body)
    assert (text_of(chunks), last["choices"][0]["finish_reason"]) == ("one two\n", finish)
    assert (usage["usage"]["completion_tokens"], body.endswith(DONE), second.bodies) == (2, True, [])


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"tools": [{"type": "function"}]}, {"response_format": {"type": "json_object"}}]
)
async def test_what_cannot_be_continued_ends_with_an_error_on_both_apis(stack, fields):
    router, _, second = await two(stack, HALF, WHOLE)
    _, body = await router.post(chat(SHORT, stream=True, **fields))
    assert ("cannot be continued" in chunks_of(body)[-1]["error"]["message"], DONE in body) == (True, False)
    with pytest.raises(grpc.aio.AioRpcError, match="cannot be continued"):
        [_ async for _ in router.grpc.Generate(message(SHORT, extra=fields))]
    assert second.bodies == []


async def test_a_request_that_kills_workers_reaches_two(stack):
    async def dies(request):
        request.transport.abort()
        worker = next(worker for worker in workers if worker.open)
        worker.stopping = asyncio.create_task(worker.stop())
        await asyncio.Future()

    workers = [await stack.scripted(dies) for _ in range(5)]
    reply, _ = await (await stack.router({"short": workers})).post(chat(SHORT))
    assert (reply.status, reply.headers["x-should-retry"]) == (502, "false")
    assert sum(bool(worker.bodies) for worker in workers) == 2


async def test_draining_vllm_workers_do_not_count_against_a_request(stack):
    draining = answers({"error": {"message": "cannot schedule new futures after shutdown"}}, 500)
    workers = [await stack.scripted(draining) for _ in range(3)]
    reply, _ = await (await stack.router({"short": workers})).post(chat(SHORT))
    assert (reply.status, reply.headers.get("x-should-retry")) == (503, None)
    assert [len(worker.bodies) for worker in workers] == [1, 1, 1]


async def test_retries_add_a_tenth_at_most_when_every_worker_fails(stack):
    router, *workers = await two(stack, *[answers({"error": "boom"}, 500)] * 2)
    for _ in range(100):
        assert (await router.post(chat(SHORT)))[0].status == 500
    assert 115 <= sum(len(worker.bodies) for worker in workers) <= 120


async def test_a_worker_that_fails_everything_stops_drawing_traffic(stack):
    router, first, _ = await two(stack, answers({"error": "boom"}, 500), answers({}))
    first.generating.clear()
    assert {(await router.post(chat(SHORT)))[0].status for _ in range(30)} == {200}
    assert len(first.bodies) == 5


async def test_a_worker_that_fails_now_and_then_stays(stack):
    async def flaky(request):
        return await (answers({"error": "boom"}, 500) if len(first.bodies) % 2 else answers({}))(request)

    router, first, _ = await two(stack, flaky, answers({}))
    first.generating.clear()
    for _ in range(14):
        await router.post(chat(SHORT))
    assert first.url in router.parts.scheduler.replicas
    assert len(first.bodies) > 10


async def test_a_hung_engine_is_ejected_its_work_retried_and_it_is_probed_back_in(stack):
    router, first, _ = await two(stack, hangs, WHOLE, router={"stallTimeout": "0.4s"})
    first.generating.clear()
    _, body = await router.post(chat(SHORT, stream=True))
    assert (text_of(chunks_of(body)), first.url in router.parts.scheduler.replicas) == ("fine", False)
    first.script = WHOLE
    first.generating.set()
    await until(lambda: first.url in router.parts.scheduler.replicas)
    assert (await router.post(chat(SHORT, stream=True)))[0].headers["x-tailcut-pool"] == "short"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_slow_engine_that_progresses_stays(stack, stream):
    workers = {"short": await stack.sim(1, speed=2), "long": await stack.sim(1, speed=2)}
    router = await stack.router(workers, slots=1, router={"stallTimeout": "2.5s"})
    reply, _ = await router.post(chat("Say 8 tokens.", stream=stream))
    assert (reply.status, json.loads(router.whole.recorder.log.recent[-1])["attempts"]) == (200, 1)


async def test_with_no_worker_a_request_waits_for_one_and_then_gets_an_error(stack):
    worker = await stack.scripted()
    router = await stack.router({"short": worker}, router={"queueTimeout": "0.3s"})
    await worker.stop()
    reply, body = await router.post(chat(SHORT))
    assert (reply.status, reply.headers["retry-after"], b"no worker" in body) == (503, "5", True)


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_a_client_that_stops_reading_loses_its_slot(stack, api):
    sent = 0

    async def floods(request):
        nonlocal sent
        reply = await streams()(request)
        while True:
            await reply.write(event("x" * 20_000))
            sent += 20_000

    worker = await stack.scripted(floods)
    router = await stack.router({"short": worker}, router={"clientTimeout": "0.3s"})
    with socket.create_connection(("127.0.0.1", router.ports.http)) as stalled:
        body = json.dumps(chat(SHORT, stream=True)).encode()
        if api == "http":
            stalled.sendall(
                b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
            )
        else:
            call = router.grpc.Generate(message(SHORT))
            await call.read()
        await until(lambda: router.endings["short", "client_stalled"] and router.idle and not worker.open)
    assert sent < 50e6


async def test_a_refused_continuation_ends_with_an_error_that_clients_raise_on(stack):
    router, *_ = await two(stack, HALF, answers({"object": "error", "message": "no such field"}, 400))
    _, body = await router.post(chat(SHORT, stream=True))
    assert chunks_of(body)[-1]["error"]["message"] == "no such field"


async def test_one_lost_stream_on_a_live_worker_is_continued(stack):
    async def falls_silent(request):
        await streams(event("one", tokens=1))(request)
        await asyncio.Future()

    router, first, _ = await two(
        stack, falls_silent, streams(event(" two", "stop", 1), DONE), router={"stallTimeout": "0.3s"}
    )
    assert text_of(chunks_of((await router.post(chat(SHORT, stream=True)))[1])) == "one two"
    assert first.warm_ups > 1


async def test_odd_usage_is_only_unknown(stack):
    router, *_ = await two(stack, answers({"usage": {"completion_tokens": -1}}), WHOLE)
    assert (await router.post(chat(SHORT)))[0].status == 200


async def test_a_worker_with_another_model_is_named_and_left_out(stack, caplog):
    router = await stack.router({"short": await stack.sim(model="other"), "long": await stack.sim()})
    assert (await router.post(chat(SHORT, model="m")))[0].headers["x-tailcut-pool"] == "long"
    assert "serves the model 'other', and this pool needs 'm'" in caplog.text
