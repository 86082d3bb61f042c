"""Each cause is brought about on simulated workers behind a real router, and must be the one that is
named."""

import asyncio
import json
import random
import re

import pytest
from commands import FIXTURES, tailcut
from stack import CHAT, chat
from turns import agents
from virtualtime import in_virtual_time

from tailcut.core.timeline import STAGES
from tailcut.router.explain.diagnosis import Diagnosis, diagnose
from tailcut.router.explain.page import render
from tailcut.tools.timelines import read_timelines
from tailcut.workers.sim.engine import Faults

USUAL = chat("Say 60 tokens.", stream=True)


async def traffic(router, seconds=6, rate=30, special=None, every=40):
    """Poisson arrivals. With `special`, every so many requests it is called instead."""
    rng, count = random.Random(0), 0
    async with asyncio.TaskGroup() as group:
        while (seconds := seconds - (gap := rng.expovariate(rate))) > 0:
            await asyncio.sleep(gap)
            count += 1
            group.create_task(special() if special and count % every == 0 else router.post(USUAL))


async def fleet(stack, slots=32, faults=(None, None), speeds=(200, 200)):
    workers = [
        await stack.sim(slots, speed, faults=fault) for speed, fault in zip(speeds, faults, strict=True)
    ]
    return await stack.router({"medium": workers}, slots=slots, files={"request_log": stack.log})


async def healthy(stack):
    await traffic(await fleet(stack))


async def headroom(stack):
    router = await fleet(stack, slots=6)

    async def burst():
        await asyncio.gather(*(router.post(USUAL) for _ in range(40)))

    await traffic(router, special=burst, every=100)


async def batching_window(stack):
    router = await fleet(stack, faults=[Faults(batch_window_s=0.8)] * 2)
    await traffic(router, 3, 60)
    for _ in range(5):
        await router.post(USUAL)


async def a_slow_link(stack):
    pools = [{"name": role, "role": role} for role in ("prefill", "decode")]
    workers = {
        pool["name"]: await stack.sim(32, 200, hands_off=True, linkGigabytesPerSecond=1) for pool in pools
    }
    always = {"policy": "llm-d-pd", "pdThresholdTokens": 0}
    router = await stack.router(
        workers, slots=32, pools=pools, router=always, files={"request_log": stack.log}
    )
    await traffic(
        router,
        special=lambda: router.post(chat(f"{random.random()} " * 1500 + "Say 60 tokens.", stream=True)),
    )


async def cold_start(stack):
    await traffic(await fleet(stack, faults=[Faults(cold_s=2)] * 2), 7)


async def long_answers(stack):
    router, essay = await fleet(stack), chat("Write a detailed essay of 600 words.", stream=True)
    await traffic(router, special=lambda: router.post(essay))


async def large_prompts(stack):
    router = await stack.router(
        {"short": await stack.sim(32, None), "long": await stack.sim(32, None)},
        slots=32,
        files={"request_log": stack.log},
    )
    for _ in range(3):
        await asyncio.gather(*(router.post(chat("Say 9 tokens.", stream=True)) for _ in range(20)))
        for _ in range(30):
            await router.post(chat("Say 9 tokens.", stream=True))
        await router.post(chat(f"{random.random()} {'word ' * 30_000} Say 9 tokens.", stream=True))


async def periodic_pauses(stack):
    await traffic(await fleet(stack, faults=[Faults(pause_s=0.6, pause_every_s=2)] * 2), 11)


async def one_slow_replica(stack):
    await traffic(await fleet(stack, speeds=(200, 50)))


async def slow_clients(stack):
    router = await fleet(stack)

    async def trickle():
        yield b" "
        await asyncio.sleep(1)
        yield json.dumps(USUAL).encode()

    async def slow():
        async with router.http.post(CHAT, data=trickle()) as reply:
            await reply.read()

    await traffic(router, special=slow, every=20)


async def prefill_stalls(stack):
    worker = await stack.sim(64, None, batch_tokens=65_536)
    router = await stack.router({"medium": worker}, slots=64, files={"request_log": stack.log})
    await traffic(
        router,
        7,
        special=lambda: router.post(chat(f"{random.random()} {'word ' * 30_000} Say 1 token.")),
        every=90,
    )


async def mispredictions(stack):
    workers = {pool: await stack.sim(32, 200) for pool in ("short", "long")}
    router = await stack.router(workers, slots=32, files={"request_log": stack.log})
    fooled = chat("Answer yes or no: is the sky blue?", stream=True, min_tokens=700)
    await traffic(router, special=lambda: router.post(fooled))


async def evictions(stack):
    workers = [await stack.sim(32, None, kvTokens=120_000) for _ in range(2)]
    router = await stack.router({"medium": workers}, slots=32, files={"request_log": stack.log})
    await agents(router, 20, 6, turn_tokens=8000, think_s=20)


