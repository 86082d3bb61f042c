"""What limits a replica, and how the router's picture of it is corrected."""

import pytest
from fakefleet import MEDIUM, SHORT, Fleet, waits
from stack import ticket_of

from tailcut.router.fleet.engine_metrics import parse_metrics
from tailcut.router.schedule.queue.shares import Shares
from tailcut.router.schedule.replicas.checks import Checks, Report
from tailcut.router.schedule.stats.ledger import Ledger


def test_even_an_overdue_request_is_not_sent_to_a_replica_whose_kv_is_overfull():
    fleet = Fleet(MEDIUM, slots=8, kv_tokens=10_000)
    fleet.ask(100, 12_000)
    overdue = fleet.ask(100)
    fleet.wait(60)
    assert waits(overdue)


def test_under_a_rival_policy_a_request_waits_until_there_is_a_replica():
    assert waits(Fleet(router={"policy": "round-robin"}).ask(5))


def test_a_hold_that_the_engine_never_confirms_fades_and_one_that_it_confirms_returns():
    checks, beliefs = Checks(), []
    for has_queue in (False, False, False, True):
        checks.check_prefill(0.5, has_queue=has_queue)
        beliefs.append(checks.prefill_belief)
    assert beliefs == [1, 0.5, 0.25, 0.375]


@pytest.mark.parametrize(("sequences", "still_held"), [(1, 1), (None, 4)])
def test_the_slots_of_ended_choices_are_freed_with_or_without_the_engines_count(sequences, still_held):
    fleet = Fleet(MEDIUM, slots=8)
    fleet.ask(100, choices=8)
    fleet.scheduler.roster.report("0", Report(sequences=sequences), 1)
    assert fleet.replicas[0].in_flight == still_held


def test_no_flex_work_starts_on_an_engine_that_says_its_kv_is_full():
    fleet = Fleet(MEDIUM, slots=8)
    flex = fleet.scheduler.flex
    booking = flex.submit(ticket_of(home=MEDIUM, flex=True), 0)
    fleet.scheduler.roster.report("0", Report(kv_used=1.0), 0)
    assert not flex.dispatch(0)
    fleet.scheduler.roster.report("0", Report(kv_used=0.0), 1)
    assert list(flex.dispatch(1)) == [booking]


def test_made_up_tenants_are_forgotten_and_a_heavy_one_is_not():
    shares = Shares()
    shares.settle((0, "heavy"), 100)
    for number in range(30_000):
        shares.settle((0, str(number)), 0.001)
    assert len(shares._charged) <= 20_000
    assert shares.charged_s((0, "heavy")) == 100


@pytest.mark.parametrize(("first_token_s", "counted"), [(0.01, 1), (5, 0)])
def test_a_wait_counts_at_the_first_token_only_if_the_engine_cannot_have_added_much(first_token_s, counted):
    fleet, ticket = Fleet(SHORT), ticket_of()
    ledger = Ledger(fleet.config, fleet.scheduler.costs)
    ledger.queued(ticket, 0)
    ledger.started(ticket, 0)
    ledger.prefilled(ticket, first_token_s)
    assert sum(ledger.snapshot(9)[SHORT].queue_wait.values()) == counted


def test_the_time_of_a_token_on_an_idle_replica_is_published_only_once_it_has_been_learned():
    fleet, published = Fleet(MEDIUM), []
    for _ in range(20):
        published.append(fleet.scheduler.demand.snapshot([])[MEDIUM].least_token_s)
        booking = fleet.ask(100)
        fleet.wait(1)
        fleet.end(booking, 100)
    assert not any(published)
    assert fleet.scheduler.demand.snapshot([])[MEDIUM].least_token_s == pytest.approx(0.01, rel=0.1)


def report_of(stated_tokens, blocks, used):
    labels = f'block_size="16",kv_cache_size_tokens="{stated_tokens}",num_gpu_blocks="{blocks}"'
    return parse_metrics(
        f"vllm:cache_config_info{{{labels}}} 1\nvllm:kv_cache_usage_perc {used}".encode()
    ).reports[0]


def test_a_sliding_window_model_is_not_sent_more_than_its_kv_really_holds():
    """Each of its short requests takes six times the room that the stated size suggests."""
    fleet = Fleet(SHORT, slots=256)
    [replica] = fleet.replicas

    def used():
        return 6 * replica.kv_charged / 160_000

    for _ in range(60):
        for _ in range(3):
            fleet.ask(10, prompt_tokens=1000)
        fleet.scheduler.roster.report("0", report_of(160_000, 11_400, min(1, used())), fleet.now)
        fleet.wait(0.1)
    assert 0.8 < used() <= 1.05

    for booking in [*fleet.scheduler.queue, *fleet.scheduler.running]:
        fleet.scheduler.finish(booking, fleet.now, None)
    for _ in range(30):
        fleet.scheduler.roster.report("0", report_of(160_000, 11_400, 0), fleet.now)
    assert fleet.scheduler.pools.kv_tokens[SHORT] == pytest.approx(160_000 / 6, rel=0.1)


@pytest.mark.parametrize(
    ("ranks", "labels", "uneven"),
    [
        (1, 'num_gpu_blocks="1000"', False),
        (1, 'num_gpu_blocks="1140"', True),
        (2, 'num_gpu_blocks="2000"', False),
        (1, 'num_gpu_blocks="125",effective_attention_block_size="128"', False),
    ],
    ids=["ordinary", "sliding windows", "data parallel", "context parallel"],
)
def test_kv_is_uneven_where_its_stated_size_is_not_that_of_its_blocks(ranks, labels, uneven):
    line = f'vllm:cache_config_info{{block_size="16",kv_cache_size_tokens="16000",{labels}}} 1\n'
    report = parse_metrics(ranks * line.encode()).reports[0]
    assert (report.kv_is_uneven, report.kv_tokens) == (uneven, ranks * 16_000)
