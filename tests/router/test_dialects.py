"""Other engines. The shapes of their replies and metrics are those in their source."""

import socket

import pytest
from aiohttp import web
from lineups import ask
from scripted import answers, event, streams
from stack import SHORT, chat, chunks_of, config_of

from tailcut.router.fleet import dns
from tailcut.router.fleet.engine_metrics import parse_metrics
from tailcut.router.predict.live import LivePredictor
from tailcut.tools.route import configure

REPLY = {"model": "m", "choices": [{"index": 0, "message": {"content": "Yes"}, "finish_reason": "stop"}]}


async def strict(request):
    """As TensorRT-LLM's request models are."""
    body = await request.json()
    if "model" not in body or {"priority", "continue_final_message"} & body.keys():
        return web.json_response({"object": "error", "message": "Extra inputs are not permitted"}, status=400)
    return web.json_response(REPLY)


async def engine(stack, owner, script):
    worker = await stack.scripted(script)
    worker.owner = owner
    return worker


async def test_tensorrt_llm_gets_no_priority_always_a_model_and_keeps_its_short_name_to_itself(stack):
    router = await stack.router({"short": await engine(stack, "tensorrt_llm", strict)}, model="/models/m/")
    assert [(await ask(router, name, priority=3))[:2] for name in (None, "/models/m/")] == [
        (200, "/models/m/")
    ] * 2


async def test_tensorrt_llm_is_not_asked_to_continue_a_chat(stack):
    dies = streams(event("The sky", tokens=2), then_die=True)
    workers = [await engine(stack, "tensorrt_llm", dies) for _ in range(2)]
    _, body = await (await stack.router({"short": workers})).post(chat(SHORT, stream=True))
    assert "cannot be continued" in chunks_of(body)[-1]["error"]["message"]
    assert sum(len(worker.bodies) for worker in workers) == 1


@pytest.mark.parametrize(
    ("owner", "given", "sent"), [("sglang", -2, 2), ("sglang", None, 0), ("vllm", -2, -2)]
)
async def test_sglangs_priorities_run_the_other_way_and_are_never_left_out(stack, owner, given, sent):
    worker = await engine(stack, owner, answers(REPLY))
    await ask(await stack.router({"short": worker}), priority=given)
    assert worker.bodies[0]["priority"] == sent


def test_only_sglangs_live_counter_is_taken_for_progress():
    at_the_end = b'sglang:prompt_tokens_total 7.0\nsglang:generation_tokens_total{model_name="m"} 8.0\n'
    assert parse_metrics(at_the_end).progress == ()
    assert parse_metrics(at_the_end + b'sglang:realtime_tokens_total{mode="decode"} 50.0\n').progress == (
        b"50.0",
    )


def test_a_wait_for_a_grammar_or_an_adapter_is_no_overload():
    by_reason = 'vllm:num_requests_waiting_by_reason{{engine="0",reason="{}"}} {}\n'.format
    text = "vllm:num_requests_running 2.0\nvllm:num_requests_waiting 41.0\n"
    metrics = parse_metrics((text + by_reason("capacity", 1.0) + by_reason("deferred", 40.0)).encode())
    assert (metrics.waiting, metrics.holds, parse_metrics(text.encode()).waiting) == (1, 43, 41)


async def test_a_name_gives_each_pod_once_follows_changes_and_outlasts_a_failed_lookup(monkeypatch):
    found = [["10.0.0.2", "10.0.0.1", "fd00::1"], socket.gaierror("no answer"), ["10.0.0.3"]]

    class Loop:
        async def getaddrinfo(self, host, port, **_):
            if isinstance(answer := found.pop(0), Exception):
                raise answer
            return [
                (socket.AF_INET6 if ":" in each else socket.AF_INET, 0, 0, "", (each, port))
                for each in answer
            ]

    config, resolver = configure(["dns+http://vllm.test:81/v1"], [], 256, {})
    with monkeypatch.context() as patched:
        patched.setattr(dns.asyncio, "get_running_loop", Loop)
        seen = [[address.url for address in await resolver.addresses()] for _ in range(3)]
    assert seen == [["http://10.0.0.1:81", "http://10.0.0.2:81"]] * 2 + [["http://10.0.0.3:81"]]
    assert [pool.name for pool in config.pools] == ["all"]


async def test_without_the_shipped_model_every_answer_is_expected_alike(stack):
    router = await stack.router({"short": await stack.sim()}, predictor={"shipped": False})
    reply, _ = await router.post(chat(SHORT))
    assert reply.headers["x-tailcut-predicted-tokens"] == "200"
    assert LivePredictor(config_of(predictor={"shipped": False})).stats(0).model == "blank"
