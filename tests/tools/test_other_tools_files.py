"""Logs and traces in the shapes that other tools write."""

import csv
import json

import corpus
import pytest

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.core.prompt import read_prompt
from tailcut.router.predict.model import Predictor
from tailcut.tools.readers.columns import Hints
from tailcut.tools.readers.traffic import read_arrivals, read_rows
from tailcut.tools.simulator import sources
from tailcut.tools.simulator.run import Simulation

START_S = 1_770_000_000


@pytest.fixture
def opened(tmp_path):
    def open_rows(rows, **hints):
        return sources.opened(corpus.write(tmp_path / "file", rows), hints=Hints(**hints))

    return open_rows


def sizes(source):
    return [(request.prompt_tokens, request.output_tokens) for request in source.requests]


def exported(at_s, prompt, output, **metadata):
    metrics = {"input_sequence_length": {"value": prompt}, "output_sequence_length": {"value": output}}
    return {"metadata": {"request_start_ns": (START_S + at_s) * 10**9, **metadata}, "metrics": metrics}


def proxied(at_s, prompt, output, code=200):
    tokens = {"genai_tokens_input": prompt, "genai_tokens_output": output}
    return {"start_time": f"2026-03-02T09:00:0{at_s}Z", "response_code": code, **tokens}


def plain(at_s, prompt, output, **more):
    return {"ts": at_s, "prompt_tokens": prompt, "output_tokens": output} | more


def span(at_s, prompt, output, **notes):
    return {"t": at_s, "n": {"in": prompt, "out": output}, "notes": notes}


def spent(at_s, prompt, output, model="a", **more):
    row = {"call_type": "acompletion", "startTime": START_S + at_s, "model": f"hosted_vllm/{model}"}
    return row | {"model_group": f"team-{model}", "prompt_tokens": prompt, "completion_tokens": output} | more


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (
            [
                {"timestamp": 0, "requests": [{"prompt": "Hi", "prompt_length": 90, "output_length": 4}]},
                {"timestamp": 2000, "requests": [{"prompt": "Ho", "prompt_length": 70, "output_length": 2}]},
            ],
            {},
        ),
        (
            [
                {
                    "input_lens": [90, 5, 70],
                    "output_lens": [4, 3, 2],
                    "start_times": [9.5, 10, 11.5],
                    "errors": ["", "Timeout", ""],
                    "percentiles": [50, 99],
                }
            ],
            {},
        ),
        (
            [
                exported(0, 90, 4),
                exported(1, 5, 5, benchmark_phase="warmup"),
                exported(1, 5, 5, was_cancelled=True),
                exported(2, 70, 2),
            ],
            {},
        ),
        ([proxied(0, 90, 4), proxied(1, "-", "-", 429), proxied(1, 5, 5, 0), proxied(2, 70, 2)], {}),
        (
            [
                spent(0, 90, 4, cache_hit="False"),
                spent(1, 5, 5, cache_hit="True"),
                spent(1, 5, 5, "typo", metadata={"status": "failure"}),
                spent(1, 5, 0, "embedder"),
                spent(2, 70, 2, cache_hit=None, error_str=None),
            ],
            {},
        ),
        (
            [{"at": {"s": at_s}, "n": [{"in": p, "o.ut": o}]} for at_s, p, o in ((0, 90, 4), (2, 70, 2))],
            {"time": "at.s", "prompt_tokens": "n.0.in", "output_tokens": "N.0.o.ut"},
        ),
        (
            [{"run": {"t": [0, 2], "in": [90, 70], "out": [4, 2]}}],
            {"time": "run.t", "prompt_tokens": "run.in", "output_tokens": "run.out"},
        ),
        (
            [
                {
                    "runs": [
                        {"calls": [span(0, 90, 4), span(1, 5, 5, cache_hit=True)]},
                        {"calls": [span(2, 70, 2)]},
                    ]
                }
            ],
            {"time": "runs.calls.t", "prompt_tokens": "runs.calls.n.in", "output_tokens": "runs.calls.n.out"},
        ),
        (
            [
                plain(0, 90, 4, type="GENERATION", success=True),
                plain(1, 5, 5, type="TOOL"),
                plain(1, 5, 5, success=False),
                plain(1, 5, 5, status_code=200, status="cancelled"),
                plain(1, 5, 5, cache_reference_id="abc"),
                {"ts": 1, "response": {"object": "list", "data": [], "usage": {"prompt_tokens": 5}}},
                {"ts": 2, "usage": {"input": 30, "input_cached_tokens": 40, "output": 2, "total": 72}},
            ],
            {},
        ),
    ],
    ids=[
        "aibrix",
        "vllm bench",
        "aiperf",
        "envoy",
        "litellm",
        "nested paths",
        "nested arrays",
        "nested lists",
        "other marks",
    ],
)
def test_each_has_the_same_two_served_requests(opened, rows, columns):
    source = opened(rows, columns=columns)
    assert sizes(source) == [(90, 4), (70, 2)]
    assert source.times.tolist() == [0, 2]
    assert not source.report


