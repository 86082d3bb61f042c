"""A prompt's size and its prefix keys, on every API."""

import asyncio
import json

import pytest
from scripted import answers, event, streams
from stack import SHORT, chat, until

from tailcut.router.admit.body import admit
from tailcut.router.admit.routes import CHAT, COMPLETIONS, MESSAGES, ROUTES
from tailcut.router.predict.size import Sizes
from tailcut.router.relay.summary import summary_of

EMBEDDINGS, RESPONSES = ROUTES[b"/v1/embeddings"], ROUTES[b"/v1/responses"]
WORDS = "word " * 800
DATA = "A" * 400_000
URL = f"data:image/png;base64,{DATA}"
PICTURE = {"type": "image", "source": {"type": "base64", "data": DATA}}


def prompt_of(route, request):
    return admit(json.dumps(request).encode(), route)[0].prompt


@pytest.mark.parametrize(
    ("route", "body", "tokens", "pictures"),
    [
        (
            MESSAGES,
            chat([{"type": "tool_use", "id": "1", "name": "ls", "input": {"type": "image"}}] * 150),
            750,
            0,
        ),
        (MESSAGES, chat([{"type": "tool_use", "name": "write", "input": {"text": WORDS}}]), 1000, 0),
        (MESSAGES, chat([{"type": "thinking", "thinking": WORDS, "signature": DATA}]), 1000, 0),
        (
            MESSAGES,
            chat([{"type": "redacted_thinking", "data": DATA}, {"type": "text", "text": WORDS}]),
            1000,
            0,
        ),
        (MESSAGES, chat([{"type": "tool_result", "content": [PICTURE, PICTURE]}]), 1540, 2),
        (MESSAGES, chat([{"type": "document", "source": {"type": "text", "data": WORDS}}]), 1000, 0),
        (MESSAGES, chat("Hi", system=[{"type": "text", "text": WORDS}]), 1000, 0),
        (
            RESPONSES,
            {
                "input": [
                    {"type": "function_call_output", "output": [{"type": "input_image", "image_url": URL}]}
                ]
            },
            770,
            1,
        ),
        (
            RESPONSES,
            {"input": [{"type": "reasoning", "summary": [{"text": WORDS}], "encrypted_content": DATA}]},
            1000,
            0,
        ),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f", "arguments": WORDS}]}, 1000, 0),
        (CHAT, chat([{"image_url": URL}, {"type": "refusal", "refusal": WORDS}]), 1770, 1),
        (CHAT, chat("Hi", documents=[{"text": WORDS}]), 1000, 0),
    ],
    ids=range(12),
)
def test_each_kind_of_part_counts_as_its_size(route, body, tokens, pictures):
    prompt = prompt_of(route, body)
    assert prompt.tokens == pytest.approx(tokens, rel=0.05)
    assert prompt.makeup.media == pictures


def test_token_ids_count_exactly():
    assert Sizes().tokens(prompt_of(COMPLETIONS, {"prompt": list(range(5000))})) == 5000


def test_tokens_are_learned_for_each_kind_of_text():
    texts = {"word ": 1.0, "灯塔": 2.6, "x[1]=2;": 7.0}
    sizes = Sizes()
    for count in range(100, 200):
        for text, tokens in texts.items():
            sizes.observe(prompt_of(CHAT, chat(text * count)), round(tokens * count))
    for text, tokens in texts.items():
        assert sizes.tokens(prompt_of(CHAT, chat(text * 1000))) == pytest.approx(1000 * tokens, rel=0.1)


async def test_a_router_learns_sizes_from_its_workers_usage(stack):
    router = await stack.router({"short": await stack.scripted(answers({"usage": {"prompt_tokens": 4000}}))})
    for _ in range(5):
        await router.post(chat(WORDS))
    assert router.parts.overview.sizes.tokens(prompt_of(CHAT, chat(WORDS))) == pytest.approx(4000, rel=0.02)
    assert "\ntailcut_prompt_size_error " in await router.admin("/metrics")


async def test_many_inputs_to_embed_need_only_the_kv_of_the_longest(stack):
    async def script(request):
        if "embed" in request.path:
            return await answers({})(request)
        await streams(event("one"))(request)
        await asyncio.Future()

    worker = await stack.scripted(script)
    worker.metrics = 'vllm:cache_config_info{kv_cache_size_tokens="20000"} 1\n'
    router = await stack.router({"short": worker}, router={"maxDelay": "1h"})
    await until(lambda: router.parts.scheduler.replicas[worker.url].kv_tokens)
    held = await router.hold(SHORT)
    assert (await router.post({"input": [WORDS] * 100}, EMBEDDINGS.path.decode()))[0].status == 200
    held.close()


def shared_tokens(route, one, other):
    return max(
        (tokens for _, tokens in set(prompt_of(route, one).prefix) & set(prompt_of(route, other).prefix)),
        default=0,
    )


def test_a_next_turn_shares_all_but_500_tokens_of_100000_though_its_cache_marks_have_moved():
    def turns(count):
        parts = [
            {"type": "tool_result", "tool_use_id": str(n), "content": f"{n} {WORDS}"} for n in range(count)
        ]
        parts[-1]["cache_control"] = {"type": "ephemeral"}
        billing = {"type": "text", "text": f"x-anthropic-billing-header: {count}"}
        return chat(parts, system=[billing], tools=[{"name": "ls", "cache_control": count}])

    assert shared_tokens(MESSAGES, turns(100), turns(101)) > prompt_of(MESSAGES, turns(100)).tokens - 512


@pytest.mark.parametrize(
    "other", [{"tools": [{"name": "ls"}]}, {"system": "Be brief."}, {"cache_salt": "mine"}]
)
def test_other_tools_system_prompt_or_salt_share_nothing(other):
    assert shared_tokens(MESSAGES, chat(WORDS), chat(WORDS, **other)) == 0


async def test_an_adapter_shares_no_prefix_with_its_model_and_the_log_says_what_was_repeated(stack):
    await (worker := await stack.sim()).load("adapter")
    router = await stack.router({"short": worker})
    for model in ("m", None, "adapter"):
        await router.post(chat(WORDS, model=model, max_tokens=1))
    first, again, adapter = map(json.loads, router.whole.recorder.log.recent)
    assert (first["repeated_tokens"], first["cached_tokens"], adapter["repeated_tokens"]) == (0, 0, 0)
    assert 0 <= again["repeated_tokens"] - again["cached_tokens"] < 64  # the engine caches whole blocks
    assert again["cached_tokens"] > 900


async def test_what_an_engine_says_was_cached_corrects_the_routers_belief(stack):
    usage = {"prompt_tokens": 1000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
    worker = await stack.scripted(answers({"usage": usage}))
    router = await stack.router({"short": worker})
    for _ in range(30):
        await router.post(chat(WORDS))
    assert router.parts.scheduler.replicas[worker.url].cache_belief < 0.1
    assert 'tailcut_costs_error{pool="short"}' in await router.admin("/metrics")


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 80}},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 80}},
        {"input_tokens": 4, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 16},
    ],
)
def test_each_apis_usage_gives_the_same_prompt_and_cached_tokens(usage):
    summary = summary_of([json.dumps({"usage": usage}).encode()])
    assert (summary.prompt_tokens, summary.cached_tokens) == (100, 80)
