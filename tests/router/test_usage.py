"""What each tenant is counted for."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families
from scripted import DONE, answers, event, hangs, streams
from stack import CHAT, ENDLESS, SHORT, bearer, chat, chunks_of, config_of, message, until

from tailcut.core.target import DISCOVERED
from tailcut.router.telemetry.scrapers import Scrapers

KEYS = """
keys:
  - {key: secret-of-web, tenant: web}
  - {key: secret-of-jobs, tenant: jobs, serviceTier: flex}
  - {key: secret-of-other, tenant: other, models: [elsewhere]}
  - {key: secret-of-voice, tenant: voice, objective: {firstTokenP95: 1ms}}
"""
TOOL = {"type": "function", "function": {"name": "look"}}


@pytest.fixture
def files(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return {"keys": path}


async def samples(router, metric):
    await until(lambda: not router.whole.recorder.in_progress)
    families = text_string_to_metric_families(await router.admin("/metrics"))
    return [s for family in families for s in family.samples if s.name == f"tailcut_tenant_{metric}_total"]


async def total(router, metric, **labels):
    return sum(s.value for s in await samples(router, metric) if labels.items() <= s.labels.items())


async def tokens(router, tenant="web"):
    return [await total(router, "tokens", tenant=tenant, kind=k) for k in ("prompt", "cached", "output")]


def named(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.dumps({"type": kind, **fields}).encode())


def then_hangs(*pieces):
    async def script(request):
        await streams(*pieces)(request)
        await asyncio.Future()

    return script


async def test_every_series_is_there_at_zero_and_no_caller_adds_one(stack, files):
    router = await stack.router({"short": await stack.sim()}, files=files)
    before = await samples(router, "tokens") + await samples(router, "requests")
    assert {s.value for s in before} == {0}
    assert {(s.labels["tenant"], s.labels["tier"]) for s in before if s.labels["model"] == "m"} == {
        (tenant, tier) for tenant in ("web", "jobs", "voice") for tier in ("standard", "flex")
    }
    for body, key in [
        (chat(SHORT), "web"),
        (chat(SHORT), "jobs"),
        (chat(SHORT, service_tier="default"), "jobs"),
        (chat(SHORT, model="made-up"), "web"),
        (chat(SHORT, model="m"), "other"),
        (chat(SHORT), "nobody"),
        (b"{", "web"),
    ]:
        await router.post(body, headers=bearer(key) | {"x-tailcut-tenant": "invented"})
    after = await samples(router, "tokens") + await samples(router, "requests")
    assert [s.labels for s in after] == [s.labels for s in before]
    assert await total(router, "requests") == 6


async def test_with_no_keys_all_is_counted_for_nobody_and_a_models_name_stays_text(stack):
    name = 'a "b" \\ c'
    router = await stack.router({"short": await stack.sim(model=name)}, config_of(model=DISCOVERED.weights))
    await router.post(chat(SHORT, max_tokens=1), headers={"x-tailcut-tenant": "invented"})
    counted = [s.labels for s in await samples(router, "requests") if s.value]
    assert counted == [{"tenant": "", "model": name, "tier": "standard", "ending": "completed"}]


async def test_both_apis_count_what_the_engine_did_though_no_client_asked_for_usage(stack, files):
    router = await stack.router({"short": await stack.sim()}, files=files)
    text, fields = "A long template. " * 100, {"max_tokens": 7}
    usage = json.loads((await router.post(chat(text, **fields), headers=bearer("web")))[1])["usage"]
    await router.post(chat(text, stream=True, **fields), headers=bearer("web"))
    await router.grpc.Complete(message(text, **fields), metadata=list(bearer("web").items()))
    prompt, cached, output = await tokens(router)
    assert (prompt, output) == (3 * usage["prompt_tokens"], 21)
    assert usage["prompt_tokens"] < cached <= 2 * usage["prompt_tokens"]
    assert await tokens(router, "jobs") == [0, 0, 0]


COHERE = {"billed_units": {"input_tokens": 11.0, "output_tokens": 3.0}}


@pytest.mark.parametrize(
    ("path", "request_", "script", "counted"),
    [
        ("/v1/embeddings", {"input": "a"}, answers({"usage": {"prompt_tokens": 11}}), [11, 0, 0]),
        (
            "/v2/embed",
            {"texts": ["a"]},
            answers({"meta": {"billed_units": {"input_tokens": 11}}}),
            [11, 0, 0],
        ),
        ("/cohere/v2/chat", chat("a"), answers({"usage": COHERE}), [11, 0, 3]),
        (
            "/cohere/v2/chat",
            chat("a", stream=True),
            streams(named("content-delta"), named("message-end", delta={"usage": COHERE}), DONE),
            [11, 0, 3],
        ),
        (
            "/inference/v1/generate",
            {"token_ids": [1] * 11, "stream": True},
            streams(event("a"), event("b"), event("c", "stop"), DONE),
            [11, 0, 3],
        ),
        ("/tokenize", {"prompt": "a"}, answers({"count": 1}), [0, 0, 0]),
        (CHAT, chat("a"), answers({"error": {"message": "no"}}, 400), [0, 0, 0]),
    ],
)
async def test_every_route_counts(stack, files, path, request_, script, counted):
    router = await stack.router({"short": await stack.scripted(script)}, files=files)
    await router.post(request_, path, headers=bearer("web"))
    assert await tokens(router) == counted


ROLE = event("", choice={"delta": {"role": "assistant", "content": ""}})
START = named("message_start", message={"usage": {"input_tokens": 5, "output_tokens": 0}})


@pytest.mark.parametrize(
    ("path", "request_", "pieces"),
    [
        (CHAT, chat("a"), [event("a", tokens=2), event("last", tokens=4)]),
        (CHAT, chat("a", n=2), [*[event("a", tokens=1)] * 3, event("last", tokens=2)]),
        (CHAT, chat("a", tools=[TOOL]), [ROLE, event("a"), event("b") + event("c"), event("last")]),
        ("/v1/messages", chat("a"), [START, *[named("content_block_delta")] * 4, named("last")]),
        ("/v1/responses", {"input": "a"}, [*[named("response.output_text.delta")] * 4, named("last")]),
    ],
    ids=["a running count", "two choices", "chunks", "messages", "responses"],
)
async def test_a_cancelled_stream_counts_as_far_as_it_got(stack, files, path, request_, pieces):
    router = await stack.router({"short": await stack.scripted(then_hangs(*pieces))}, files=files)
    async with router.http.post(path, json=request_ | {"stream": True}, headers=bearer("web")) as reply:
        await reply.content.readuntil(b"last")
    prompt, _, output = await tokens(router)
    assert (prompt > 0, output, await total(router, "requests", ending="cancelled")) == (True, 4, 1)


async def test_an_unstreamed_answer_that_is_given_up_counts_by_its_time_and_a_waiting_one_not_at_all(
    stack, files
):
    router = await stack.router({"short": await stack.scripted(hangs)}, slots=1, files=files)

    def ask(tenant, seconds):
        return router.post(
            chat(ENDLESS, max_tokens=5), headers=bearer(tenant) | {"x-tailcut-timeout": seconds}
        )

    running = asyncio.create_task(ask("web", "0.5"))
    await until(lambda: router.parts.scheduler.running)
    await asyncio.gather(ask("voice", "0.05"), running)
    assert ((await tokens(router))[2], await tokens(router, "voice")) == (5, [0, 0, 0])


async def test_a_cancelled_stream_is_not_billed_for_a_prompt_that_was_cached(stack, files):
    router, text = await stack.router({"short": await stack.sim(speed=100)}, files=files), ENDLESS * 200
    await router.post(chat(text, max_tokens=1), headers=bearer("web"))
    (await router.hold(text, headers=bearer("web"))).close()
    prompt, cached, _ = await tokens(router)
    assert cached > 0.4 * prompt


async def test_a_continued_answer_counts_once(stack, files):
    workers = [await stack.sim(speed=200) for _ in range(2)]
    router = await stack.router({"short": workers}, files=files)
    body = chat(ENDLESS, stream=True, max_tokens=60, stream_options={"include_usage": True})
    asking = asyncio.create_task(router.post(body, headers=bearer("web")))
    await until(lambda: any(worker.generated > 10 for worker in workers))
    await max(workers, key=lambda worker: worker.generated).kill()
    usage = chunks_of((await asking)[1])[-1]["usage"]
    prompt, _, output = await tokens(router)
    assert (prompt, output, await total(router, "requests")) == (usage["prompt_tokens"], 60, 1)


async def test_gpu_time_follows_the_work_and_the_replicas_width_and_has_the_pools_price(stack, files):
    async def used(gpus, max_tokens):
        config = config_of(engine={"slots": 2, "gpus": gpus}, scaling={"gpuPricePerHour": 3.6})
        script = streams(event("a", "stop", tokens=max_tokens), DONE)
        router = await stack.router({"short": await stack.scripted(script)}, config, files=files)
        router.parts.scheduler.costs.observe = lambda *_: None
        await router.post(chat(ENDLESS, stream=True), headers=bearer("web"))
        return await total(router, "gpu_seconds"), await total(router, "cost")

    (short, cost), (long, _), (wide, _) = await used(1, 100), await used(1, 1000), await used(2, 100)
    assert (long / short, wide / short) == (pytest.approx(10, rel=0.02), pytest.approx(2))
    assert cost == pytest.approx(short / 1000)


async def test_each_tenant_is_on_time_by_its_own_objective(stack, files):
    router = await stack.router(
        {"short": await stack.sim(speed=100)}, files=files, objective={"preset": "batch"}
    )
    for tenant in ("web", "voice", "jobs"):
        await router.post(chat(SHORT, stream=True), headers=bearer(tenant))
    await router.post(chat(SHORT, stream=True), headers=bearer("voice") | {"x-llm-d-slo-ttft-ms": "60000"})
    judged = await samples(router, "objective_requests")
    assert sorted((s.labels["tenant"], s.labels["outcome"], s.value) for s in judged if s.value) == [
        ("voice", "late", 1),
        ("voice", "on_time", 1),
        ("web", "on_time", 1),
    ]
    met, missed = router.parts.overview.stats().tenants["voice"]
    assert met / (met + missed) == pytest.approx(0.5, abs=0.01)


def test_a_leaving_router_waits_for_each_regular_scraper_but_not_for_ever():
    scrapers = Scrapers()
    scrapers.note("curl", 0, is_prometheus=False)
    assert not scrapers.any_still_due(changed_at=1, now=2)
    for at in (0, 15):
        scrapers.note("one", at, is_prometheus=True)
        scrapers.note("two", at + 1, is_prometheus=False)
    scrapers.note("one", 30, is_prometheus=True)
    assert [scrapers.any_still_due(changed_at=20, now=now) for now in (30, 60)] == [True, False]
    scrapers.note("two", 31, is_prometheus=False)
    assert not scrapers.any_still_due(changed_at=20, now=31)
