"""Behind existingPods and `tailcut route`, the router finds how many requests an engine runs at once."""

import asyncio
import json

import numpy as np
import pytest
from stack import chat
from troubles import document, traffic
from virtualtime import in_virtual_time

from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.replicas.checks import Report
from tailcut.router.schedule.replicas.slots import SlotFinder

ESSAY = chat("Write an essay of 300 words.", stream=True)


def existing(**engine):
    pods = {"matchLabels": {"app": "vllm"}}
    return RouterConfig.of(parse_spec({"model": "m", "existingPods": pods, "engine": engine}))


def test_with_no_setting_requests_come_to_wait_in_the_router_where_short_ones_can_pass():
    async def scenario(stack):
        config = existing()
        router = await stack.router({config.pools[0].name: await stack.sim(4, 200)}, config)
        essays = asyncio.gather(*(router.post(ESSAY) for _ in range(16)))
        await asyncio.sleep(5)
        found = router.parts.overview.stats().replicas[0].slots
        await essays
        await traffic(router, 20, 7, special=lambda: router.post(ESSAY), every=4)
        logged = [json.loads(line)["timings_ms"] for line in router.whole.recorder.log.recent][16:]
        return found, *(np.sum([times[stage] for times in logged]) for stage in ("queue", "engine_queue"))

    found, in_router_ms, in_engine_ms = in_virtual_time(scenario)
    assert found == 4
    assert in_router_ms > 3 * in_engine_ms


def test_a_burst_of_large_prompts_is_not_taken_for_an_engine_of_one_slot():
    async def scenario(stack):
        config, seen = existing(), set()
        router = await stack.router({config.pools[0].name: await stack.sim(256, None)}, config)
        burst = asyncio.gather(*(router.post(document(30_000, 1)) for _ in range(8)))
        while not burst.done():
            await asyncio.sleep(0.5)
            seen.add(router.parts.overview.stats().replicas[0].slots)
        return seen

    assert in_virtual_time(scenario) == {256}


def test_a_setting_is_kept_to():
    assert (existing().pools[0].finds_slots, existing(slots=32).pools[0].finds_slots) == (True, False)


def after(*reports, finder=None):
    """Each report is how many run, how many wait, and the share of KV in use."""
    finder = finder or SlotFinder(256)
    for running, waiting, kv_used in reports:
        report = Report(waiting, kv_used, sequences=running + waiting)
        finder.take_report(report, is_prefilling=False, router_has_a_queue=True)
    return finder


@pytest.mark.parametrize(
    "reports",
    [
        [(20, 5, 0.97)] * 5,
        [(20, 5, 0.3), (17, 9, 0.3), (20, 2, 0.3), (18, 4, 0.3)],
        [(20, 0, 0.3)] * 5,
        [(3, 1, 0.1), (1, 0, 0.1)] * 5,
    ],
    ids=["for KV", "for prefills", "none", "blips"],
)
def test_other_queues_say_nothing_of_slots(reports):
    assert after(*reports).slots == 256


def test_a_number_that_a_pause_suggested_is_tried_again_and_given_up():
    assert after(*[(20, 5, 0.3)] * 3).is_trying_one_more
    finder = after(*[(20, 5, 0.3)] * 99)
    assert (finder.slots, finder.is_trying_one_more) == (20, False)
    assert after(*[(20, 0, 0.3)] * 16, finder=finder).is_trying_one_more
    assert after((21, 0, 0.3), finder=finder).slots == 256


def test_an_engine_that_runs_all_that_was_assumed_is_given_more():
    assert after((256, 0, 0.3)).slots == 512
