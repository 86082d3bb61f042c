"""Pools that differ in hardware, price, spot or role: what the autoscaler buys of each."""

import random

import msgspec
import numpy as np
import pytest

from tailcut.core.files.spec import parse_spec
from tailcut.core.scaling.mix import SPOT_COUNTS_FOR, Demand, Supply, mix
from tailcut.core.scaling.pace import Pace
from tailcut.core.stats import no_times, observe
from tailcut.core.work import Speed, Work
from tailcut.tools.simulator.fleet import Scaling, SpotLoss
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic.arrivals import poisson


def supply(speed=1.0, price=1.0, least=0, most=100, step_s=0.0, **fields):
    """A replica computes `speed` prompt tokens a second."""
    return Supply(Speed(step_s, 0, 0, 1 / speed, 0, 1000, None), price, least, most, **fields)


def bought(tokens, peers, token_s=np.inf, fitting=None, **supplies):
    work = Work(prompt_tokens=tokens, answer_tokens=1e-6)
    demand = Demand(work, work, token_s, peers.split(), fitting or dict.fromkeys(supplies, 1.0))
    return pytest.approx([share.replicas for share in mix([demand], supplies).values()], abs=1e-3)


def test_work_goes_to_the_peer_that_does_it_for_least_and_not_to_the_cheapest_replica():
    assert bought(6, "a b", a=supply(), b=supply(speed=3, price=2.5)) == [0, 2]
    assert bought(6, "a b", a=supply(), b=supply(speed=2, price=2.5)) == [6, 0]


def test_a_trickle_takes_the_cheaper_replica_since_it_pays_for_a_whole_one():
    assert bought(0.3, "a b", a=supply(), b=supply(speed=3, price=2.5)) == [0.3, 0]


def test_minimum_replicas_are_filled_first_since_they_are_paid_for():
    assert bought(6, "a b", a=supply(price=5, least=2), b=supply()) == [2, 4]


def test_what_a_pool_cannot_have_is_passed_on_as_work_and_not_replica_for_replica():
    assert bought(9, "a", a=supply(most=1), b=supply(speed=4)) == [1, 2]
    assert bought(9, "a", a=supply(speed=4, most=1), b=supply()) == [1, 5]


def test_a_pool_is_given_only_the_share_that_it_could_serve():
    assert bought(8, "a", fitting={"a": 1, "b": 0.25}, a=supply(most=1), b=supply()) == [1, 2]


def test_hardware_whose_empty_step_is_over_the_pace_is_the_last_resort_however_cheap():
    slow = supply(price=0.1, step_s=0.03)
    assert bought(4, "a b", token_s=0.02, a=slow, b=supply(step_s=0.01)) == [0, 4]
    assert bought(4, "a b", token_s=0.02, a=slow, b=supply(step_s=0.01, most=3)) == [1, 3]


def test_a_pool_keeps_its_work_until_another_is_clearly_cheaper():
    assert bought(6, "a b", a=supply(price=0.98), b=supply(asked=6)) == [0, 6]
    assert bought(6, "a b", a=supply(price=0.9), b=supply(asked=6)) == [6, 0]


def test_spot_is_bought_with_room_for_losses_and_is_still_asked_for_while_another_stands_in():
    spot = {"price": 0.4, "spot": True}
    whole = 8 / SPOT_COUNTS_FOR
    assert bought(8, "a b", a=supply(**spot), b=supply()) == [whole, 0]
    assert bought(8, "a b", a=supply(**spot, asked=10, stuck=5), b=supply(asked=4)) == [whole, 4]


def test_all_that_stands_in_for_spot_is_asked_for_at_once_also_while_its_first_node_is_still_coming():
    lost = supply(price=0.4, spot=True, asked=10, stuck=10)
    for on_demand in (supply(), supply(asked=1, stuck=1)):
        assert bought(8, "a b", a=lost, b=on_demand) == [8 / SPOT_COUNTS_FOR, 8]


