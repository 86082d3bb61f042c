import json
import random
import re

import corpus
import numpy as np
import pytest
from commands import tailcut

from tailcut.core.files.spec import load_spec
from tailcut.core.stats import in_words
from tailcut.tools.plan.traffic import Traffic
from tailcut.tools.simulator.workload import Request

FLAGS = "--model", "meta-llama/Llama-3.1-8B-Instruct", "--gpu", "H100=2.50"


def trace(path, lengths, rate, count, prompt=300, seed=0):
    rng, at = random.Random(seed), 0
    rows = (
        f"{(at := at + rng.expovariate(rate)):.3f};{prompt};{rng.choice(lengths)}\r\n" for _ in range(count)
    )
    path.write_text(
        "\ufeffTime (s);Input Tokens;Output Tokens\r\n" + "".join(rows) + "soon;1;1\r\n", newline=""
    )
    return path


def simulated(traffic, spec):
    said = json.loads(tailcut("simulate", traffic, "-f", spec, "--policy", "tailcut", "--json").stdout)
    return said["method"], said["runs"]["tailcut"]["all"]


@pytest.mark.slow
def test_simulate_agrees_with_the_service_that_it_prints_also_on_other_traffic_of_the_kind(tmp_path):
    traffic, spec = trace(tmp_path / "t.csv", [5, 40, 400], 12, 500, prompt=3000), tmp_path / "s.yaml"
    flags = "--model", "Qwen/Qwen3-32B", "--gpu", "h200=3", "--gpu", "h100=99", "--objective", "chat"
    result = tailcut("plan", traffic, *flags)
    spec.write_text(result.stdout)
    method, figures = simulated(traffic, spec)
    assert (load_spec(spec).scaling.gpu_price_per_hour, "line 502" in result.stderr) == (3, True)
    assert re.search(r"Qwen3-32B on \w+ H200", method)
    [row] = re.findall(r"# this  .*", result.stdout)
    assert f"{in_words(figures['first_token']['p95'])} (met)" in row
    assert ("best rival" in result.stdout, "not checked on a GPU" in result.stdout.replace("\n#", "")) == (
        True,
    ) * 2
    other = trace(tmp_path / "u.csv", [5, 40, 400], 12, 500, prompt=3000, seed=1)
    assert simulated(other, spec)[1]["first_token"]["p95"] <= 1


def test_where_no_fleet_meets_the_objective_it_prints_no_service_and_says_why(tmp_path):
    traffic = trace(tmp_path / "t.csv", [5], 1, 100, prompt=30_000)
    result = tailcut(
        "plan", traffic, "--model", "Qwen/Qwen3-32B", "--gpu", "l40s=1", "--objective", "chat", "--json"
    )
    said = json.loads(result.stdout)
    assert (result.returncode, said["service"], said["fixed"]["meets_objective"]) == (1, None, False)
    assert "the first-token p95 reaches" in result.stderr


@pytest.mark.slow
def test_a_request_log_gives_it_the_timing_that_was_measured_there(tmp_path):
    rng = random.Random(0)

    def answer(number):
        prompt, output = rng.randrange(100, 1500), rng.randrange(10, 200)
        first_ms = 2 * 30 + 0.2 * prompt
        times = {"first_token": first_ms, "total": first_ms + 30 * (output - 1)}
        sizes = {"prompt_tokens": prompt, "output_tokens": output}
        return {"timestamp": 1.7e9 + 10 * number, "ending": "completed", "timings_ms": times, **sizes}

    log = corpus.write(tmp_path / "log.jsonl", map(answer, range(300)))
    said = json.loads(tailcut("plan", log, *FLAGS, "--rate", 1, "--json").stdout)
    timing = said["service"]["spec"]["engine"]["sim"]["timing"]
    assert (timing["stepMs"], timing["prefillMs"]) == pytest.approx((30, 0.2), rel=0.25)
    assert ("measured in this log" in said["trust"], said["fixed"]["p50_s"] > 2.5) == (True, True)