SCENARIOS = {
    healthy: None,
    headroom: "headroom",
    batching_window: "batching-window",
    cold_start: "cold-start",
    long_answers: "variable-cost",
    large_prompts: "variable-cost",
    periodic_pauses: "contention",
    one_slow_replica: "contention",
    slow_clients: "network",
    prefill_stalls: "prefill-stall",
    mispredictions: "misprediction",
    evictions: "cache-evicted",
}
SHAPES = {
    healthy: "smooth tail",
    headroom: "smooth tail",
    batching_window: "periodic",  # its lone requests come one after another
    cold_start: "smooth tail",
    long_answers: "tied to size",
    large_prompts: "tied to size",
    periodic_pauses: "periodic",
    one_slow_replica: "two clusters",
    slow_clients: "two clusters",
    prefill_stalls: "smooth tail",
    mispredictions: "tied to size",
    evictions: "smooth tail",
}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_it_names_the_cause(scenario, tmp_path):
    in_virtual_time(scenario, tmp_path / "log")
    timelines, _ = read_timelines(str(tmp_path / "log"))
    diagnosis, _ = diagnose(timelines)
    assert diagnosis.shape, diagnosis.summary
    assert next((cause.id for cause in diagnosis.causes), None) == SCENARIOS[scenario], diagnosis.causes
    assert diagnosis.shape == SHAPES[scenario]
    for times in (timeline.timings_ms for timeline in timelines):
        assert sum(times[stage] or 0 for stage in STAGES) == pytest.approx(times["total"], abs=0.01)


def explained(scenario, tmp_path):
    in_virtual_time(scenario, tmp_path / "log")
    timelines, _ = read_timelines(str(tmp_path / "log"))
    return diagnose(timelines)[0], {timeline.id: timeline for timeline in timelines}


def test_a_long_answer_is_not_a_delayed_one(tmp_path):
    diagnosis, _ = explained(long_answers, tmp_path)
    assert (diagnosis.late, diagnosis.most_delayed) == (0, [])


def test_it_names_whose_prefill_delayed_a_request(tmp_path):
    diagnosis, by_id = explained(prefill_stalls, tmp_path)
    worst = diagnosis.most_delayed[0]
    [culprit] = re.findall(r"the prefill of request (\w+)", " ".join(loss.detail for loss in worst.losses))
    assert by_id[culprit].prompt_tokens > 30_000
    assert worst.unloaded_s == pytest.approx(0.37, rel=0.25)  # 60 steps of 6.1 ms


def test_it_names_the_queue(tmp_path):
    diagnosis, _ = explained(headroom, tmp_path)
    assert diagnosis.most_delayed[0].losses[0].cause == "router-queue"


def test_it_names_a_cache_miss(tmp_path):
    async def evicted(stack):
        worker = await stack.sim(8, None, kvTokens=45_000)
        router = await stack.router({"medium": worker}, slots=8, files={"request_log": stack.log})
        for name in "ABA":
            for _ in range(35):
                await router.post(chat("Say 9 tokens.", stream=True))
            await router.post(chat(f"{name} {'word ' * 33_000} Say 9 tokens.", stream=True))

    diagnosis, by_id = explained(evicted, tmp_path)
    [worst] = diagnosis.most_delayed
    assert (worst.id, worst.losses[0].cause) == ([*by_id][-1], "cache-miss")


def test_it_says_how_much_more_cache_would_have_done(tmp_path):
    """The twenty sessions end with 960,000 tokens, and the two workers have room for 240,000."""
    diagnosis, _ = explained(evictions, tmp_path)
    assert re.match(r"Host memory is the cheapest cure: .* about [345] times", diagnosis.causes[0].change)


def test_the_page_shows_a_logs_words_as_text():
    diagnosis = Diagnosis(0, "", {"<script>": 1})
    assert "&lt;script&gt;" in render("diagnosis.html", diagnosis, None, title="")


def test_with_too_few_requests_it_says_so_and_reads_a_version_1_log(tmp_path):
    result = tailcut("explain", FIXTURES / "request-log-v1.jsonl", "--json", "--html", tmp_path / "page.html")
    said = json.loads(result.stdout)
    assert (said["causes"], said["requests"], said["other_endings"]) == ([], 2, {"invalid_request": 1})
    assert "Too few requests" in said["summary"]
    assert "Too few requests" in (tmp_path / "page.html").read_text()


async def test_it_reads_a_live_router_and_marks_unreported_stages_unknown(stack):
    router = await stack.router({"short": await stack.scripted()})
    for _ in range(100):
        await router.post(USUAL)
    result = await asyncio.to_thread(tailcut, "explain", f"http://127.0.0.1:{router.ports.admin}")
    assert "Of 100 whole answers" in result.stdout
    assert ["prefill", "unknown", "unknown"] in [line.split() for line in result.stdout.splitlines()]


def test_it_names_a_slow_hand_off_and_the_stages_still_add_up(tmp_path):
    diagnosis, by_id = explained(a_slow_link, tmp_path)
    assert diagnosis.most_delayed[0].losses[0].cause == "transfer"
    for times in (timeline.timings_ms for timeline in by_id.values()):
        assert sum(times[stage] or 0 for stage in STAGES) == pytest.approx(times["total"], abs=0.01)
