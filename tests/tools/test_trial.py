"""`bench` with two servers ends in a verdict that can be believed."""

import random

import numpy as np
import pytest
from stack import chat
from virtualtime import in_virtual_time

from tailcut.core.prompt import read_prompt
from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic import senders
from tailcut.tools.traffic.arrivals import poisson
from tailcut.tools.traffic.differences import differences
from tailcut.tools.traffic.report import Outcomes
from tailcut.tools.traffic.trial import Trial, rounds_of
from tailcut.tools.traffic.verdict import judge


def prompts(*texts):
    return [Row(0, chat(text), read_prompt(chat(text), chat=True), None, None, "") for text in texts]


def run_of(rng, count=600, wait_s=0.4, **more):
    """Requests of three sizes, which wait for longer in some spells than in others."""
    unloaded = np.resize([0.1, 0.5, 3.0], count)
    waits = wait_s * np.repeat(rng.lognormal(0, 0.5, count), 15)[:count] * rng.exponential(1, count)
    nothing = np.zeros(0), np.zeros((0, 3))
    run = Outcomes(np.arange(count) / 10, unloaded, unloaded, waits, waits + 0.05, unloaded + waits, *nothing)
    run.more = {"send_delay_p99_ms": 2, "delayed": np.mean(waits > 0.1)} | more
    return run


def verdict_on(baseline, other):
    return judge(baseline, other, list(differences(baseline, other, rounds_of(baseline.arrival), 60)))


@pytest.mark.parametrize(
    ("baseline", "other", "result", "reason"),
    [
        ({}, {"wait_s": 0.05}, "better", "short: total p95"),
        ({"wait_s": 0.001}, {}, "worse", "short: total p95"),
        ({"wait_s": 0.001}, {"wait_s": 0.002}, "cannot tell", "idle"),
        ({"count": 60}, {"count": 60, "wait_s": 0.01}, "cannot tell", "too few"),
        ({}, {"wait_s": 9, "send_delay_p99_ms": 2000}, "cannot tell", "client fell behind"),
        ({}, {"wait_s": 9, "router_predict_p99_ms": 90}, "cannot tell", "router was short of CPU"),
    ],
)
def test_the_verdict_and_its_reason(baseline, other, result, reason):
    rng = np.random.default_rng(0)
    verdict = verdict_on(run_of(rng, **baseline), run_of(rng, **other))
    assert (verdict.result, reason in verdict.reason) == (result, True)


@pytest.mark.slow
def test_two_equal_servers_are_seldom_told_apart_and_the_intervals_hold_zero():
    rng = np.random.default_rng(1)
    verdicts = [verdict_on(run_of(rng), run_of(rng)) for _ in range(20)]
    assert sum(each.result != "cannot tell" for each in verdicts) <= 2
    intervals = [difference.interval_s for each in verdicts for difference in each.differences]
    assert np.mean([low <= 0 <= high for low, high in intervals]) >= 0.85


def test_one_bad_round_is_no_verdict_and_failures_are():
    rng = np.random.default_rng(2)
    baseline, other = run_of(rng), run_of(np.random.default_rng(2))
    other.total[:150] += 20
    assert verdict_on(baseline, other).result == "cannot tell"
    other.total[:30] = np.inf
    baseline.total[0] = np.inf
    assert verdict_on(baseline, other).result == "worse"


def test_a_server_that_cuts_its_answers_is_not_better_and_equal_runs_are_called_level():
    baseline, other = (run_of(np.random.default_rng(3)) for _ in range(2))
    assert "level" in verdict_on(baseline, other).reason
    other.total, other.output_tokens = other.total / 3, other.output_tokens / 3
    assert "same model" in verdict_on(baseline, other).next_step


def test_both_are_warmed_up_and_then_take_turns_with_the_same_requests_and_caches_of_their_own():
    sent = []

    def sender(name):
        async def send(request, answer):
            sent.append((name, request["messages"][0]["content"], request["cache_salt"]))
            answer.error = "none needed"

        return send

    async def scenario(_):
        trial, times = Trial(prompts(*"stuvwxyz"), 1), np.arange(8) * 5.0
        await trial.warm_up(sends := {name: sender(name) for name in "AB"}, times[:1])
        await trial.measure(sends, times)

    in_virtual_time(scenario)
    assert "".join(name for name, *_ in sent) == "AB" + "AABB" + "BBAA" + "AABB" + "BBAA"
    texts = [[text for each, text, _ in sent if each == name] for name in "AB"]
    assert (texts[0] == texts[1], len({salt for *_, salt in sent})) == (True, 4)


@pytest.mark.slow
def test_it_finds_where_an_engine_queues_and_there_a_router_is_seen_to_speed_up_short_answers():
    rng = random.Random(0)
    kinds = rng.choices(["Answer yes or no.", "Write an essay of 150 words."], [4, 1], k=1000)

    async def scenario(stack):
        worker = await stack.sim(4, 180)
        router = await stack.router({"short": worker}, slots=4)
        trial = Trial(prompts(*(f"{number} {kind}" for number, kind in enumerate(kinds))), 60)
        async with senders.connected(worker.url) as direct, senders.connected(router.url) as routed:
            rate = await trial.rate_that_queues(direct, 3, print)
            times = poisson(1000, rate, 0, bursts=False)
            await trial.warm_up({"router": routed}, times[:50])
            return rate, await trial.measure({"engine": direct, "router": routed}, times)

    rate, runs = in_virtual_time(scenario)
    most_rate = 4 * 180 / runs["engine"].output_tokens.mean()
    assert 0.5 < rate / most_rate < 1.2, most_rate
    verdict = verdict_on(*runs.values())
    assert {each.figure: each.direction for each in verdict.differences}["short: total p95"] == "better"
    assert "short: total p95" in verdict.reason
