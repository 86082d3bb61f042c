"""An agent's turns find their history again: on several workers, on ranks, and in host memory."""

import asyncio
import json
import random
import re

import pytest
from fakefleet import GRANTED, MEDIUM, Fleet
from scripted import answers
from stack import chat, ticket_of
from turns import Ranked, agent, agents, words
from virtualtime import in_virtual_time

from tailcut.router.fleet.engine_metrics import parse_metrics
from tailcut.router.request.headers import session_of
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.place.turns import Turns

SYSTEM = words(random.Random(0), 16_000)


async def four_workers(stack):
    return [await stack.sim(32, None) for _ in range(4)]


async def four_ranks(stack):
    return await stack.exits.enter_async_context(Ranked(await four_workers(stack)).serving())


@pytest.mark.parametrize("turn_tokens", [200, 1500])
@pytest.mark.parametrize("workers", [four_workers, four_ranks])
def test_turns_find_their_own_history_behind_a_long_shared_system_prompt(workers, turn_tokens):
    async def scenario(stack):
        router = await stack.router({"medium": await workers(stack)}, slots=32)
        found = await agents(router, 6, 8, system=SYSTEM, turn_tokens=turn_tokens, think_s=0.1)
        return found, sum(bool(each.cache.tokens) for each in router.parts.scheduler.replicas.values())

    found, replicas_used = in_virtual_time(scenario)
    assert found >= 40
    assert replicas_used > 1


def test_subagents_that_share_one_sessions_name_each_keep_their_own_cache():
    async def scenario(stack):
        router = await stack.router({"medium": await four_workers(stack)}, slots=32)
        found = await agents(router, 6, 8, system=SYSTEM, think_s=0.1, headers={"x-session-id": "all"})
        return found, router.parts.scheduler.sessions

    found, sessions = in_virtual_time(scenario)
    assert (found, sessions.turns["kept"], sessions.live().total()) == (42, 42, 6)


def test_a_turn_pays_extra_only_for_what_another_replica_has_cached():
    fleet, booking = Fleet(MEDIUM), Booking(ticket_of(home=MEDIUM, prompt_tokens=20_000))
    scheduler, [replica] = fleet.scheduler, fleet.replicas
    turns = Turns(scheduler.replicas, scheduler.sessions, None, scheduler.costs)
    prefill_s = scheduler.costs.timings[MEDIUM].prefill_s_of(booking.ticket, 0)
    assert turns.cost_on(replica, booking, prefill_s, is_turn=True) == 0
    booking.cached_tokens = 15_000
    assert turns.cost_on(replica, booking, prefill_s, is_turn=True) > 10 * prefill_s


def test_a_retried_turn_is_still_its_sessions_and_another_tenants_prompt_is_not():
    fleet, prefix = Fleet(MEDIUM, MEDIUM, slots=8), [(1, 1000), (2, 2000)]
    for keys in (prefix[:1], prefix):
        fleet.end(fleet.ask(100, keys[-1][1], prefix=keys), 100)
    retry = fleet.ask(100, 2000, prefix=prefix)
    other = fleet.ask(100, 3000, prefix=[*prefix, (3, 3000)], tenant="other")
    assert (retry.session_on, other.session_on, fleet.scheduler.sessions.live()) == ("0", "", {"0": 1})


async def test_the_log_has_the_rank_except_where_vllm_picks_it(stack):
    worker = await stack.scripted(answers({"usage": {"input_tokens": 5, "output_tokens": 1}}))
    worker.metrics = "".join(f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in (0, 1))
    router = await stack.router({"medium": worker})
    await router.post(chat("Hi"))
    await router.post({"input": "Hi"}, "/v1/responses")
    logged = [json.loads(line)["prefill_rank"] for line in router.whole.recorder.log.recent]
    assert logged == [int(worker.headers[0]["x-data-parallel-rank"]), None]


def value_of(metrics, name, label=""):
    return sum(map(float, re.findall(rf"\ntailcut_{name}\S*{label}\S* (\S+)", metrics)))


