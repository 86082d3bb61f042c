import json
import math

import corpus
import numpy as np
import pytest
from commands import tailcut
from scipy.stats import kendalltau

from tailcut.core.files.spec import parse_spec
from tailcut.router.schedule.place.rivals import RIVALS
from tailcut.tools.simulator import sources, workload
from tailcut.tools.simulator.engines import Batching
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic.arrivals import poisson
from tailcut.workers.sim.profile import profile_of


def simulated(lengths, arrivals, slots=1, batching=None, prompt=10, sim=None, **router):
    engine = {"slots": slots, "sim": {"tokensPerSecond": 100} if sim is None else sim}
    spec = parse_spec({"model": "m", "engine": engine, "router": router})
    requests = [workload.Request(int(p), *[int(n)] * 3, [], []) for p, n in np.broadcast(prompt, lengths)]
    return Simulation(spec, [0, 0, 1], batching).run(requests, np.array(arrivals, float))


@pytest.mark.slow
def test_one_slot_waits_as_long_as_queueing_theory_says():
    run = simulated([100] * 20_000, poisson(20_000, 0.7, 0, bursts=False))
    assert run.queue_wait.mean() == pytest.approx(0.7 / (2 * (1 - 0.7)), rel=0.08)


def test_a_static_batch_waits_to_fill_and_ends_together():
    run = simulated([10, 100, 10], [0, 1, 9], slots=2, batching=Batching("static"))
    assert run.total[:2] == pytest.approx([2, 1])
    assert run.more["padding_waste"] == pytest.approx(90 / 210, abs=1e-3)


def test_a_dynamic_batch_waits_only_for_its_window_and_grouping_removes_padding():
    lengths, arrivals = [10, 900, 10, 900, 1], [0, 0, 0, 0, 99]
    assert simulated([10, 1], [0, 9], 2, Batching("dynamic", window_s=0.3)).total[0] == pytest.approx(0.4)
    plain, grouped = (
        simulated(lengths, arrivals, 2, Batching("dynamic", by_length=b)) for b in (False, True)
    )
    assert (plain.more["padding_waste"] > 0.4, grouped.more["padding_waste"]) == (True, 0)


def test_a_whole_prefill_stalls_running_answers_for_longer_than_a_chunked_one():
    def longest_gap(chunked):
        return simulated([500, 1], [0, 1], 2, Batching(chunked_prefill=chunked), [10, 20_000], {}).gaps.max()

    assert longest_gap(False) > 0.45 > 0.07 > longest_gap(True)


def test_a_refused_request_counts_as_endlessly_slow():
    assert simulated([100] * 3, [0, 0, 0], maxQueue=1).total.tolist() == pytest.approx([1, 2, math.inf])


def test_a_prompt_that_fits_no_pools_context_fails_as_it_would_on_an_engine():
    pools = [{"name": "short", "upToTokens": 64}, {"name": "long", "engine": {"contextLength": 2000}}]
    spec = parse_spec({"model": "m", "engine": {"contextLength": 1000}, "pools": pools})
    requests = [workload.Request(prompt, 10, 10, 10, [], []) for prompt in (500, 1500, 2500)]
    run = Simulation(spec, [1, 1]).run(requests, np.zeros(3))
    assert np.isfinite(run.total).tolist() == [True, True, False]
    assert run.more["over_context_length"] == 1


def test_the_rate_that_is_simulated_is_the_rate_that_was_read(tmp_path):
    rows = ({"timestamp": n, "input_length": 9, "output_length": 5} for n in (0, 1, 2))
    done = tailcut("simulate", corpus.write(tmp_path / "trace", rows), "--json")
    assert "over 2 s, 1 a second" in done.stderr
    assert "; 1.0 requests a second;" in json.loads(done.stdout)["method"]


def test_bursts_double_the_rate_and_keep_the_mean():
    times = poisson(100_000, 50, 0, bursts=True)
    assert len(times) / times[-1] == pytest.approx(50, rel=0.02)
    assert np.mean(times % 12 >= 10) == pytest.approx(4 / 14, rel=0.03)


def test_a_trace_gets_modelled_predictions_and_says_so(tmp_path):
    lengths = np.random.default_rng(0).lognormal(5, 1, 4000).astype(int) + 1
    rows = ({"timestamp": n, "input_length": 9, "output_length": int(k)} for n, k in enumerate(lengths))
    source = sources.opened(corpus.write(tmp_path / "trace", rows))
    assert "modelled at Kendall tau 0.3" in source.predictions
    assert kendalltau([r.predicted for r in source.requests], lengths).statistic == pytest.approx(
        0.3, abs=0.03
    )
    assert np.mean(lengths <= [r.p90 for r in source.requests]) == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
