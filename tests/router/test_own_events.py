"""How a stream that waits, fails or is aborted looks to each API's clients."""

import asyncio
import json

import openai
import pytest
from aiohttp import web
from scripted import DONE, answers, streams
from stack import CHAT, SHORT, chat, chunks_of, until

from tailcut.router.fleet.workers import Address

RESPONSES, MESSAGES, COHERE = "/v1/responses", "/v1/messages", "/cohere/v2/chat"
ASKED = chat(SHORT, input=SHORT, max_tokens=50, stream=True)
TOO_LONG = {
    "type": "BadRequestError",
    "message": "This model's maximum context length is 9 tokens.",
    "code": 400,
}
ABORTS = 'vllm:request_success_total{{engine="0",finished_reason="abort"}} {}\n'.format


def named(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.dumps({"type": kind, **fields}).encode())


def response(status, number):
    kind = "response.created" if status == "in_progress" else f"response.{status}"
    return named(kind, response={"id": "theirs", "status": status, "output": []}, sequence_number=number)


OPENING = [response("in_progress", 0), named("response.other", sequence_number=1)]
WHOLE = {
    RESPONSES: [*OPENING, response("completed", 2)],
    COHERE: [named("content-delta"), named("message-end", delta={"finish_reason": "COMPLETE"}), DONE],
}


@pytest.fixture
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr("tailcut.router.api.keepalive.EVERY_S", 0.02)


async def after_a_wait(stack, script):
    """A router that has no worker for its first requests until they have been kept alive for a while."""
    worker, router = await stack.scripted(script), await stack.router({})

    async def add_worker():
        await until(lambda: router.waiting)
        for _ in range(15):  # in steps, so that a stall of the loop cannot use the wait up
            await asyncio.sleep(0.02)
        router.parts.workers.update([Address(worker.url, "long")])

    stack.exits.callback(asyncio.create_task(add_worker()).cancel)
    return router


@pytest.mark.usefixtures("quick_keep_alives")
async def test_a_response_that_waits_gets_real_events_and_is_still_one_response(stack):
    router = await after_a_wait(stack, streams(*WHOLE[RESPONSES]))
    async with (
        openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="none") as client,
        client.responses.stream(model="m", input=SHORT) as stream,
    ):
        events = [event async for event in stream]
        final = await stream.get_final_response()
    kinds = [event.type for event in events]
    assert (kinds[:2], kinds.count("response.created")) == (["response.created", "response.in_progress"], 1)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (final.id, final.status) == (events[0].response.id, "completed")


@pytest.mark.usefixtures("quick_keep_alives")
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_refusal_after_a_wait_has_the_engines_own_type_and_words(stack, path):
    router = await after_a_wait(stack, answers({"error": TOO_LONG}, 400))
    reply, body = await router.post(ASKED, path)
    events = chunks_of(body)
    [error] = [event["error"] for event in events if "error" in event]
    assert (reply.status, error["type"], error["message"]) == (200, TOO_LONG["type"], TOO_LONG["message"])
    if path == RESPONSES:
        assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


async def test_a_response_that_breaks_off_ends_as_failed(stack):
    router = await stack.router({"short": await stack.scripted(streams(*OPENING, then_die=True))})
    last = chunks_of((await router.post(ASKED, RESPONSES))[1])[-1]
    assert (last["type"], last["sequence_number"]) == ("response.failed", 3)
    assert (last["response"]["id"], last["response"]["status"]) == ("theirs", "failed")


def aborts_and_drains(worker):
    worker.metrics = ABORTS(1)
    worker.own_script = answers({"error": {"message": "cannot schedule new futures after shutdown"}}, 500)


@pytest.mark.parametrize("path", [RESPONSES, COHERE])
@pytest.mark.parametrize(
    ("metrics", "happening", "is_whole"),
    [
        ("", lambda worker: None, True),
        ("", lambda worker: setattr(worker, "healthy", False), False),
        (ABORTS(0), aborts_and_drains, False),
        (ABORTS(0), lambda worker: setattr(worker, "healthy", False), True),
        (ABORTS(0), lambda worker: setattr(worker, "metrics", ABORTS(1)), True),
    ],
    ids=["well", "going away", "aborted", "drained", "another answer was aborted"],
)
async def test_an_aborted_answer_does_not_end_as_whole(stack, path, metrics, happening, is_whole):
    async def script(request):
        happening(worker)
        return await streams(*WHOLE[path])(request)

    worker = await stack.scripted(script)
    worker.metrics = metrics
    _, body = await (await stack.router({"short": worker})).post(ASKED, path)
    assert (body == b"".join(WHOLE[path]), b"gave the answer up" in body) == (is_whole, not is_whole)
    assert is_whole or not any(closing in body for closing in (b"completed", b"COMPLETE", DONE))


async def test_an_unstreamed_one_is_asked_for_again(stack):
    async def script(_):
        aborts_and_drains(leaving)
        return web.json_response({"id": "cut", "status": "completed"})

    leaving, other = await stack.scripted(script), await stack.scripted(answers({"id": "whole"}))
    leaving.metrics = ABORTS(0)
    router = await stack.router({"short": leaving, "long": other})
    _, body = await router.post({"input": SHORT}, RESPONSES, headers={"x-tailcut-expected-tokens": "5"})
    assert (json.loads(body)["id"], len(leaving.bodies)) == ("whole", 1)
