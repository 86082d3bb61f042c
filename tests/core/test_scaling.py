"""The autoscaler on a fake clock: alone, and in the loop with the simulator."""

import random

import msgspec
import numpy as np
import pytest

from tailcut.core.files.spec import parse_spec
from tailcut.core.scaling.autoscaler import Autoscaler, Count
from tailcut.core.scaling.windows import Window, Windows
from tailcut.core.stats import PoolStats, RouterStats, observe, quantile_s
from tailcut.tools.simulator import workload
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation

SLOTS = 10


def spec_of(minimum=1, most=50, short=None, **fields):
    pools = [
        {"name": "short", "upToTokens": 64, "minReplicas": minimum, "maxReplicas": most} | (short or {}),
        {"name": "long", "maxReplicas": most},
    ]
    engine = {"slots": SLOTS, "sim": {"tokensPerSecond": 50}} | fields.pop("engine", {})
    return parse_spec({"model": "m", "engine": engine, "pools": pools, **fields})


def window(replicas=0.0, wait_s=0.0, **fields):
    made = Window(slots=replicas * SLOTS, served_slots=replicas * SLOTS, **fields)
    observe(made.queue_wait, wait_s, round(100 * replicas))
    return made


class Loop:
    """Replicas are ready as soon as they are asked for."""

    def __init__(self, spec, short=1, long=0):
        self.scaler, self.now, self.reasons = Autoscaler(spec), 0, []
        self.counts = {"short": short, "long": long}

    def run(self, seconds, short=None, long=None, signal=True):
        for _ in range(seconds // 2):
            self.now += 2
            windows = {"short": short or window(), "long": long or window()} if signal else None
            self.decisions = self.scaler.decide(
                self.now, {k: Count(n, n) for k, n in self.counts.items()}, windows
            )
            self.counts = {name: decision.replicas for name, decision in self.decisions.items()}
            self.reasons += [decision.reason for decision in self.decisions.values() if decision.reason]
        return tuple(self.counts.values())


def test_the_pool_that_waits_is_raised_and_the_reason_is_in_words():
    loop = Loop(spec_of(), long=2)
    assert loop.run(4, window(0.4), window(2, wait_s=0.84)) == (1, 3)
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


def test_headroom_rises_while_p95_is_over_target_and_decays_while_it_is_well_under():
    loop = Loop(spec_of())
    loop.run(300, long=window(8, wait_s=0.5))
    raised = loop.decisions["long"].headroom
    loop.run(7200, long=window(8))
    assert raised > 0.4 > 0.3 > loop.decisions["long"].headroom


def test_a_preset_sets_the_objective():
    def headroom(preset):
        loop = Loop(spec_of(objective={"preset": preset}))
        loop.run(120, long=window(8, wait_s=5, first_token={100: 9}))
        return loop.decisions["long"].headroom

    assert headroom("chat") > 0.25 > headroom("batch")


def test_a_roomy_engine_that_is_too_slow_gets_replicas_though_nothing_queues():
    slow = window(2, decode_seconds=50, decode_tokens=1000)
    assert sum(Loop(spec_of()).run(120, long=slow)) == 3
    assert sum(Loop(spec_of(objective={"timePerOutputToken": "30ms"})).run(120, long=slow)) > 3


def test_noise_at_the_threshold_does_not_make_it_flap():
    loop, rng, totals = Loop(spec_of(), 1, 9), random.Random(0), []
    for _ in range(3600):
        demand = rng.gauss(8, 0.8)
        wait_s = rng.gauss(0.2, 0.04) * 0.5 ** (sum(loop.counts.values()) - 10)
        totals.append(sum(loop.run(2, long=window(demand, wait_s))))
    assert np.count_nonzero(np.diff(totals[900:])) <= 4


def test_the_histograms_of_routers_are_merged_and_a_new_router_is_no_fall_in_demand():
    def report(router, clock_s, waits):
        pool = msgspec.structs.replace(PoolStats.at_start(), slot_seconds=clock_s, queue_wait=waits)
        return RouterStats(router, clock_s, {"p": pool}, [])

    windows = Windows()
    assert windows.advance([report("a", 1, {}), report("b", 1, {})]) is None
    merged = windows.advance([report("a", 3, {0: 90}), report("b", 3, {80: 10})])["p"]
    assert (merged.slots, quantile_s(merged.queue_wait, 0.95)) == (2, pytest.approx(1, rel=0.1))
    assert windows.advance([report("a", 5, {0: 90}), report("c", 5, {})]) is None


def simulated(spec, replicas, rates, startup_s):
    """Total replicas every 2 s, and the run. `rates` is the requests a second in each minute."""
    rng = np.random.default_rng(0)
    arrivals = np.concatenate([60 * np.sort(m + rng.random(round(60 * r))) for m, r in enumerate(rates)])
    lengths = rng.integers(300, 700, len(arrivals)).tolist()
    simulation = Simulation(spec, replicas, scaling=Scaling(Autoscaler(spec).decide, startup_s))
    run = simulation.run([workload.Request(50, n, 500, 700, [], []) for n in lengths], arrivals)
    return [sum(counts) for counts in simulation.fleet.history], run


@pytest.mark.parametrize(("before", "after"), [(2, 4), (6, 12)])
def test_with_a_five_minute_start_the_count_peaks_little_above_where_it_settles(before, after):
    totals, _ = simulated(spec_of(), [1, before], [before] * 15 + [after] * 45, 300)
    settled = np.median(totals[-600:])
    assert max(totals) <= max(settled + 1, 1.2 * settled)


def test_it_learns_the_start_time_and_keeps_ahead_of_a_rising_trend():
    _, run = simulated(spec_of(), [1, 6], np.linspace(5, 25, 50), 240)
    assert np.mean(run.queue_wait[run.arrival > 1200] > 0.25) < 0.05


def test_with_every_pool_at_zero_a_request_waits_and_wakes_one():
    totals, run = simulated(spec_of(minimum=0), [0, 0], [0, 1 / 60], 30)
    assert (totals[0], max(totals)) == (0, 1)
    assert 30 < run.queue_wait[0] < 40
