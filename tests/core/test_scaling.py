"""The autoscaler on a fake clock: alone, and in the loop with the simulator."""

import random

import msgspec
import numpy as np
import pytest

from tailcut.core.files.spec import parse_spec
from tailcut.core.goal import Goal
from tailcut.core.scaling.autoscaler import Autoscaler, Decision
from tailcut.core.scaling.loop import ScalingLoop
from tailcut.core.scaling.pools import Count
from tailcut.core.scaling.windows import Window, Windows
from tailcut.core.stats import PoolStats, RouterStats, merged, no_times, observe, quantile_s
from tailcut.tools.simulator import workload
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic.arrivals import poisson

SLOTS = 10


def spec_of(minimum=1, most=50, short=None, **fields):
    pools = [
        {"name": "short", "upToTokens": 64, "minReplicas": minimum, "maxReplicas": most} | (short or {}),
        {"name": "long", "maxReplicas": most},
    ]
    engine = {"slots": SLOTS, "sim": {"tokensPerSecond": 50}} | fields.pop("engine", {})
    return parse_spec({"model": "m", "engine": engine, "pools": pools, **fields})


def window(replicas=0.0, wait_s=0.0, peak=None, first_token=None, alone=None, **fields):
    """GPU time is offered, and no slot is seen to be held."""
    made = Window(replicas=replicas, alone={None: alone or {}}, **fields)
    made.times.first_token = first_token or {}
    made.times.requests = round(100 * replicas)
    observe(made.times.queue_wait, wait_s, made.times.requests)
    observe(made.load, peak or replicas, made.times.requests)
    return made


