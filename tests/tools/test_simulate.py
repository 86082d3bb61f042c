import json
import math

import corpus
import numpy as np
import pytest
from commands import tailcut
from scipy.stats import kendalltau

from tailcut.core.files.spec import parse_spec
from tailcut.tools.simulator import sources, workload
from tailcut.tools.simulator.engines import Batching
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic.arrivals import poisson


def simulated(lengths, arrivals, slots=1, batching=None, prompt=10, sim=None, **router):
    engine = {"slots": slots, "sim": {"tokensPerSecond": 100} if sim is None else sim}
    spec = parse_spec({"model": "m", "engine": engine, "router": router})
    requests = [workload.Request(int(p), *[int(n)] * 3, [], []) for p, n in np.broadcast(prompt, lengths)]
    return Simulation(spec, [0, 0, 1], batching).run(requests, np.array(arrivals, float))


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

    assert longest_gap(False) > 0.5 > 0.07 > longest_gap(True)


def test_a_refused_request_counts_as_endlessly_slow():
    assert simulated([100] * 3, [0, 0, 0], maxQueue=1).total.tolist() == pytest.approx([1, 2, math.inf])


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


def test_the_command_shows_short_requests_gaining_and_repeats_itself(tmp_path):
    flags = "simulate", "--requests", 2000, "--slots", 8, "--json"
    result = tailcut(*flags, "--plot", tmp_path / "p.png").stdout
    assert result == tailcut(*flags).stdout
    ours, theirs = json.loads(result)["runs"].values()
    assert ours["short"]["total"]["p99"] < 0.3 * theirs["short"]["total"]["p99"]
    assert ours["on_time"] > theirs["on_time"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert tailcut("simulate", "--requests", 50).stdout.startswith("Simulated")
