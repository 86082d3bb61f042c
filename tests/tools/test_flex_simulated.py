"""What flex work gains and costs, with the real scheduler on simulated engines."""

import numpy as np
import pytest

from tailcut.core.files.spec import parse_spec
from tailcut.tools.simulator import setup
from tailcut.tools.simulator.fleet import Scaling
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.workload import Request
from tailcut.tools.traffic.arrivals import poisson

BACKLOG = [Request(2000, 200, 200, 200, [], [])]


def spec_of(percent=20):
    pools = [{"name": "all", "minReplicas": 1, "maxReplicas": 9}]
    router = {"flex": {"maxSlowdownPercent": percent}}
    return parse_spec({"model": "m", "pools": pools, "router": router})


@pytest.mark.parametrize("percent", [10, 40])
def test_the_setting_bounds_how_much_slower_other_answers_are(percent):
    def run(flex):
        simulation = Simulation(spec_of(percent), [1], flex=flex)
        requests = [Request(500, 300, 300, 300, [], [])] * 200
        outcomes = simulation.run(requests, poisson(200, 2, 0, bursts=False))
        return np.quantile(outcomes.total, 0.95), outcomes.more.get("flex_requests")

    (alone_s, _), (beside_s, done) = run([]), run(BACKLOG)
    assert (done > 3 * percent, 1 < beside_s / alone_s <= 1 + percent / 100) == (True, True)


def test_alone_it_fills_the_engines_and_a_question_is_still_answered_at_once():
    simulation = Simulation(spec_of(), [1], flex=BACKLOG)
    run = simulation.run([Request(50, 30, 30, 30, [], [])], np.array([120.0]))
    assert run.more["flex_requests"] / 120 > 0.8 * setup.full_rate(spec_of(), [1], BACKLOG)
    assert run.total[0] < 1


def test_it_buys_no_replica_and_holds_none():
    spec = spec_of()
    spec.scaling.scale_down_after = "20s"
    simulation = Simulation(spec, [3], scaling=Scaling.of(spec, 5), flex=BACKLOG)
    run = simulation.run([Request(50, 30, 30, 30, [], [])], np.array([100.0]))
    assert (max(simulation.fleet.history), simulation.fleet.history[-1]) == ((3,), (1,))
    assert run.more["gpu_hours"] * 3600 < 100 + 2 * 30


def test_a_trickle_that_lives_on_one_cached_prompt_keeps_its_cache_and_leaves_the_other_replicas():
    prefix = [(1, 50_000)]
    requests = [Request(50_020, 5, 5, 5, prefix, prefix)] * 20
    run = Simulation(spec_of(), [3], flex=[Request(20_000, 20, 20, 20, [], [])]).run(
        requests, np.arange(20) * 5.0
    )
    assert run.more["flex_tokens"] > 0.8 * 2 * 95 * 20_000 / 0.55
    assert run.total[5:].max() < 0.3
