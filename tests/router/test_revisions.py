"""Names, and two revisions of a service side by side."""

import asyncio
import json

import pytest
from lineups import Hosting, ask, revision
from scripted import answers
from stack import ENDLESS, LONG, SHORT, chat, chunks_of, message, until

from tailcut.router.admit import form
from tailcut.router.relay.renaming import Renaming

OLD, NEW = revision("old", servedNames=["chat"]), revision("m", servedNames=["chat"])


@pytest.fixture
async def hosting():
    return Hosting()


async def both(stack, hosting, share, new=None):
    await hosting.line_up(OLD, NEW, share=share)
    old, new = await stack.sim(model="old"), new or await stack.sim()
    await hosting.workers(old=old, m=new)
    return await stack.serve(hosting.whole), old, new


async def test_a_reply_has_the_name_that_was_called_on_every_api_and_the_weights_have_none(stack, hosting):
    route = revision("m", servedNames=["chat", "gpt-4o"])
    await hosting.line_up(route)
    await hosting.workers(m=await stack.sim())
    router = await stack.serve(hosting.whole)
    assert [await ask(router, name) for name in ("gpt-4o", None)] == [
        (200, n, route.name) for n in ("gpt-4o", "chat")
    ]
    assert (await ask(router, "m"))[:2] == (404, "no model 'm' here; this serves chat, gpt-4o")
    for path in ("/v1/chat/completions", "/v1/messages"):
        _, body = await router.post(chat(SHORT, model="gpt-4o", stream=True), path)
        assert {each.get("message", each).get("model") for each in chunks_of(body)} - {None} == {"gpt-4o"}
    reply = await router.grpc.Complete(message(SHORT, model="gpt-4o"))
    assert (reply.model, reply.revision) == ("gpt-4o", route.name)
    assert json.loads(router.whole.recorder.log.recent[-1])["revision"] == route.name
    lines = (await router.admin("/metrics")).splitlines()
    [counted] = [line for line in lines if line.startswith('tailcut_requests_total{ending="completed"')]
    assert f'revision="{route.name}"' in counted


async def test_a_smaller_model_keeps_its_own_name(stack, hosting):
    pools = [{"name": "short", "upToTokens": 64, "model": "small"}, {"name": "long"}]
    await hosting.line_up(revision("m", servedNames=["chat"], pools=pools))
    await hosting.workers(m=await stack.sim(speed=9000), small=await stack.sim(model="small"))
    router = await stack.serve(hosting.whole)
    assert [(await ask(router, "chat", text))[1] for text in (SHORT, LONG)] == ["small", "chat"]


def test_renaming_leaves_an_answers_text_and_a_tools_input_alone():
    renaming, reply = (
        Renaming("m", 'a\\"b'),
        {"content": [{"input": {"model": "m"}, "text": '"model":"m"'}], "model": "m"},
    )
    assert json.loads(renaming.unstreamed(json.dumps(reply).encode())) == reply | {"model": 'a\\"b'}
    event = {"model": "m", "text": '"model":"m"'}
    assert json.loads(renaming.events(json.dumps(event).encode())) == event | {"model": 'a\\"b'}


def test_a_form_is_readdressed_too():
    body = b'--x\r\ncontent-disposition: form-data; name="model"\r\n\r\nchat\r\n--x--\r\n'
    assert form.fields_of(form.with_field(body, "model", "m")) == {"model": "m"}


async def test_the_stable_revision_answers_to_both_names_until_the_newcomer_has_a_worker(stack, hosting):
    old, new = revision("old"), revision("m")
    await hosting.line_up(old, new, share=1.0)
    await hosting.workers(old=await stack.sim(model="old"))
    router = await stack.serve(hosting.whole)
    assert [await ask(router, name) for name in ("old", "m")] == [
        (200, "old", old.name),
        (200, "m", old.name),
    ]


async def test_a_canary_gets_its_share_of_conversations_each_stays_and_a_header_picks(stack, hosting):
    router, *_ = await both(stack, hosting, 0.25)
    firsts = [(await ask(router, text=f"Say 1 tokens, {n}."))[2] for n in range(120)]
    assert 18 <= firsts.count(NEW.name) <= 42
    for n in range(20):
        turns = [("user", f"Say 1 tokens, {n}."), ("assistant", "No."), ("user", SHORT)]
        assert (await ask(router, messages=[{"role": r, "content": c} for r, c in turns]))[2] == firsts[n]
    in_session = {
        (await ask(router, text=f"Say 1 tokens, {n}.", headers={"x-session-id": "7"}))[2] for n in range(20)
    }
    assert len(in_session) == 1
    picked = [await ask(router, headers={"x-tailcut-revision": each}) for each in ("canary", OLD.name, "r0")]
    assert [(status, name) for status, _, name in picked] == [(200, NEW.name), (200, OLD.name), (404, None)]


@pytest.mark.parametrize("status", [500, 400])
async def test_what_the_newcomer_fails_the_stable_revision_answers_and_the_failure_is_counted(
    stack, hosting, status
):
    router, *_ = await both(stack, hosting, 1.0, await stack.scripted(answers({"error": "no"}, status)))
    assert await ask(router) == (200, "chat", OLD.name)
    assert (await ask(router, max_tokens=10**7))[0] == 400  # both refuse it, so it is nobody's fault
    stats = json.loads(await router.admin("/revisions?service=chat"))
    assert [(each["outcomes"]["answers"], each["outcomes"]["errors"]) for each in stats] == [(1, 0), (0, 1)]


async def test_an_answer_is_never_continued_on_other_weights_but_one_that_waits_moves(stack, hosting):
    router, old, new = await both(stack, hosting, 1.0)
    held = [await router.hold(f"{ENDLESS} {n}") for n in range(2)]
    waiting = asyncio.create_task(ask(router))
    await until(lambda: router.whole.parts[1].scheduler.queue)
    await new.kill()
    assert await waiting == (200, "chat", OLD.name)
    await hosting.line_up(OLD)
    assert [chunks_of(await reply.read())[-1]["error"]["code"] for reply in held] == ["worker_failed"] * 2
    assert old.running == 0


async def test_a_stream_outlives_its_revision_whose_parts_then_go(stack, hosting):
    router, old, _ = await both(stack, hosting, 0.0)
    held = await router.hold("Say 1500 tokens.")
    await hosting.line_up(NEW)
    assert (await ask(router))[2] == NEW.name
    assert (old.running, (await held.read()).endswith(b"[DONE]\n\n")) == (1, True)
    await until(lambda: len(router.whole.parts) == 1)
