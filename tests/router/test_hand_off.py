"""The two legs of a hand-off, through a router. A rival's rule hands every request off, whatever it costs."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from scripted import DONE, answers, event, hangs, streams
from stack import CHAT, chat, chunks_of, is_whole, message, text_of, until

from tailcut.core.timeline import timeline_of
from tailcut.router.fleet import kvlease
from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.relay.promptusage import PromptUsage
from tailcut.router.request import attempt, legs

POOLS = [{"name": "prefill", "role": "prefill"}, {"name": "decode", "role": "decode"}]
ALWAYS = {"policy": "llm-d-pd", "pdThresholdTokens": 0}
PROMPT = "Of lighthouses. " * 200 + "Say 20 tokens."
PARAMS = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}
WHOLE = {"choices": [{"index": 0, "message": {"content": "hi"}, "finish_reason": "length"}]}
FIRST_REPLY = WHOLE | {"kv_transfer_params": PARAMS}


async def route(stack, producer, consumer, router=None, **options):
    workers = {"prefill": producer, "decode": consumer}
    made = await stack.router(workers, slots=8, pools=POOLS, router=ALWAYS | (router or {}), **options)
    await until(lambda: len(made.parts.scheduler.replicas) == 2)
    return made


async def sims(stack, link=None, **router):
    producer = await stack.sim(8, hands_off=True)
    consumer = await stack.sim(8, hands_off=True, linkGigabytesPerSecond=link)
    return producer, consumer, await route(stack, producer, consumer, router)


async def scripts(stack, first=None, second=None):
    producer = await stack.scripted(first or answers(FIRST_REPLY))
    consumer = await stack.scripted(second or answers(WHOLE))
    return producer, consumer, await route(stack, producer, consumer)


def holds_nothing(*workers):
    return all(worker.engine.load().kv_used == 0 for worker in workers)


def last_timeline(router):
    return timeline_of(json.loads(router.whole.recorder.log.recent[-1]))


def stay_after_the_first_leg(router):
    router.parts.scheduler._policy.choose_second_leg = lambda booking, producer, now: producer


@pytest.mark.parametrize("stream", [True, False])
async def test_the_client_sees_one_answer_with_one_id_and_one_usage(stack, stream):
    producer, consumer, router = await sims(stack)
    options = {"stream_options": {"include_usage": True}} if stream else {}
    _, body = await router.post(chat(PROMPT, stream=stream, **options))
    chunks = chunks_of(body) if stream else [json.loads(body)]
    text = text_of(chunks) if stream else chunks[0]["choices"][0]["message"]["content"]
    [usage] = [chunk["usage"] for chunk in chunks if chunk.get("usage")]
    assert is_whole(text, 20)
    assert "freed" not in text
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]) == (20, {"cached_tokens": 0})
    assert consumer.engine.connector.transfers == 1
    assert b"remote_" not in body
    await until(lambda: router.idle and holds_nothing(producer, consumer))


async def test_grpc_messages_and_responses_are_handed_off_too(stack):
    _, consumer, router = await sims(stack)
    replies = [reply async for reply in router.grpc.Generate(message(PROMPT))]
    assert is_whole("".join(reply.text for reply in replies), 20)
    assert replies[-1].timings.transfer_ms > 0
    _, body = await router.post(chat(PROMPT, max_tokens=99), "/v1/messages")
    assert is_whole(json.loads(body)["content"][0]["text"], 20)
    _, body = await router.post({"input": PROMPT, "stream": True}, "/v1/responses")
    assert is_whole(chunks_of(body)[-1]["response"]["output"][0]["content"][0]["text"], 20)
    assert consumer.engine.connector.transfers == 3


async def test_the_transfer_is_a_stage_of_its_own_and_no_queue_wait(stack):
    _, _, router = await sims(stack, link=0.3)
    await router.post(chat(PROMPT, stream=True))
    timeline = last_timeline(router)
    times = timeline.timings_ms
    assert (timeline.hand_off, timeline.prefill_pool, timeline.pool) == ("moved", "prefill", "decode")
    assert timeline.attempts == 1
    assert times["transfer"] > 300 > times["engine_queue"]  # 800 tokens of 131 kB at 0.3 GB/s
    assert sum(pool.queue_wait_seconds for pool in router.parts.overview.stats().pools.values()) < 0.3
    metrics = await router.admin("/metrics")
    assert 'tailcut_hand_offs_total{outcome="moved"} 1' in metrics
    assert 'tailcut_transfer_seconds_count{pool="decode"} 1' in metrics


@pytest.mark.parametrize("stream", [True, False])
async def test_an_answer_that_stays_reports_what_was_cached_before_its_first_leg_and_frees_the_kv(
    stack, stream
):
    producer, consumer, router = await sims(stack)
    stay_after_the_first_leg(router)
    options = {"stream_options": {"include_usage": True}} if stream else {}
    _, body = await router.post(chat(PROMPT, stream=stream, **options))
    usage = (chunks_of(body)[-1] if stream else json.loads(body))["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 0}
    assert (last_timeline(router).hand_off, last_timeline(router).cached_tokens) == ("stayed", 0)
    await until(lambda: holds_nothing(producer, consumer), timeout_s=5)


async def test_the_first_leg_is_the_same_request_for_one_token(stack):
    producer, consumer, router = await scripts(stack)
    asked = chat("Why?", max_completion_tokens=50, min_tokens=5, stop=["x"], chat_template_kwargs={"a": 1})
    await router.post(asked)
    first = chat("Why?", max_tokens=1, stream=False, chat_template_kwargs={"a": 1})
    assert producer.bodies == [first | {"kv_transfer_params": {"do_remote_decode": True}}]
    assert consumer.bodies == [asked | {"kv_transfer_params": PARAMS}]


async def test_token_ids_are_capped_inside_their_sampling_params(stack):
    producer, _, router = await scripts(stack)
    sampling = {"max_tokens": 9, "min_tokens": 4, "seed": 1}
    await router.post({"token_ids": [1, 2], "sampling_params": sampling}, "/inference/v1/generate")
    assert producer.bodies[0]["sampling_params"] == {"max_tokens": 1, "seed": 1}


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"best_of": 2},
        {"prompt_logprobs": 0},
        {"echo": True},
        {"truncate_prompt_tokens": 5},
        {"max_tokens": 1},
        {"service_tier": "flex"},
        {"tools": [{"type": "web_search"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
    ],
    ids=str,
)
async def test_a_request_that_needs_more_than_its_kv_is_served_whole(stack, fields):
    choices = [WHOLE["choices"][0] | {"index": n} for n in range(fields.get("n", 1))]
    producer, consumer, router = await scripts(stack, *[answers({"choices": choices})] * 2)
    reply, _ = await router.post(chat("Why?") | fields)
    [sent] = producer.bodies + consumer.bodies
    assert (reply.status, "kv_transfer_params" in sent) == (200, False)


async def test_kv_is_not_given_to_a_worker_that_has_loaded_other_weights(stack):
    producer, consumer = await stack.scripted(answers(FIRST_REPLY)), await stack.scripted(answers(WHOLE))
    consumer.root = "team/m-v2"
    await (await route(stack, producer, consumer)).post(chat("Why?"))
    await until(lambda: len(consumer.bodies) == 2)
    answered, release = sorted(consumer.bodies, key=lambda body: "messages" not in body)
    assert answered == chat("Why?")
    assert release["kv_transfer_params"] == PARAMS
    assert release["model"] != "m"


async def test_kv_whose_lease_may_be_nearly_over_is_not_used(stack, monkeypatch):
    monkeypatch.setattr(legs, "_SENT_WITHIN_S", 0.05)

    async def slowly(request):
        await asyncio.sleep(0.1)
        return web.json_response(FIRST_REPLY if "kv_transfer_params" in await request.json() else WHOLE)

    producer, consumer, router = await scripts(stack, slowly)
    reply, _ = await router.post(chat("Why?"))
    assert (reply.status, producer.bodies[1]) == (200, chat("Why?"))
    assert not any("messages" in body for body in consumer.bodies)


async def test_a_consumer_that_stands_still_is_given_up_before_the_lease_can_run_out(stack, monkeypatch):
    monkeypatch.setattr(kvlease, "_TRUSTED_AT_FIRST_S", 0.2)
    producer, _, router = await scripts(stack, second=hangs)
    async with asyncio.timeout(10):  # the stall timeout is 20 s
        reply, _ = await router.post(chat("Why?"))
    assert (reply.status, producer.bodies[-1]) == (200, chat("Why?"))


@pytest.mark.parametrize("stream", [True, False])
async def test_an_answer_that_is_read_after_the_lease_is_not_passed_on_though_the_watchdog_has_not_looked(
    stack, monkeypatch, stream
):
    def says(text):
        whole = {"choices": [WHOLE["choices"][0] | {"message": {"content": text}}]}
        return streams(event(text, "stop", tokens=1) + DONE) if stream else answers(whole)

    async def producing(request):
        is_first_leg = "kv_transfer_params" in await request.json()
        return await (answers(FIRST_REPLY) if is_first_leg else says("from the prompt"))(request)

    async def waking_late(request):
        await asyncio.sleep(0.2)
        return await says("from freed blocks")(request)

    monkeypatch.setattr(kvlease, "_TRUSTED_AT_FIRST_S", 0.1)
    monkeypatch.setattr(Watchdog, "check", lambda *_: None)
    _, _, router = await scripts(stack, producing, waking_late)
    replies = await asyncio.gather(*(router.post(chat("Why?", stream=stream)) for _ in range(7)))
    assert all(b"from the prompt" in body and b"from freed blocks" not in body for _, body in replies)
    assert [worker.faults for worker in router.parts.workers.known.values()] == [0, 0]
    assert len(router.parts.scheduler.replicas) == 2


async def test_a_second_leg_whose_connection_breaks_is_not_sent_again_with_its_kv(stack):
    async def breaks_after_the_pull(request):
        if "kv_transfer_params" in await request.json():
            request.transport.abort()
        return web.json_response(WHOLE)

    _, consumer, router = await scripts(stack, second=breaks_after_the_pull)
    reply, _ = await router.post(chat("Why?"))
    assert reply.status == 200
    assert sum("kv_transfer_params" in body for body in consumer.bodies) == 1


@pytest.mark.parametrize("leg", ["first", "second"])
async def test_a_leg_that_gets_an_error_is_served_whole_and_held_against_nobody(stack, leg):
    async def only_whole(request):
        if "kv_transfer_params" in await request.json():
            return web.json_response({"error": {"message": "could not move the KV"}}, status=500)
        return web.json_response(WHOLE)

    producer, _, router = await scripts(stack, **{leg: only_whole})
    statuses = [(await router.post(chat("Why?")))[0].status for _ in range(6)]
    assert statuses == [200] * 6
    assert len(producer.bodies) == 3  # then hand-offs are paused
    assert [worker.faults for worker in router.parts.workers.known.values()] == [0, 0]


async def test_a_second_leg_that_is_refused_before_the_engine_sees_it_has_its_kv_freed(stack):
    _, consumer, router = await scripts(stack, second=answers({"error": {"message": "bad stop"}}, 400))
    assert (await router.post(chat("Why?", stop=[5])))[0].status == 400
    await until(lambda: any(body.get("prompt") == "-" for body in consumer.bodies), timeout_s=5)


async def test_a_decode_server_with_no_connector_is_sent_no_kv(stack, caplog):
    router = await route(stack, await stack.sim(8, hands_off=True), await stack.sim(8))
    for _ in range(3):
        await router.post(chat(PROMPT))
        assert last_timeline(router).hand_off == "stayed"
    assert "as a kv_consumer" in caplog.text


async def test_a_stalled_transfer_is_given_up_within_its_lease_though_the_scheduler_has_lost_it(
    stack, monkeypatch
):
    monkeypatch.setattr(kvlease, "_TRUSTED_AT_FIRST_S", 3.5)
    _, consumer, router = await sims(stack, link=1e-4)
    posting = asyncio.create_task(router.post(chat(PROMPT, stream=True)))
    await until(lambda: consumer.engine.load().receiving)
    router.parts.mesh.follower.follow(None)
    async with asyncio.timeout(10):
        assert is_whole(text_of(chunks_of((await posting)[1])), 20)


async def test_a_long_unstreamed_answer_that_has_its_kv_is_left_alone(stack, monkeypatch):
    monkeypatch.setattr(kvlease, "_TRUSTED_AT_FIRST_S", 5)
    _, _, router = await sims(stack)
    await router.post(chat("Say 6500 tokens."))
    assert (last_timeline(router).hand_off, last_timeline(router).attempts) == ("moved", 1)


def test_an_event_that_counts_the_whole_prompt_is_left_as_it_is():
    usage = PromptUsage(b'{"input_tokens":4,"cache_read_input_tokens":96}', 96)
    start = b'data: {"usage":{"input_tokens":100}}\n\n'
    delta = b'data: {"usage":{"input_tokens":%d,"cache_read_input_tokens":%d}}\n\n'
    assert usage.events(start + delta % (0, 100)) == start + delta % (4, 96)


async def test_a_bad_request_gets_the_engines_own_error_and_pauses_nothing(stack):
    refuses = answers({"error": {"message": "temperature is too high"}}, 400)
    producer, _, router = await scripts(stack, refuses, refuses)
    for _ in range(4):
        reply, body = await router.post(chat("Why?"))
        assert (reply.status, b"temperature is too high" in body) == (400, True)
    assert len(producer.bodies) == 4


async def test_workers_with_no_connector_answer_and_the_log_says_what_they_lack(stack, caplog):
    router = await route(stack, await stack.sim(8), await stack.sim(8))
    for _ in range(4):
        _, body = await router.post(chat(PROMPT, stream=True))
        assert is_whole(text_of(chunks_of(body)), 20)
    assert "kept no KV" in caplog.text
    assert last_timeline(router).hand_off is None


async def test_the_answer_survives_its_producers_death_during_the_transfer(stack):
    producer, consumer, router = await sims(stack, link=0.2)
    posting = asyncio.create_task(router.post(chat(PROMPT, stream=True)))
    await until(lambda: consumer.engine.load().receiving)
    await producer.kill()
    assert is_whole(text_of(chunks_of((await posting)[1])), 20)


async def test_a_stalled_transfer_is_given_up_and_the_request_served_whole(stack):
    producer, consumer, router = await sims(stack, link=1e-4, stallTimeout="1s")
    _, body = await router.post(chat(PROMPT, stream=True))
    assert is_whole(text_of(chunks_of(body)), 20)
    timeline = last_timeline(router)
    assert (timeline.hand_off, timeline.timings_ms["transfer"], timeline.cached_tokens) == ("failed", None, 0)
    await until(lambda: router.idle and holds_nothing(producer, consumer), timeout_s=5)


async def test_a_client_that_leaves_between_the_legs_leaves_no_kv_held(stack):
    producer, consumer, router = await sims(stack)
    router.parts.mesh.follower.hand_off = lambda *_: None
    posting = asyncio.create_task(router.post(chat(PROMPT)))
    await until(lambda: producer.engine._steps.kept)
    await asyncio.sleep(0.05)
    posting.cancel()
    await until(lambda: router.idle and holds_nothing(producer, consumer), timeout_s=1.5)
    assert last_timeline(router).hand_off == "cancelled"


async def test_the_answer_stays_where_its_prompt_is_when_the_leader_does_not_answer(stack, monkeypatch):
    monkeypatch.setattr(attempt, "_SECOND_GRANT_S", 0.05)
    _, _, router = await sims(stack)
    router.parts.mesh.follower.hand_off = lambda *_: None
    _, body = await router.post(chat(PROMPT, stream=True))
    assert (is_whole(text_of(chunks_of(body)), 20), last_timeline(router).pool) == (True, "prefill")
    await until(lambda: router.idle)


async def test_an_answer_whose_consumer_dies_is_continued(stack):
    dies = streams(event("one", tokens=1), then_die=True)

    async def first_or_rest(request):
        if "kv_transfer_params" in await request.json():
            return web.json_response(FIRST_REPLY)
        return await streams(event(" two", tokens=1), event(finish="stop", tokens=1), DONE)(request)

    producer, _, router = await scripts(stack, first_or_rest, dies)
    _, body = await router.post(chat("Why?", stream=True), CHAT)
    assert text_of(chunks_of(body)) == "one two"
    assert "kv_transfer_params" not in producer.bodies[-1]


async def test_a_tools_input_is_not_taken_for_usage(stack):
    def reply(**usage):
        content = [{"type": "tool_use", "input": {"input_tokens": 7}}]
        return {"type": "message", "stop_reason": "tool_use", "content": content, "usage": usage}

    first = reply(input_tokens=90, cache_read_input_tokens=10, output_tokens=1) | {
        "kv_transfer_params": PARAMS
    }
    second = reply(input_tokens=0, cache_read_input_tokens=100, output_tokens=5)
    _, _, router = await scripts(stack, answers(first), answers(second))
    _, body = await router.post(chat("Why?", max_tokens=9), "/v1/messages")
    assert json.loads(body) == reply(input_tokens=90, cache_read_input_tokens=10, output_tokens=5)


async def test_a_router_that_follows_hands_off_through_its_leader(stack):
    producer, consumer = await stack.sim(8, hands_off=True), await stack.sim(8, hands_off=True)
    leader, follower = routers = [await route(stack, producer, consumer, peer=0) for _ in range(2)]
    for router in routers:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)
    await until(lambda: follower.parts.mesh.follower.leader)
    stream = await follower.hold()
    await stream.content.readany()
    assert [replica.pool for replica in leader.parts.scheduler.running.values()] == ["decode"]
    assert consumer.engine.connector.transfers == 1
    stream.close()
    await until(lambda: leader.idle and follower.idle and holds_nothing(producer, consumer))


async def test_a_simulated_consumer_shows_when_it_is_given_freed_blocks(stack):
    """The chaos run counts on this to see an answer from freed or foreign KV."""
    producer, consumer, _ = await sims(stack)

    async def post(worker, params):
        async with aiohttp.request(
            "POST", worker.url + CHAT, json=chat(PROMPT, kv_transfer_params=params)
        ) as reply:
            return await reply.json()

    params = (await post(producer, {"do_remote_decode": True}))["kv_transfer_params"]
    of_a_producer_that_has_gone = params | {"remote_engine_id": "earlier"}
    replies = [await post(consumer, each) for each in (params, params, of_a_producer_that_has_gone)]
    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert ["freed" in text for text in texts] == [False, True, False]