class Loop:
    """Replicas are ready as soon as they are asked for, as far as a pool has `gpus`."""

    def __init__(self, spec, short=1, long=0, gpus=None):
        self.gpus = {"short": 1000, "long": 1000} | (gpus or {})
        self.scaler, self.now, self.reasons = Autoscaler(spec), 0, []
        self.counts = {"short": short, "long": long}

    def run(self, seconds, short=None, long=None, signal=True):
        for _ in range(seconds // 2):
            self.now += 2
            windows = {"short": short or window(), "long": long or window()} if signal else None
            ready = {name: min(count, self.gpus[name]) for name, count in self.counts.items()}
            counts = {
                name: Count(count, ready[name], count - ready[name]) for name, count in self.counts.items()
            }
            self.decisions = self.scaler.decide(self.now, counts, windows)
            self.counts = {name: decision.replicas for name, decision in self.decisions.items()}
            self.reasons += [decision.reason for decision in self.decisions.values() if decision.reason]
        return tuple(self.counts.values())


def test_the_pool_that_waits_is_raised_and_the_reason_is_in_words():
    loop = Loop(spec_of(), long=2)
    assert loop.run(4, window(0.4), window(2.5, wait_s=0.84)) == (1, 3)
    assert loop.reasons[0].startswith("long 2→3: queue-wait p95 8")
    assert loop.reasons[0].endswith("ms over 250 ms")


def test_idle_pools_return_to_their_minimum_but_not_at_once():
    loop = Loop(spec_of(), 3, 5)
    assert (loop.run(280), loop.run(40)) == ((3, 5), (1, 0))


def test_replicas_hold_while_the_signal_is_missing_and_for_a_while_after():
    loop = Loop(spec_of(), 3, 5)
    assert (loop.run(3600, signal=False), loop.run(200)) == ((3, 5), (3, 5))


def test_counts_survive_an_edit():
    loop = Loop(spec_of())
    before = loop.run(60, long=window(6))
    loop.scaler.configure(spec_of(objective={"preset": "chat"}))
    assert loop.run(2, long=window(6)) == before


def test_a_pool_stays_at_zero_while_another_has_room_for_its_requests():
    assert Loop(spec_of()).run(600, window(0.2), window(0.3)) == (1, 0)


@pytest.mark.parametrize("short", [{"model": "small"}, {"engine": {"contextLength": 1000}}])
def test_a_pool_is_woken_for_requests_that_no_other_may_take(short):
    assert Loop(spec_of(short=short)).run(600, window(0.2), window(0.3)) == (1, 1)


def test_the_gpu_budget_goes_where_it_is_needed_and_status_says_that_it_binds():
    loop = Loop(spec_of(scaling={"gpuBudget": 8}), 7, 1)
    short, long = loop.run(200, window(2), window(12, wait_s=5))
    assert (short + long, short <= 2, loop.decisions["long"].limited_by) == (8, True, "gpuBudget 8")


def test_headroom_follows_the_bursts_that_were_measured():
    def replicas(peak):
        loop = Loop(spec_of())
        for _ in range(5):
            loop.run(20, long=window(8, peak=peak))
            loop.run(40, long=window(8))
        return sum(loop.counts.values())

    assert replicas(peak=16) >= 16 > 10 >= replicas(peak=8)


def test_headroom_rises_while_p95_is_over_target_and_decays_while_it_is_not():
    loop = Loop(spec_of())
    loop.run(40, long=window(8, wait_s=0.5))
    raised = loop.decisions["long"].headroom
    loop.run(7200, long=window(8))
    assert raised > 0.25 > 0.15 > loop.decisions["long"].headroom


def test_a_preset_sets_the_objective():
    def headroom(preset):
        loop = Loop(spec_of(objective={"preset": preset}))
        loop.run(40, long=window(8, wait_s=5, first_token={100: 9}))
        return loop.decisions["long"].headroom

    assert headroom("chat") > 0.25 > headroom("batch")


def test_what_a_pool_at_its_maximum_cannot_take_goes_to_one_that_can_serve_it():
    loop = Loop(spec_of(most=1, short={"maxReplicas": 5}))
    assert loop.run(20, long=window(4, wait_s=14)) == (4, 1)
    assert loop.decisions["long"].limited_by == "maxReplicas 1, so its demand goes to short"


def test_so_does_what_a_pool_has_no_gpus_for_and_it_goes_back_when_they_come():
    loop = Loop(spec_of(), gpus={"long": 1})
    short, long = loop.run(60, long=window(4))
    assert (short >= 4, long >= 4, "lack of GPUs" in loop.decisions["long"].limited_by) == (True, True, True)
    assert (loop.run(1800, long=window(4))[0], sum("short" in r[:5] for r in loop.reasons)) == (
        short,
        short - 1,
    )
    loop.gpus["long"] = 1000
    assert loop.run(700, long=window(4))[0] == 1


def test_a_pool_that_cannot_serve_it_is_not_raised():
    too_long = window(4, wait_s=14, fitting={"long": 4})
    assert Loop(spec_of(most=1, short={"maxReplicas": 5})).run(60, long=too_long) == (1, 1)


def test_requests_that_would_miss_on_an_idle_replica_buy_none_and_the_reason_is_given():
    loop, two_seconds = Loop(spec_of(objective={"preset": "chat"})), {}
    observe(two_seconds, 2, 400)
    assert sum(loop.run(1800, long=window(4, first_token=two_seconds, alone=two_seconds))) == 5
    assert "even on idle replicas the time-to-first-token p95" in loop.decisions["long"].unreachable


def test_replicas_that_did_not_help_are_given_back_and_the_reason_is_given():
    loop, totals = Loop(spec_of()), []
    for _ in range(60):
        totals.append(sum(loop.run(10, long=window(4, wait_s=0.5))))
    assert (max(totals) <= 10, totals[-1]) == (True, 5)
    assert "replicas, as it was with" in loop.decisions["long"].unreachable
    loop.run(20, long=window(4))
    assert loop.decisions["long"].unreachable is None


def test_a_roomy_engine_that_is_too_slow_gets_replicas_though_nothing_queues():
    slow = window(2.4)
    slow.times.decode_seconds, slow.times.decode_tokens = 50, 1000
    assert sum(Loop(spec_of()).run(80, long=slow)) == 3
    assert sum(Loop(spec_of(objective={"timePerOutputToken": "30ms"})).run(80, long=slow)) > 3


@pytest.mark.parametrize(("within_s", "is_a_miss"), [(0.1, True), (10, False)])
def test_requests_are_judged_by_their_own_objective_however_few_they_are(within_s, is_a_miss):
    own = msgspec.structs.replace(no_times(), requests=8 if is_a_miss else 400)
    observe(own.queue_wait, 0.2 if is_a_miss else 5, own.requests)
    traffic = window(4, by_goal={Goal("queue_wait", within_s): own})
    traffic.times = traffic.times.plus(own)
    loop = Loop(spec_of())
    loop.run(120, long=traffic)
    assert any(" over " in reason for reason in loop.reasons) == is_a_miss


def test_noise_at_the_threshold_does_not_make_it_flap():
    loop, rng, totals = Loop(spec_of(), 1, 9), random.Random(0), []
    for _ in range(3600):
        demand = rng.gauss(8, 0.8)
        wait_s = rng.gauss(0.2, 0.04) * 0.5 ** (sum(loop.counts.values()) - 10)
        totals.append(sum(loop.run(2, long=window(demand, wait_s))))
    changes = np.diff(totals[900:])
    turns = np.count_nonzero(np.diff(np.sign(changes[changes != 0])))
    assert turns <= 2  # in an hour and a half


def test_the_histograms_of_routers_are_merged_and_a_new_router_is_no_fall_in_demand():
    def report(router, clock_s, waits):
        pool = msgspec.structs.replace(PoolStats.at_start(), slot_seconds=clock_s, queue_wait=waits)
        return RouterStats(router, clock_s, {"p": pool}, [])

    windows = Windows()
    assert windows.advance([report("a", 1, {}), report("b", 1, {})], ["p"]) is None
    merged = windows.advance([report("a", 3, {0: 90}), report("b", 3, {80: 10})], ["p"])["p"]
    assert (merged.slots, quantile_s(merged.times.queue_wait, 0.95)) == (2, pytest.approx(1, rel=0.1))
    assert windows.advance([report("a", 5, {0: 90}), report("c", 5, {})], ["p"]) is None


def test_the_loop_counts_a_removed_pools_demand_for_the_last_and_warns_once_of_missing_gpus():
    loop, warnings = ScalingLoop(spec_of()), []
    counts = {"short": Count(1, 1), "long": Count(2, 0, stuck=2)}
    for now in range(2, 20, 2):
        gone = msgspec.structs.replace(PoolStats.at_start(), slot_seconds=5 * SLOTS * now)
        pools = {"short": PoolStats.at_start(), "gone": gone}
        latest = loop.step(now, counts, [RouterStats("a", now, pools, [])])
        warnings += latest.warnings
    assert latest.decisions["long"].demand == 5
    assert warnings == ["long is held by a lack of GPUs, so its demand goes to short"]


def test_in_recommend_mode_the_loop_decides_and_changes_no_size():
    loop = ScalingLoop(spec_of(minimum=3, scaling={"mode": "recommend"}))
    latest = loop.step(0, {"short": Count(1, 1), "long": Count(0, 0)}, [])
    assert (latest.decisions["short"].replicas, latest.sizes["short"]) == (3, 1)


def simulated(spec, replicas, rates, startup_s):
    """Total replicas every 2 s, and the run. `rates` is the requests a second in each minute."""
    rng = np.random.default_rng(0)
    arrivals = np.concatenate([60 * np.sort(m + rng.random(round(60 * r))) for m, r in enumerate(rates)])
    lengths = rng.integers(300, 700, len(arrivals)).tolist()
    simulation = Simulation(spec, replicas, scaling=Scaling.of(spec, startup_s))
    run = simulation.run([workload.Request(50, n, 500, 700, [], []) for n in lengths], arrivals)
    return [sum(counts) for counts in simulation.fleet.history], run


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 8)])
def test_with_a_five_minute_start_the_count_peaks_little_above_where_it_settles(before, after):
    totals, _ = simulated(spec_of(), [1, before], [before] * 15 + [after] * 45, 300)
    settled = np.median(totals[-600:])
    assert max(totals) <= max(settled + 1, 1.2 * settled)