@pytest.mark.parametrize("is_declared", [True, False], ids=["in its metrics", "unannounced"])
def test_a_host_cache_is_learned_with_no_setting_and_turns_return_to_it(is_declared, monkeypatch):
    if not is_declared:
        monkeypatch.setattr("tailcut.router.fleet.engine_metrics._has_host_cache", lambda _: False)

    async def scenario(stack):
        workers = [await stack.sim(32, None, kvTokens=40_000, host_cache="60G") for _ in range(2)]
        router = await stack.router({"medium": workers}, slots=32)
        return await agents(router, 12, 6, turn_tokens=4000, think_s=5), await router.admin("/metrics")

    found, metrics = in_virtual_time(scenario)
    assert found >= (57 if is_declared else 52)  # of 60; an unannounced one takes a few turns to find
    assert value_of(metrics, "host_cache_tokens") > 60_000


def test_metrics_count_hits_and_the_turns_that_lost_their_cache():
    async def scenario(stack):
        router = await stack.router({"medium": await stack.sim(32, None, kvTokens=30_000)}, slots=32)
        found = await agents(router, 4, 5, turn_tokens=4000, think_s=5)
        await asyncio.sleep(2)
        return found, await router.admin("/metrics")

    found, metrics = in_virtual_time(scenario)
    assert 0 < found < 16
    assert value_of(metrics, "session_turns_total", "kept") == pytest.approx(found, abs=1)
    assert value_of(metrics, "session_turns_total") == 16
    assert 0 < value_of(metrics, "prompt_tokens_total", "cache") < value_of(metrics, "prompt_tokens_total")
    assert value_of(metrics, "sessions") == 4
    assert value_of(metrics, "host_cache_tokens") < 5000


def test_a_worker_whose_sessions_are_over_is_worth_less_than_one_whose_agent_is_thinking():
    async def scenario(stack):
        router = await stack.router({"medium": await stack.sim(32, None)}, slots=32)

        def worth():
            return router.parts.overview.stats().replicas[0].worth_keeping

        await router.post(chat(SYSTEM))
        seen = [worth()]
        await agent(router, 0, 2)
        seen.append(worth())
        await agent(router, 1, 2, headers={"x-dynamo-session-id": "a", "x-dynamo-session-final": "true"})
        seen.append(worth())
        await asyncio.sleep(310)
        return [*seen, worth()]

    assert in_virtual_time(scenario) == [0, 1, 1, 0]


def test_a_named_session_stays_on_its_replica_though_its_history_was_rewritten():
    fleet = Fleet(MEDIUM, MEDIUM, MEDIUM, slots=8)
    blockers = [fleet.ask(100) for _ in range(2)]
    first = fleet.ask(100, 20_000, session=-5)
    for booking in (*blockers, first):
        fleet.end(booking, 100)
    fleet.wait(30)
    named, unnamed = fleet.ask(100, 20_000, session=-5), fleet.ask(100, 20_000)
    assert GRANTED[named] is GRANTED[first] is not GRANTED[unnamed]


@pytest.mark.parametrize(
    "header", ["x-claude-code-session-id", "session-id", "x-session-affinity", "x-dynamo-session-id"]
)
def test_a_sessions_name_holds_only_within_its_tenant(header):
    headers = {"x-dynamo-parent-session-id": "parent", header: "s1"}
    assert session_of(headers, "web") == session_of({header: "s1"}, "web") != 0
    assert session_of(headers, "web") not in (session_of(headers, "jobs"), session_of({header: "s2"}, "web"))
    assert session_of({header: ""}, "web") == 0
    assert session_of({"x-session-id": "", header: "s1"}, "web") == session_of({header: "s1"}, "web")


def test_each_rank_has_its_own_figures():
    lines = (
        f'vllm:{name}{{engine="{rank}",model_name="m"}} {value}\n'
        for name, values in {"num_requests_running": (3, 0), "kv_cache_usage_perc": (0.5, 0.1)}.items()
        for rank, value in enumerate(values)
    )
    reports = parse_metrics("".join(lines).encode()).reports
    assert [(report.sequences, report.kv_used) for report in reports] == [(3, 0.5), (0, 0.1)]
