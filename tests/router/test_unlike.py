"""Workers that differ must not give a request a worse answer than the best of them would."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from lineups import Hosting, ask, revision
from scripted import answers
from stack import SHORT, chat, chunks_of, is_whole, text_of, until

from tailcut.core.files.spec import parse_spec
from tailcut.core.scaling.pools import Pools
from tailcut.router.fleet.workers import Address

REPLY = {"model": "m", "choices": [{"index": 0, "message": {"content": "Yes"}, "finish_reason": "stop"}]}
HINTED_SHORT = {"x-tailcut-expected-tokens": "5"}
SMALL_FIRST = [{"name": "short", "upToTokens": 64, "engine": {"contextLength": 2048}}, {"name": "long"}]


def prompt(tokens, then=SHORT):
    return "abc " * tokens + then


def underestimating(router, monkeypatch):
    monkeypatch.setattr(router.parts.revision.tickets.sizes, "tokens", lambda _: 10)
    return router


@pytest.mark.parametrize("stream", [False, True])
async def test_a_wrong_prediction_never_shortens_an_answer(stack, stream):
    workers = {"short": await stack.sim(speed=5000, context=2048), "long": await stack.sim(speed=5000)}
    router = await stack.router(workers)
    _, body = await router.post(chat(prompt(1500, "Say 900 tokens."), stream=stream), headers=HINTED_SHORT)
    text = text_of(chunks_of(body)) if stream else json.loads(body)["choices"][0]["message"]["content"]
    assert is_whole(text, 900)
    await until(lambda: router.idle)


async def test_a_small_context_still_takes_what_cannot_be_cut_in_it(stack):
    router = await stack.router({"short": await stack.sim(context=2048), "long": await stack.sim()})
    asked = [{}, {"stream": True, "max_tokens": 50}, {"max_tokens": 2, "truncate_prompt_tokens": -1}]
    replies = [(await router.post(chat(SHORT, **each), headers=HINTED_SHORT))[0] for each in asked]
    assert [reply.headers["x-tailcut-pool"] for reply in replies] == ["short", "short", "long"]


@pytest.mark.parametrize("is_estimate_wrong", [False, True])
async def test_a_long_prompt_finds_the_one_worker_of_a_pool_that_fits(stack, monkeypatch, is_estimate_wrong):
    router = await stack.router({"long": [await stack.sim(8, context=n) for n in (131_072, 4096)]}, slots=8)
    if is_estimate_wrong:
        underestimating(router, monkeypatch)
    replies = await asyncio.gather(*(ask(router, text=f"{n}{prompt(9000)}", max_tokens=3) for n in range(8)))
    assert [status for status, _, _ in replies] == [200] * 8
    [card] = (await (await router.http.get("/v1/models")).json())["data"]
    assert card["max_model_len"] == 131_072
    assert "length is 131072" in (await ask(router, text=prompt(140_000), max_tokens=3))[1]


async def test_workers_that_do_not_say_their_context_are_tried_in_turn(stack):
    too_long = answers({"error": {"message": "the input is longer than the context length"}}, 400)
    workers = [await stack.scripted(script) for script in (too_long, too_long, answers(REPLY))]
    router = await stack.router({"long": workers})
    assert [(await ask(router))[0] for _ in range(4)] == [200] * 4


async def test_a_prompt_waits_for_the_pool_that_fits_it_and_is_that_pools_demand(stack, monkeypatch):
    small, large = await stack.sim(context=2048), await stack.sim()
    router = underestimating(await stack.router({"short": small}, pools=SMALL_FIRST), monkeypatch)
    asking = asyncio.create_task(ask(router, text=prompt(9000), headers=HINTED_SHORT, max_tokens=3))
    await until(lambda: router.parts.overview.stats().pools["long"].offered.backlog_seconds or asking.done())
    router.parts.workers.update([Address(small.url, "short"), Address(large.url, "long")])
    assert (await asking)[0] == 200


async def test_what_a_smaller_models_context_cannot_take_goes_to_the_services_own(stack, monkeypatch):
    pools = [{"name": "short", "upToTokens": 64, "model": "small"}, {"name": "long"}]
    workers = {"short": await stack.sim(context=2048, model="small"), "long": await stack.sim()}
    router = await stack.router(workers, pools=pools)
    assert (await ask(router, text=prompt(9000), headers=HINTED_SHORT, max_tokens=3))[:2] == (200, "m")
    underestimating(router, monkeypatch)
    assert (await ask(router, text=prompt(9000), headers=HINTED_SHORT, max_tokens=3))[:2] == (200, "m")


async def speculating(request):
    if {"min_p", "logit_bias"} & (await request.json()).keys():
        message = (
            "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
        )
        return web.json_response({"error": {"message": message}}, status=400)
    return web.json_response(REPLY)


@pytest.mark.parametrize(("engine", "most_refused"), [({"speculative": {}}, 0), ({}, 1)])
async def test_sampling_that_speculation_refuses_goes_to_another_pool(stack, engine, most_refused):
    workers = {"short": await stack.scripted(speculating), "long": await stack.scripted(answers(REPLY))}
    pools = [{"name": "short", "upToTokens": 64, "engine": engine}, {"name": "long"}]
    router = await stack.router(workers, pools=pools)
    for fields in [{"min_p": 0.1}, {"logit_bias": {"5": 1}}] * 3:
        assert (await ask(router, headers=HINTED_SHORT, **fields))[0] == 200
    assert len(workers["short"].bodies) == most_refused


async def test_a_refusal_that_only_quotes_the_request_marks_no_worker(stack):
    quoting = answers({"error": {"message": "not a number: 'speculative decoding'"}}, 400)
    router = await stack.router({"long": [await stack.scripted(quoting) for _ in range(2)]})
    assert ((await ask(router, min_p=0.1))[0], router.parts.workers.speculating) == (400, [])


@pytest.mark.parametrize(
    "long_engine", [{"contextLength": 8192}, {"contextLength": 99_999, "speculative": {}}]
)
async def test_a_prompt_that_no_worker_can_take_is_refused_after_few_tries(stack, long_engine):
    too_long = answers({"error": {"message": "the input is longer than the context length"}}, 400)
    workers = {pool: await stack.scripted(too_long) for pool in ("short", "long")}
    router = await stack.router(workers, pools=[SMALL_FIRST[0], {"name": "long", "engine": long_engine}])
    async with asyncio.timeout(5):
        assert (await ask(router, text=prompt(20_000), min_p=0.1, max_tokens=3))[0] == 400
    assert sum(len(worker.bodies) for worker in workers.values()) <= 2


async def test_an_uncapped_stream_waits_a_while_for_the_largest_worker_to_come_back(stack):
    small, large = await stack.sim(context=2048), await stack.sim()
    router = await stack.router({"long": [small, large]})
    router.parts.workers.update([Address(small.url, "long")])
    asking = asyncio.create_task(router.post(chat(SHORT, stream=True)))
    await until(lambda: router.waiting)
    router.parts.scheduler.each_second(31, time.monotonic())
    assert (await asking)[0].status == 200


async def test_an_engine_gets_no_requests_while_it_sleeps_and_gives_up_those_it_has(stack, monkeypatch):
    monkeypatch.setattr("tailcut.router.fleet.workers.PROBE_EVERY_S", 0.03)
    awake = 'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {}\n'.format
    sleeper, other = await stack.scripted(lambda _: asyncio.Future()), await stack.scripted(answers(REPLY))
    router = await stack.router({"short": sleeper, "long": other}, router={"stallTimeout": "1m"})
    caught = asyncio.create_task(ask(router, headers=HINTED_SHORT))
    await until(lambda: sleeper.open)
    sleeper.metrics = awake(0.0)
    async with asyncio.timeout(10):
        assert [(await caught)[0], (await ask(router, headers=HINTED_SHORT))[0]] == [200, 200]
    assert (len(sleeper.bodies), router.parts.workers.known[sleeper.url].problem) == (1, "it is asleep")
    sleeper.metrics = awake(1.0)
    await until(lambda: sleeper.url in router.parts.scheduler.replicas)


@pytest.mark.parametrize(
    "engine",
    [
        {"args": ["--max-model-len", "4096"]},
        {"args": ["--max_model_len=4K"], "contextLength": 99_999},
        {"command": ["sglang", "--context-length", "4096"]},
    ],
)
def test_the_autoscaler_knows_a_context_that_is_given_as_a_flag(engine):
    pools = [{"name": "short", "upToTokens": 64, "engine": engine}, {"name": "long"}]
    spec = parse_spec({"model": "m", "engine": {"type": "custom", "command": ["serve"]}, "pools": pools})
    assert (spec.context_of(spec.pools[0]), Pools(spec).alike["long"]) == (4096, ["long"])


async def test_a_request_that_goes_to_another_revision_keeps_its_prefix(stack):
    hosting = Hosting()
    await hosting.line_up(revision("old"), revision("new"), share=1.0)
    await hosting.workers(old=await stack.sim(model="old"))
    await ask(router := await stack.serve(hosting.whole), text=prompt(1000))
    [replica] = router.parts.scheduler.replicas.values()
    assert replica.cache.tokens > 500