def test_whatever_the_pools_no_limit_is_passed_and_work_is_left_only_where_all_are_full():
    rng = random.Random(0)
    for _ in range(300):
        speeds = {name: rng.uniform(0.3, 5) for name in "abcd"}
        supplies = {n: supply(speeds[n], rng.uniform(0.2, 4), most=rng.randint(1, 6)) for n in speeds}
        work = Work(prompt_tokens=rng.uniform(0.1, 50))
        peers = rng.sample(sorted(speeds), rng.randint(1, 4))
        shares = mix([Demand(work, work, np.inf, peers, dict.fromkeys(speeds, 1.0))], supplies)
        capacity = sum(speeds[name] * supplies[name].most for name in speeds)
        served = sum(speeds[name] * shares[name].replicas for name in speeds)
        assert all(shares[name].replicas <= supplies[name].most + 1e-6 for name in speeds)
        assert served == pytest.approx(min(capacity, work.prompt_tokens))
        assert any(share.leaves_unmet for share in shares.values()) == (capacity < work.prompt_tokens)


def test_a_bound_on_the_p99_becomes_a_time_between_tokens_once_answers_show_their_length():
    objective = parse_spec({"model": "m", "objective": {"totalP99": "12s"}}).objective.goal()
    pace, times = Pace(), msgspec.structs.replace(no_times(), decode_seconds=10, decode_tokens=1000)
    assert pace.token_s(objective) == np.inf
    observe(times.total, 8, times=200)
    pace.learn(times)
    assert pace.token_s(objective) == pytest.approx(0.015, rel=0.1)


def simulated(pools, counts, minutes, spot_loss=None, **fields):
    """`minutes` has the rate, the prompt and the answer of each. Returns the counts by minute and the run."""
    engine = {"sim": {"profile": "h200-70b-fp8"}}
    scaling = {"gpuPricePerHour": 1, "scaleDownAfter": "1m"}
    listed = [{"minReplicas": 0, "maxReplicas": 30} | pool for pool in pools]
    spec = parse_spec({"model": "m", "engine": engine, "scaling": scaling, "pools": listed} | fields)
    requests, arrivals = [], []
    for minute, (rate, prompt, answer) in enumerate(minutes):
        times = poisson(60 * rate, rate, minute, bursts=False)
        arrivals += (60 * (minute + times / times[-1])).tolist()
        requests += [Request(prompt, answer, answer, answer, [], []) for _ in times]
    simulation = Simulation(spec, counts, scaling=Scaling.of(spec, 20, spot_loss))
    run = simulation.run(requests, np.array(arrivals))
    return simulation.fleet.history[29::30], run


@pytest.mark.slow
@pytest.mark.parametrize(("price", "filled"), [(0.3, "wide"), (1.5, "narrow")])
def test_of_two_kinds_of_hardware_it_measures_both_and_keeps_the_one_that_costs_less(price, filled):
    pools = [{"name": "narrow"}, {"name": "wide", "gpuPricePerHour": price, "engine": {"gpus": 2}}]
    history, run = simulated(pools, [4, 0], [(6, 4000, 100)] * 14)
    assert any(wide for _, wide in history)
    assert [pool["name"] for pool, count in zip(pools, history[13], strict=True) if count] == [filled]
    assert np.quantile(run.queue_wait[run.arrival > 120], 0.95) < 0.5


@pytest.mark.slow
def test_prefill_and_decode_pools_each_follow_their_own_kind_of_work():
    pools = [
        {"name": "prefill", "role": "prefill", "minReplicas": 1},
        {"name": "decode", "role": "decode", "minReplicas": 1, "engine": {"gpus": 2}},
    ]
    minutes = [(5, 6000, 1)] * 6 + [(10, 50, 1500)] * 12
    history, _ = simulated(pools, [6, 1], minutes, objective={"timePerOutputToken": "20ms"})
    (prefill_before, decode_before), (prefill_after, decode_after) = history[5], history[17]
    assert (prefill_before >= 4, decode_before) == (True, 1)
    assert (prefill_after, decode_after >= 3) == (1, True)


@pytest.mark.slow
def test_when_spot_is_taken_no_answer_is_lost_another_pool_stands_in_and_then_leaves_again():
    pools = [{"name": "spot", "spot": True, "gpuPricePerHour": 0.4}, {"name": "on-demand"}]
    loss = SpotLoss(0.7, away_s=240, notice_s=2, every_s=1200)
    history, run = simulated(pools, [5, 0], [(4, 5000, 300)] * 22, loss)
    on_demand = [count for _, count in history]
    assert (on_demand[8], on_demand[12] >= 2, on_demand[21]) == (0, True, 0)
    assert (np.isfinite(run.total).all(), run.more["continued"] > 0) == (True, True)
