"""Each cause is brought about on simulated workers behind a real router, and must be the one that is
named."""

import asyncio
import functools
import json
import re

import pytest
import troubles
from commands import FIXTURES, tailcut
from msgspec.structs import replace
from stack import chat
from virtualtime import in_virtual_time

from tailcut.core.timeline import STAGES
from tailcut.router.explain.diagnosis import Diagnosis, diagnose
from tailcut.router.explain.page import render
from tailcut.tools.timelines import read_timelines


@pytest.fixture(scope="module")
def log_of(tmp_path_factory):
    @functools.cache
    def timelines(scenario):
        in_virtual_time(scenario, path := tmp_path_factory.mktemp("explain") / "log")
        return read_timelines(str(path))[0]

    return timelines


@pytest.fixture
def explained(log_of):
    return lambda scenario: (diagnose(log_of(scenario))[0], {each.id: each for each in log_of(scenario)})


def causes_in(diagnosis):
    return [cause.id for cause in diagnosis.causes]


@pytest.mark.parametrize(
    ("scenario", "cause", "shape"),
    [
        (troubles.headroom, "headroom", "smooth tail"),
        (troubles.batching_window, "batching-window", "periodic"),  # its lone requests come one after another
        (troubles.cold_start, "cold-start", "smooth tail"),
        (troubles.long_answers, "variable-cost", "tied to size"),
        (troubles.large_prompts, "variable-cost", "tied to size"),
        (troubles.periodic_pauses, "contention", "periodic"),
        (troubles.one_slow_replica, "contention", "two clusters"),
        (troubles.slow_clients, "network", "two clusters"),
        (troubles.prefill_stalls, "prefill-stall", "smooth tail"),
        (troubles.mispredictions, "misprediction", "tied to size"),
        (troubles.evictions, "cache-evicted", "two clusters"),
        (troubles.a_slow_link, "slow-hand-off", "smooth tail"),
        (troubles.one_freeze, "contention", "smooth tail"),
        (troubles.a_burst_at_the_start, "headroom", "smooth tail"),
        (troubles.clients_that_give_up, "headroom", "smooth tail"),
        (troubles.over_its_quota, "quota", "smooth tail"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_names_the_planted_cause_and_no_other(explained, scenario, cause, shape):
    diagnosis, by_id = explained(scenario)
    assert causes_in(diagnosis) in ([cause], [cause, "variable-cost"])
    assert diagnosis.shape == shape
    for times in (timeline.timings_ms for timeline in by_id.values()):
        assert sum(times[stage] or 0 for stage in STAGES) == pytest.approx(times["total"], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        troubles.healthy,
        troubles.mixed_sizes,
        troubles.unstreamed,
        troubles.pools_that_differ,
        troubles.agents_with_room,
    ],
)
def test_where_nothing_is_wrong_it_finds_no_cause_of_delay(explained, scenario):
    diagnosis, _ = explained(scenario)
    assert diagnosis.shape
    assert causes_in(diagnosis) in ([], ["variable-cost"])


@pytest.mark.slow
def test_an_overload_is_not_taken_for_contention(explained):
    causes = causes_in(explained(troubles.overload)[0])
    assert (causes[0], "contention" in causes) == ("headroom", False)


def test_refusals_are_named_even_with_too_few_answers(log_of):
    assert causes_in(diagnose(log_of(troubles.over_its_quota)[-60:])[0]) == ["quota"]


def after_a_wait(timeline, seconds, **changes):
    later = {name: timeline.timings_ms[name] + 1000 * seconds for name in ("queue", "first_token", "total")}
    return replace(timeline, timings_ms=timeline.timings_ms | later, **changes)


def test_one_very_long_wait_is_no_cause_and_several_for_an_adapter_are_a_cold_start(log_of):
    *others, last = log = log_of(troubles.healthy)
    assert causes_in(diagnose([*others, after_a_wait(last, 263, model="sql")])[0]) == []
    waiting = [after_a_wait(each, 263, model="sql") for each in log[-4:]]
    assert causes_in(diagnose([*log[:-4], *waiting])[0]) == ["cold-start"]


def test_a_cause_that_made_more_requests_late_outranks_one_that_cost_more_seconds(log_of):
    log = log_of(troubles.cold_start)
    diagnosis, _ = diagnose([*log[:-3], *(after_a_wait(each, 263) for each in log[-3:])])
    assert [(cause.id, cause.late > 3) for cause in diagnosis.causes] == [
        ("cold-start", True),
        ("headroom", False),
    ]


def test_a_long_answer_is_not_a_delayed_one(explained):
    diagnosis, _ = explained(troubles.long_answers)
    assert (diagnosis.late, diagnosis.most_delayed) == (0, [])


def test_it_names_whose_prefill_delayed_a_request(explained):
    diagnosis, by_id = explained(troubles.prefill_stalls)
    worst = diagnosis.most_delayed[0]
    [culprit] = re.findall(r"the prefill of request (\w+)", " ".join(loss.detail for loss in worst.losses))
    assert by_id[culprit].prompt_tokens > 30_000
    assert worst.unloaded_s == pytest.approx(0.37, rel=0.25)  # 60 steps of 6.1 ms


def test_it_names_the_queue(explained):
    diagnosis, _ = explained(troubles.headroom)
    assert diagnosis.most_delayed[0].losses[0].cause == "router-queue"


def test_it_names_a_cache_miss(explained):
    async def evicted(stack):
        worker = await stack.sim(8, None, kvTokens=45_000)
        router = await stack.router({"medium": worker}, slots=8, files={"request_log": stack.log})
        for name in "ABA":
            for _ in range(35):
                await router.post(chat("Say 9 tokens.", stream=True))
            await router.post(chat(f"{name} {'word ' * 33_000} Say 9 tokens.", stream=True))

    diagnosis, by_id = explained(evicted)
    [worst] = diagnosis.most_delayed
    assert (worst.id, worst.losses[0].cause) == ([*by_id][-1], "cache-miss")


@pytest.mark.slow
def test_it_says_how_much_more_cache_would_have_done(explained):
    """The twenty sessions end with 960,000 tokens, and the two workers have room for 240,000."""
    diagnosis, _ = explained(troubles.evictions)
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
        await router.post(troubles.USUAL)
    result = await asyncio.to_thread(tailcut, "explain", f"http://127.0.0.1:{router.ports.admin}")
    assert "Of 100 whole answers" in result.stdout
    assert ["prefill", "unknown", "unknown"] in [line.split() for line in result.stdout.splitlines()]


def test_it_names_a_slow_hand_off(explained):
    diagnosis, _ = explained(troubles.a_slow_link)
    assert diagnosis.most_delayed[0].losses[0].cause == "transfer"