def test_a_nested_field_is_reached_in_a_cell_of_a_spreadsheet_and_named_where_one_is_missing(
    tmp_path, opened
):
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("output_tokens", "meta"), (4, json.dumps({"size": {"in": 90}}))])
    assert sizes(sources.opened(path, hints=Hints({"prompt_tokens": "meta.size.in"}))) == [(90, 4)]
    with pytest.raises(InputError, match=r"'meta\.size\.in'"):
        opened([{"output_tokens": 4, "meta": {"size": {"in": 90}}}])


def test_arrays_that_differ_in_length_are_refused(opened):
    with pytest.raises(InputError, match="differ in length"):
        opened([{"input_lens": [1, 2], "output_lens": [1]}])


def called(at_s, prompt, output, model):
    usage = {"prompt_tokens": prompt, "completion_tokens": output}
    return {"ts": at_s, "request": {"model": model, "prompt": f"Hi {at_s}"}, "response": {"usage": usage}}


@pytest.mark.parametrize("row", [spent, called])
def test_two_models_are_not_read_as_one_unless_the_user_says_so(opened, row):
    rows = [row(0, 90, 4, "a"), row(1, 5, 5, "b"), row(2, 70, 2, "a")]
    with pytest.raises(InputError, match=r"a \(2\), \S*b \(1\).*--service"):
        opened(rows)
    assert sizes(opened(rows, service="a")) == [(90, 4), (70, 2)]
    assert "2 models, read as one" in opened(rows, service="all").report.summary


def test_a_nested_model_or_one_under_an_unknown_name_is_seen_too(opened):
    columns = {"prompt_tokens": "n.in", "output_tokens": "n.out"}
    with pytest.raises(InputError, match="--service"):
        opened([span(0, 9, 4, model=name) for name in ("one/chat", "other/chat")], columns=columns)
    with pytest.raises(InputError, match="--service"):
        opened([plain(0, 9, 4, providedModelName=name) for name in "ab"])


def test_a_model_may_be_chosen_by_any_of_its_names_and_arrivals_leave_out_cached_answers(tmp_path):
    rows = [
        spent(0, 9, 4),
        spent(1, 9, 4, "b"),
        spent(2, 9, 4, cache_hit=True),
        spent(3, 9, 0, status="failure"),
    ]
    path = corpus.write(tmp_path / "log", rows)
    for name in ("a", "hosted_vllm/a", "team-a"):
        assert read_arrivals(path, Hints(service=name))[0] == [0, 3]


def test_a_collection_of_prompts_may_come_from_several_models(opened):
    source = opened([{"prompt": "Hi", "model": model, "output_tokens": 4} for model in "ab"])
    assert (len(source.requests), "2 models" in source.report.summary) == (2, True)