def test_the_command_shows_short_requests_gaining_and_repeats_itself(tmp_path):
    flags = "simulate", "--requests", 2000, "--slots", 8, "--json"
    result = tailcut(*flags, "--plot", tmp_path / "p.png").stdout
    assert result == tailcut(*flags).stdout
    ours, theirs = json.loads(result)["runs"].values()
    assert ours["short"]["total"]["p99"] < 0.3 * theirs["short"]["total"]["p99"]
    assert ours["on_time"] > theirs["on_time"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert tailcut("simulate", "--requests", 50).stdout.startswith("Simulated")


def session(*turns):
    requests = [
        {"in": tokens, "out": 100, "think_time": think_s, "hash_runs": [[1, tokens // 64]]}
        for tokens, think_s in turns
    ]
    return {"block_size": 64, "requests": requests}


def test_a_turn_starts_when_the_last_has_ended_and_been_thought_about_and_finds_only_its_own_cache(tmp_path):
    file = corpus.write(tmp_path / "sessions", [session((64_000, 0), (65_000, 7))] * 2 + [{"requests": [{}]}])
    source = sources.opened(file)
    spec = parse_spec({"model": "m"})
    run = Simulation(spec, [0, 0, 2]).run(source.stream(None, 0), np.array([0, 0, 1, 1.0]))
    assert run.arrival[[1, 3]] == pytest.approx((run.arrival + run.total + 7)[[0, 2]])
    assert run.more["prefix_hit_rate"] == pytest.approx(64 / 129, abs=0.005)
    assert [line for line, _ in source.report.problems] == [3]


def test_mixed_traces_cover_one_span_and_share_no_prefix(tmp_path):
    def trace(name, step_ms):
        row = {"input_length": 1024, "output_length": 5, "hash_ids": [1, 2]}
        return corpus.write(tmp_path / name, [row | {"timestamp": n * step_ms} for n in range(3)])

    files = trace("slow", 50_000), trace("quick", 1000)
    mix = sources.mixed([sources.opened(file) for file in files], 0)
    assert mix.times.tolist() == [0, 0, 50, 50, 100, 100]
    assert len({request.blocks[0] for request in mix.requests}) == 2
    said = json.loads(tailcut("simulate", *files, "--policy", "lmetric", "--json").stdout)
    assert said["runs"]["lmetric"]["requests"] == 6


def long_tailed(count):
    """Prompts and answers that each range over two orders of magnitude."""
    rng = np.random.default_rng(0)
    sizes = zip(rng.lognormal(8.5, 1.2, count).clip(0, 1e5), rng.lognormal(5, 1, count), strict=True)
    requests = [workload.Request(int(prompt) + 1, int(output) + 1, 0, 0, [], []) for prompt, output in sizes]
    return workload.with_errors(requests, 0.4, 0)


@pytest.mark.slow
def test_on_engines_of_real_size_far_fewer_requests_are_late_than_under_any_rival():
    requests, late = long_tailed(1500), {}
    for policy in ("tailcut", *RIVALS):
        spec = parse_spec({"model": "m", "router": {"policy": policy}})
        late[policy] = (
            1 - Simulation(spec, [1, 2, 1]).run(requests, poisson(1500, 5.5, 0, bursts=True)).on_time.mean()
        )
    assert late.pop("tailcut") < 0.5 * min(late.values())


@pytest.mark.parametrize("profile", ["h200-70b-fp8", "b200-8b-fp8"])
def test_costs_are_learned_for_each_pool_from_a_profile_that_the_router_is_not_told_of(profile):
    pools = [{"name": "short", "upToTokens": 150}, {"name": "long", "engine": {"sim": {"profile": profile}}}]
    spec = parse_spec({"model": "m", "pools": pools})
    simulation = Simulation(spec, [1, 3])
    simulation.run(long_tailed(700), poisson(700, 2, 0, bursts=False))
    for pool in spec.pools:
        true, learned = profile_of(spec.engine_of(pool)), simulation.scheduler.costs.timings[pool.name]
        assert learned.step_s(4, 30_000) == pytest.approx(true.step_s(4, 0, 30_000), rel=0.2)
        true_s = true.step_s(0, 16_000, 0, 16_000**2 / 2) - true.step_s(0, 0, 0)
        assert learned.prefill_s(16_000) == pytest.approx(true_s, rel=0.2)


def test_narrow_replicas_that_hand_off_to_a_wide_one_finish_long_answers_sooner_unless_the_link_is_slow():
    requests = [workload.Request(3000, *[100 + 60 * (n % 10)] * 3, [], []) for n in range(600)]

    def run(has_roles, link=None):
        pools = [
            {"name": "narrow", "upToTokens": 64, "role": "prefill" if has_roles else None},
            {"name": "wide", "role": "decode" if has_roles else None, "engine": {"tensorParallel": 4}},
        ]
        engine = {"slots": 256, "sim": {"linkGigabytesPerSecond": link}}
        spec = parse_spec({"model": "m", "engine": engine, "pools": pools})
        outcomes = Simulation(spec, [4, 1]).run(requests, np.arange(600) / 40)
        return np.quantile(outcomes.total, 0.95), outcomes.more["moved"]

    (whole_s, _), (split_s, moved), (slow_s, moved_slowly) = run(False), run(True), run(True, link=0.1)
    assert (split_s < 0.8 * whole_s, moved > 400) == (True, True)
    assert (slow_s < 1.15 * whole_s, moved_slowly < 60) == (True, True)
