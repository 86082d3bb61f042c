import asyncio
import json
import os
import random
import shutil

import corpus
import numpy as np
import psutil
import pytest
from commands import FIXTURES
from stack import SHORT, chat, config_of, is_whole, message, until

from tailcut.core.prompt import read_prompt
from tailcut.router.predict import folder, learner, trainer
from tailcut.router.predict.evaluate import tau
from tailcut.router.predict.example import Example
from tailcut.router.predict.features import extract
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.model import Predictor
from tailcut.router.predict.quality import Quality
from tailcut.router.predict.state import STATE_FILE
from tailcut.router.predict.train import train

BACKWARDS = dict(zip(corpus.KINDS, reversed(corpus.KINDS.values()), strict=True))
"""The stored predictor was trained on the opposite."""


def stored():
    return Predictor.load(FIXTURES / "predictor-v1")


def replay(student, rows, cap=None, caller=""):
    """Each row's predicted median, p90 and true length."""
    seen = []
    for row in rows:
        prediction, true = (
            student.predict(read_prompt(row | {"max_tokens": cap}, chat=True), caller),
            row["output_tokens"],
        )
        student.observe(prediction, min(true, cap or true), uncut=true <= (cap or true))
        seen.append((prediction.tokens, prediction.p90, true))
    return np.array(seen).T


@pytest.mark.parametrize("scale", [0.1, 10])
def test_scale_and_p90_recalibrate_within_200_answers(scale):
    kinds = dict.fromkeys(list(corpus.KINDS)[1:2], 40 * scale)
    median, p90, true = replay(learner.Learner(stored()), corpus.rows(700, kinds=kinds))[:, 200:]
    assert 0.85 <= np.mean(true <= p90) <= 0.97
    assert 0.8 < np.median(median / true) < 1.25


def test_a_capped_answer_is_a_lower_bound_in_calibration_and_in_training():
    student, rows = learner.Learner(stored()), list(corpus.rows(400))
    replay(student, rows, cap=100)
    long = read_prompt(chat("Draft a handbook about bees."), chat=True)
    assert student.predict(long).tokens > 500
    assert Predictor(train(student.sample.examples())).predict(long).tokens > 130


def test_a_new_model_replaces_the_current_one_only_when_it_wins():
    student = learner.Learner(stored())
    replay(student, corpus.rows(200, kinds=BACKWARDS))
    student.challenge(stored())
    replay(student, corpus.rows(300, 1, BACKWARDS))
    assert student.replacements == 0
    student.challenge(Predictor(train(student.to_train_on(), student.predictor.model)))
    median, _, true = replay(student, corpus.rows(300, 2, BACKWARDS))
    assert (
        student.replacements,
        tau(median[:100], true[:100]) < 0.2,
        tau(median[100:], true[100:]) > 0.6,
    ) == (1, True, True)


def test_a_pinned_predictor_learns_nothing():
    student = learner.Learner(stored(), learns=False)
    first, again = (replay(student, corpus.rows(300, kinds=BACKWARDS)) for _ in range(2))
    assert ((first == again).all(), student.to_train_on()) == (True, None)


def test_one_callers_flood_takes_neither_the_sample_nor_anothers_calibration(monkeypatch):
    monkeypatch.setattr(learner, "SAMPLE_SIZE", 200)
    student, asked = learner.Learner(stored()), read_prompt(next(corpus.rows(1)), chat=True)
    replay(student, corpus.rows(90), caller="quiet")
    before = student.predict(asked, "quiet").tokens
    replay(student, corpus.rows(2000, kinds={"Spam": 5000}), caller="flood")
    sources = [example.source for example in student.sample.examples()]
    assert (len(sources), sources.count("quiet"), student.predict(asked, "quiet").tokens) == (200, 90, before)


