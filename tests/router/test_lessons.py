"""What one router has learned reaches the others, and outlives it."""

import dataclasses

import pytest
from lineups import Hosting, revision
from stack import LONG, chat, until

from tailcut.core.prompt import read_prompt
from tailcut.router.peers import lessons
from tailcut.router.predict import folder
from tailcut.router.predict.live import _Trained
from tailcut.router.predict.model import Predictor
from tailcut.router.schedule.costs.timing import PRIOR

PROMPT = read_prompt(chat(LONG), chat=True)


@pytest.fixture(autouse=True)
def lessons_at_every_upkeep(monkeypatch):
    monkeypatch.setattr(lessons, "_EVERY_S", 0)


def join(*routers):
    for router in routers:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)


def predictor(router):
    return router.whole.hosted[0].predictor


def predicted(router):
    return predictor(router).learner.predict(PROMPT, "127.0.0.1").tokens


async def answer_briefly(router, count):
    for _ in range(count):
        await router.post(chat("Say 6 tokens.", stream=True))
    for _ in range(100):
        prediction = predictor(router).learner.predict(PROMPT, "127.0.0.1")
        predictor(router).observe(prediction, 20, finished=True, capped=False)


async def test_a_new_router_starts_from_what_the_others_know_and_keeps_it_as_the_leader(stack):
    worker = await stack.sim()
    old, new = [await stack.router({"short": worker}, peer=0) for _ in range(2)]
    unlearned = predicted(new)
    await answer_briefly(old, 25)
    join(old, new)
    await until(lambda: len(predictor(new).learner.sample) >= 125)
    old.task.cancel()
    await until(lambda: new.parts.mesh.follower.leader is None)
    assert predicted(new) == predicted(old) < unlearned / 5
    costs = new.parts.scheduler.costs
    assert (costs.is_sure, costs.timings) == (True, old.parts.scheduler.costs.timings)
    assert costs.timings["short"] != PRIOR


async def test_the_leader_learns_lengths_from_a_follower_and_the_follower_costs_from_the_leader(stack):
    worker = await stack.sim()
    leader, follower = [await stack.router({"short": worker}, peer=0) for _ in range(2)]
    join(leader, follower)
    await until(lambda: follower.parts.mesh.follower.leader and len(leader.parts.mesh.reached) == 2)
    await answer_briefly(follower, 5)
    await until(
        lambda: predicted(leader) == predicted(follower) and follower.parts.scheduler.costs.answers == 5
    )


@pytest.mark.parametrize("shipped", [True, False])
async def test_a_later_model_reaches_only_the_routers_that_build_on_the_same_one(stack, shipped):
    worker = await stack.sim()
    winner = await stack.router({"short": worker}, peer=0)
    other = await stack.router({"short": worker}, peer=0, predictor={"shipped": shipped})
    model = dataclasses.replace(folder.load(folder.BLANK), rows=12345)
    live = predictor(winner)
    live.learner.predictor = Predictor(model)
    live._learned = {live.learner.predictor: _Trained((3, "a"), folder.files_of(model))}
    await answer_briefly(winner, 0)
    join(winner, other)
    await until(lambda: len(predictor(other).learner.sample) >= 100)
    assert (predictor(other).generation == (3, "a"), predicted(other) == predicted(winner)) == (
        shipped,
        shipped,
    )


async def test_learned_costs_outlive_a_change_of_settings(stack):
    hosting = Hosting()
    await hosting.line_up(revision("m"))
    await hosting.workers(m=await stack.sim())
    router = await stack.serve(hosting.whole)
    await router.post(chat("Say 60 tokens.", stream=True))
    before = router.parts
    await hosting.line_up(revision("m", objective={"preset": "chat"}))
    assert router.parts is not before
    assert (
        router.parts.scheduler.costs.timings
        == before.scheduler.costs.timings
        != dict.fromkeys(before.scheduler.costs.timings, PRIOR)
    )