@pytest.mark.parametrize("text", ["redacted-by-litellm", "[REDACTED]", "<content omitted>", "not kept"])
def test_a_placeholder_is_not_taken_for_a_prompt(tmp_path, opened, text):
    rows = [spent(n, 900 + n, 4, messages=[{"role": "user", "content": text}]) for n in range(6)]
    source = opened(rows)
    assert (sizes(source)[0], source.predictions) == ((900, 4), "predictions modelled at Kendall tau 0.3")
    with pytest.raises(InputError, match="redacted"):
        read_rows(tmp_path / "file", labelled=False)


def test_a_redacted_answer_has_no_length(opened):
    with pytest.raises(InputError, match="no output_tokens"):
        opened([{"prompt": "Hi", "response": "[REDACTED]"}])


def turn(session, prompt, output, **more):
    return {"session_id": session, "input_length": prompt, "output_length": output, **more}


@pytest.mark.parametrize("has_times", [True, False])
def test_turns_that_count_only_new_tokens_get_their_history_and_wait_for_the_answer_before(opened, has_times):
    first = {"timestamp": 0} if has_times else {}
    second = {"timestamp": 500} if has_times else {}
    rows = [turn("a", 4000, 100, **first), turn("b", 3000, 10, **second), turn("a", 900, 50, delay=7000)]
    source = opened([*rows, turn("a", 200, 5)])
    assert sizes(source) == [(4000, 100), (3000, 10), (5000, 50), (5250, 5)]
    requests = source.stream(None, 0)
    run = Simulation(parse_spec({"model": "m"}), [0, 0, 1]).run(requests, source.arrivals(4, None, 0))
    assert run.arrival[2:] == pytest.approx((run.arrival + run.total)[[0, 2]] + [7, 0])
    assert run.more["prefix_hit_rate"] == pytest.approx(9000 / 17_250, abs=0.02)


@pytest.mark.parametrize(
    "rows",
    [
        [turn("a", 1000 * n, 10, delay=5) for n in (1, 2, 3, 4)],
        [turn("a", 512 * n, 10, hash_ids=[*range(n)], timestamp=n) for n in (1, 2)],
        [spent(n, tokens, 10, session_id="a") for n, tokens in enumerate((4000, 900, 200))],
        [turn("a", tokens, 10, timestamp=START_S + n, delay=9) for n, tokens in enumerate((4000, 900, 200))],
    ],
    ids=["they grow", "their blocks repeat", "a gateway's log", "it has real times"],
)
def test_whole_prompts_in_sessions_stay_as_they_are(opened, rows):
    given = [row.get("input_length") or row["prompt_tokens"] for row in rows]
    assert [prompt for prompt, _ in sizes(opened(rows))] == given


def test_where_turns_could_be_read_either_way_the_user_is_asked(opened):
    rows = [turn("a", tokens, 10, timestamp=n) for n, tokens in enumerate((4000, 900))]
    with pytest.raises(InputError, match="--turns"):
        opened(rows)
    assert [sizes(opened(rows, turns=told))[1][0] for told in ("whole", "new")] == [900, 4910]


def test_a_list_of_turns_is_a_session_and_a_delay_needs_one(opened):
    turns = [
        {"input_length": 4000, "output_length": 10},
        {"input_length": 900, "output_length": 5, "delay": 9},
    ]
    assert sizes(opened([{"turns": turns}] * 2)) == [(4000, 10), (4910, 5)] * 2
    with pytest.raises(InputError, match="--column session"):
        opened(turns)


@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
def test_a_no_break_space_changes_no_prediction(space):
    def predicted(gap):
        texts = {"system": "Be very brief.", "user": "Write an essay of 800 words on tides."}
        messages = [{"role": role, "content": text.replace(" ", gap)} for role, text in texts.items()]
        prediction = Predictor.load().predict(read_prompt({"messages": messages}, chat=True))
        return prediction.tokens, prediction.p90

    assert predicted(space) == predicted(" ")