@pytest.mark.parametrize(
    "signal",
    [
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"response_format": {"type": "json_object"}},
        {"stop": ["\n"]},
        {"tools": [{"type": "function", "function": {"name": "look"}}]},
        {"messages": [{"role": "system", "content": "Be thorough."}, {"role": "user", "content": SHORT}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": SHORT}, {"type": "image_url"}]}]},
        chat("请写一篇关于灯塔的文章"),
    ],
    ids=str,
)
def test_a_signal_beside_the_text_is_learned(signal):
    plain, marked = (read_prompt(chat(SHORT) | extra, chat=True) for extra in ({}, signal))
    rng = random.Random(0)
    examples = [
        Example(extract(p), round(n * rng.uniform(0.8, 1.2))) for p, n in [(plain, 10), (marked, 900)] * 50
    ]
    model = Predictor(train(examples))
    assert (model.predict(plain).tokens < 20, model.predict(marked).tokens > 500) == (True, True)


async def test_a_hint_is_followed_until_it_proves_false(stack):
    router, hint = await stack.three_pools(speed=5000), {"x-tailcut-expected-tokens": "3000"}
    replies = [(await router.post(chat(SHORT), headers=hint))[0] for _ in range(150)]
    first, last = (int(replies[at].headers["x-tailcut-predicted-tokens"]) for at in (0, -1))
    assert (first, replies[0].headers["x-tailcut-pool"], last < 300) == (3000, "long", True)
    assert (await router.post(chat(SHORT), headers={"x-tailcut-expected-tokens": "many"}))[0].status == 400


async def test_a_router_learns_its_traffic_by_itself_and_keeps_that_across_a_restart(stack, tmp_path):
    worker, files = await stack.sim(16, speed=1e6), {"state": tmp_path, "request_log": tmp_path / "log"}
    router = await stack.router({"short": worker}, slots=16, files=files)
    kinds = {"Answer yes or no about": 60, "Write a long essay on": 3}
    worker.engine._lengths.of = lambda prompt: kinds[next(k for k in kinds if prompt.head.startswith(k))]
    rows = corpus.rows(100_000, kinds=kinds)
    while json.loads(await router.admin("/stats"))["predictor"]["model"] != "learned":
        await asyncio.gather(
            *(router.post({"messages": next(rows)["messages"]}) for _ in range(16)), asyncio.sleep(0.05)
        )
    assert "tailcut_predictor_tau" in await router.admin("/metrics")
    router.task.cancel()
    await asyncio.wait([router.task])
    assert b"essay" not in (tmp_path / STATE_FILE).read_bytes() + (tmp_path / "log").read_bytes()
    again = await stack.router({"short": worker}, files=files)
    assert [(await again.grpc.Predict(message(f"{kind} bees."))).tokens > 20 for kind in kinds] == [
        True,
        False,
    ]


async def test_training_has_the_lowest_priority_in_the_routers_own_session():
    """In a session of its own, Linux would give it as much CPU as the router, whatever its priority."""
    rows = corpus.rows(50)
    examples = [Example(extract(read_prompt(r, chat=True)), r["output_tokens"], True, "") for r in rows]
    training = asyncio.create_task(trainer.trained(examples, folder.SHIPPED))

    def started():
        children = psutil.Process().children()
        return [c for c in children if trainer.__name__ in c.cmdline() and os.getpgid(c.pid) == c.pid]

    await until(started)
    assert [(child.nice(), os.getsid(child.pid)) for child in started()] == [(19, os.getsid(0))]
    assert folder.model_of(await training).rows == 50


async def test_a_bad_model_gives_the_fallback_and_a_good_one_swaps_in_under_a_stream(stack, tmp_path):
    router = await stack.router({"short": await stack.sim(speed=100)}, files={"predictor": tmp_path / "p"})

    def stats():
        return router.parts.overview.stats().predictor

    assert (stats().model, "not a usable predictor folder" in stats().problem) == ("shipped", True)
    call = router.grpc.Complete(message("Say 200 tokens."))
    shutil.copytree(FIXTURES / "predictor-v1", tmp_path / "p")
    await until(lambda: (stats().model, stats().problem) == ("given", ""))
    (tmp_path / "p/manifest.json").write_text("{")
    await until(lambda: "last good" in stats().problem)
    assert (
        is_whole((await call).text, 200),
        router.parts.overview.predictor.learner.predictor.model.rows,
    ) == (
        True,
        200,
    )


def test_version_1_state_opens_and_a_damaged_one_is_left_alone(tmp_path):
    live = LivePredictor(config_of(), state=FIXTURES / "state-v1")
    assert (live.stats(0).model, live.stats(0).problem, len(live.learner.sample.examples())) == (
        "learned",
        "",
        30,
    )
    folder.write({STATE_FILE: b"\xc1"}, tmp_path)
    assert "left as it is" in LivePredictor(config_of(), state=tmp_path).stats(0).problem


def test_automatic_bounds_follow_the_lengths_slowly():
    config = config_of(
        pools=[{"name": "a", "upToTokens": "auto"}, {"name": "b", "upToTokens": "auto"}, {"name": "c"}]
    )
    quality, bounds = Quality(config), []
    for tokens in range(1, 401):
        quality.observe(1, 1, tokens)
    for minute in range(1, 120):
        quality.tune_bounds(60 * minute)
        bounds.append([pool.up_to_tokens for pool in config.pools])
    assert (bounds[4], bounds[-1]) == ([70, 465, None], [200, 340, None])