@pytest.mark.slow
def test_a_model_that_is_too_large_for_two_gpus_gets_as_many_as_hold_it(tmp_path):
    flags = "--model", "Qwen/Qwen3-235B-A22B", "--gpu", "h100=2.5", "--timing", "bandwidth", "--json"
    traffic = trace(tmp_path / "t.csv", [50], 1, 60)
    plain, quantized = (
        json.loads(tailcut("plan", traffic, *flags, *more).stdout) for more in ([], ["--quantize"])
    )
    assert (plain["service"]["spec"]["engine"]["gpus"], plain["fixed"]["cost_per_hour"]) == (8, 20)
    assert "on 8 H100s" in plain["method"]
    engine = quantized["service"]["spec"]["engine"]
    assert (engine["gpus"], engine["quantization"]) == (4, "fp8")


def test_a_model_that_no_node_can_hold_gets_no_spec(tmp_path):
    traffic = trace(tmp_path / "t.csv", [50], 1, 20)
    result = tailcut("plan", traffic, "--model", "Qwen/Qwen3-235B-A22B", "--gpu", "l4=0.5")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no room for KV" in result.stderr


@pytest.mark.slow
def test_a_bound_on_the_p99_of_whole_answers_buys_wider_replicas_and_not_more_of_them(tmp_path):
    traffic = trace(tmp_path / "t.csv", [20, 1000], 1, 100)
    loose, tight = (
        json.loads(tailcut("plan", traffic, *FLAGS, *more, "--json").stdout)
        for more in ([], ["--total-p99", "6s"])
    )
    assert (loose["fixed"]["shape"], tight["fixed"]["shape"]) == ("1 x 1", "1 x 2")
    assert tight["fixed"]["p99_s"] < 6 < loose["fixed"]["p99_s"]
    assert tight["service"]["spec"]["objective"]["totalP99"] == "6s"


@pytest.mark.slow
def test_where_the_cache_runs_out_it_prices_each_cure_and_plans_with_host_memory(tmp_path):
    turns = [
        {"in": tokens, "out": 20, "think_time": 10, "hash_runs": [[1, tokens // 64]]}
        for tokens in range(30_000, 42_000, 1000)
    ]
    traffic = corpus.write(tmp_path / "sessions.jsonl", [{"block_size": 64, "requests": turns}] * 150)
    flags = traffic, *FLAGS, "--rate", 3, "--objective", "2s", "--json"
    plain, cached = (
        json.loads(tailcut("plan", *flags, *more).stdout) for more in ([], ["--host-cache", 159])
    )
    assert "host memory is the cheapest cure" in plain["cache"]
    assert cached["fixed"]["cost_per_hour"] < plain["fixed"]["cost_per_hour"]
    engine = cached["service"]["spec"]["engine"]
    assert (cached["cache"], engine["hostCache"]) == ("", f"{159 * engine['gpus']}Gi")


@pytest.mark.slow
def test_it_says_when_pools_will_not_help(tmp_path):
    said = json.loads(tailcut("plan", trace(tmp_path / "t.csv", [100], 2, 300), *FLAGS, "--json").stdout)
    assert (said["pools_help"], "will not help" in said["verdict"], said["fixed"]["meets_objective"]) == (
        False,
        True,
        True,
    )
    assert (len(said["service"]["spec"]["pools"]), said["fixed"]["cost_per_hour"]) == (1, 2.5)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--gpu", "h100"], "price"),
        (["--gpu", "v100=1"], "'v100' is not known"),
        (["--objective", "fast"], "preset"),
        (["--host-cache", "20"], "cannot help"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, named):
    assert named in tailcut("plan", trace(tmp_path / "t.csv", [9], 2, 20), *FLAGS, *flags).stderr


def turn(after=0, think_s=0.0):
    return Request(1000, 10, 10, 10, [(7, 1000)], [(7, 1000)], after=after, think_s=think_s)


def test_a_turn_after_a_long_pause_begins_a_session_whose_prompt_is_not_cached():
    turns = [turn(), turn(1, 20), turn(1, 3600), turn(1, 20)]
    split = Traffic(turns, np.arange(4.0)).split_at_long_pauses()
    assert [request.after for request in split.requests] == [0, 1, 0, 1]
    assert split.new_tokens.tolist() == [1000, 1, 1000, 1]


def test_turns_that_would_come_after_the_last_session_has_begun_are_left_out():
    turns = [turn(), turn(1, 60), turn(1, 60), turn(1, 1), turn()]
    kept = Traffic(turns, np.array([0, 1, 2, 3, 100.0])).without_stragglers()
    assert [request.after for request in kept.requests] == [0, 1, 0]