@pytest.mark.slow
def test_it_learns_the_start_time_and_keeps_ahead_of_a_rising_trend():
    _, run = simulated(spec_of(), [1, 3], np.linspace(2, 10, 45), 240)
    assert np.mean(run.queue_wait[run.arrival > 1200] > 0.25) < 0.05


def test_with_every_pool_at_zero_a_request_waits_and_wakes_one():
    totals, run = simulated(spec_of(minimum=0), [0, 0], [0, 1 / 60], 30)
    assert (totals[0], max(totals)) == (0, 1)
    assert 30 < run.queue_wait[0] < 40


def test_long_prompts_with_short_answers_raise_default_engines_and_let_them_fall():
    spec = parse_spec({"model": "m", "pools": [{"name": "all", "minReplicas": 1, "maxReplicas": 24}]})
    arrivals = np.append(poisson(4000, 10, 0, bursts=False), 1500)
    simulation = Simulation(spec, [1], scaling=Scaling.of(spec, 30))
    run = simulation.run([workload.Request(16_000, 5, 5, 5, [], [])] * len(arrivals), arrivals)
    assert np.mean(run.queue_wait[run.arrival > 180] > 0.25) < 0.05
    assert (5 <= max(simulation.fleet.history)[0] <= 9, simulation.fleet.history[-1]) == (True, (1,))


def test_waiting_inside_an_engine_shows_in_the_p95():
    spec, seen = parse_spec({"model": "m", "router": {"policy": "round-robin"}}), []

    def decide(now, counts, windows):
        seen.extend(window.times.queue_wait for window in (windows or {}).values())
        return {name: Decision(count.replicas, None) for name, count in counts.items()}

    requests = [workload.Request(16_000, 5, 5, 5, [], [])] * 100
    run = Simulation(spec, [0, 0, 1], scaling=Scaling(ScalingLoop(spec, decide), 30)).run(
        requests, np.arange(100) / 10
    )
    assert quantile_s(merged(seen), 0.95) == pytest.approx(np.quantile(run.queue_wait, 0.95), rel=0.2)
    assert quantile_s(merged(seen), 0.95) > 10


def test_a_few_very_long_answers_buy_no_more_replicas_than_they_can_use():
    spec = spec_of(engine={"slots": 1})
    simulation = Simulation(spec, [1, 0], scaling=Scaling.of(spec, 4))
    simulation.run([workload.Request(50, 9000, 9000, 9000, [], [])] * 4, np.full(4, 3.0))
    assert 4 <= max(map(sum, simulation.fleet.history)) <= 8


def test_a_long_scale_down_after_is_kept_to():
    loop = Loop(spec_of(scaling={"scaleDownAfter": "1h"}))
    busy = loop.run(60, long=window(4))
    assert (loop.run(3400), loop.run(400)) == (busy, (1, 0))


def test_a_replica_that_was_woken_stays_for_scale_down_after_however_long_it_took_to_start():
    totals, _ = simulated(spec_of(minimum=0), [0, 0], [0, 1 / 60, *[0] * 10, 1 / 60], 400)
    assert min(totals[totals.index(1) :]) == 1
