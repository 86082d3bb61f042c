import contextlib
import json

import pytest
from commands import FIXTURES
from hypothesis import given
from hypothesis import strategies as st

from tailcut.core.errors import InputError
from tailcut.tools.readers.columns import Hints
from tailcut.tools.readers.examples import read_examples
from tailcut.tools.readers.traffic import Traffic, read_arrivals


def read_trace(path, **hints):
    traffic = Traffic(path, Hints(**hints))
    entries = traffic.timed(traffic.sized(traffic.answered()))
    return entries, traffic.describe(entries)


def read(tmp_path, text, **hints):
    (tmp_path / "trace").write_text(text)
    return read_trace(tmp_path / "trace", **hints)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,9,4\n2023-11-16 18:15:48.0,7,2",
        "Time;Input Tokens;Output Tokens\n16.11.2023 18:15:48,0;7;2\n16.11.2023 18:15:46,5;9;4",
        "arrival,prompt_tokens,completion_tokens\n1700000000000,9,4\n1700000001500,7,2",
        '{"timestamp":0,"input_length":9,"output_length":4,"hash_ids":[0]}\n'
        '{"timestamp":1500,"input_length":7,"output_length":2,"hash_ids":[0]}',
        '{"created":10,"usage":{"prompt_tokens":9,"completion_tokens":4}}\n'
        '{"created":11.5,"usage":{"prompt_tokens":7,"completion_tokens":2}}',
        "```csv\narrival_s;prompt_tokens;output_tokens\n1\u00a0200;9;4\n1\u00a0201,5;7;2\n```",
    ],
    ids=["azure", "spreadsheet", "epoch-ms", "mooncake", "openai-usage", "pasted"],
)
def test_usual_spellings_give_the_same_trace(tmp_path, text):
    entries, bad = read(tmp_path, text)
    assert [(e.at_s, e.prompt_tokens, e.output_tokens) for e in entries] == [(0, 9, 4), (1.5, 7, 2)]
    assert not bad


def test_a_version_1_request_log_is_a_trace_with_its_own_predictions():
    entries, bad = read_trace(FIXTURES / "request-log-v1.jsonl")
    assert ([(e.output_tokens, e.prediction) for e in entries], bool(bad)) == (
        [(5, (74, 746)), (3, (3, 3))],
        False,
    )


def test_bad_rows_are_named_by_line(tmp_path):
    _, bad = read(tmp_path, "time,input_tokens,output_tokens\n1,2,3\nsoon,2,3\n4,,6\n")
    assert "line 3: 'soon' is neither a number nor a date with a time; line 4: no prompt_tokens" in str(bad)


def test_dates_that_could_be_read_two_ways_are_not_guessed(tmp_path):
    with pytest.raises(InputError, match="day-first or month-first"):
        read(tmp_path, "time,input_tokens,output_tokens\n01/02/2024 10:00,2,3\n02/02/2024 10:00,2,3\n")


def table(header, *times):
    return "\n".join([f"{header},prompt_tokens,output_tokens", *(f"{time},9,4" for time in times)])


def blocks(size, *times, **more):
    rows = (
        {"timestamp": t, "input_length": 40 * size, "output_length": 4, "hash_ids": [*range(40)], **more}
        for t in times
    )
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("text", "hints", "span_s", "said"),
    [
        (
            table("timestamp,time", "2026-01-30T10:00:00Z,0.8", "2026-01-30T10:01:00Z,0.4"),
            {},
            60,
            "time from timestamp",
        ),
        (table("date,time", "2026-01-30,23:59:58", "2026-01-31,00:00:02"), {}, 4, "date with time"),
        (table("time", "23:59:58", "00:00:02"), {}, 4, "times of day"),
        (table("timestamp", "59:46.5", "00:02.0"), {}, 15.5, "minutes and seconds"),
        (table("arrival_time_ns", 0, 2_500_000_000), {}, 2.5, "(ns)"),
        (table("Timestamp (ms)", 100, 600), {}, 0.5, "(ms)"),
        ("arrived_at,num_prefill_tokens,num_decode_tokens\n0.5,9,4\n2,9,4", {}, 1.5, "taken as s"),
        (
            "arrival_timestamp,prompt_size,token_size\n1,9,4\n2,9,4\nTotal,18,8",
            {},
            1,
            "left out: 1 of totals",
        ),
        (table("ts", 1, 2, 3) + "\n6,27,12", {}, 2, "left out: 1 of totals"),
        (
            "Timestamp,Request tokens,Response tokens,Log Type\n3,9,4,a\n8,9,0,a\n99,9,4,a",
            {},
            96,
            "1 that failed",
        ),
        (blocks(16, 0.125, 2.125, chat_id=1), {}, 2, "16 tokens each"),
        (blocks(512, 0, 3000), {}, 3, "512 tokens each"),
        (blocks(64, 0, 3000), {"time_unit": "ms"}, 3, "64 tokens each"),
        (
            "when,in,out\n1,9,4\n3,9,4",
            {"columns": {"time": "when", "prompt_tokens": "in", "output_tokens": "out"}},
            2,
            "from when",
        ),
        (table("time", "01/02/2024 10:00", "02/02/2024 10:00"), {"is_day_first": True}, 86_400, "dates"),
    ],
)
def test_times_and_blocks_are_read_rightly_and_the_summary_says_how(tmp_path, text, hints, span_s, said):
    entries, report = read(tmp_path, text, **hints)
    assert (entries[-1].at_s, bool(report)) == (pytest.approx(span_s), False)
    assert said in report.summary


@pytest.mark.parametrize(
    ("text", "option"),
    [
        (table("timestamp,created_at", "1,5", "2,9"), "--column time=NAME"),
        (table("timestamp", *range(0, 9000, 200)), "--time-unit"),
        (table("timestamp", "10:15", "10:20"), "--time-unit"),
        (table("timestamp", 45_000.5, 45_000.51), "spreadsheet's days"),
        (table("timestamp", 5, "2026-01-30T10:00:00"), "mix dates and numbers"),
        (blocks(64, 0, 3000), "--time-unit"),
        (blocks(100, 0.5, 3), "--block-tokens"),
        ("time;prompt_tokens;output_tokens\n1;1.200;4\n2;9;4", "could group digits"),
        ("time,prompt_tokens,output_tokens\n", "it has no rows"),
        ("time,input,output\n1,9,4", "--column prompt_tokens=NAME"),
        ("time,prompt_tokens,length\n1,9,4", "'time', 'prompt_tokens', 'length'. Accepted are output_tokens"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_option_that_settles_it(tmp_path, text, option):
    with pytest.raises(InputError, match=option):
        read(tmp_path, text)


@given(
    st.lists(
        st.tuples(st.integers(1, 5000), st.integers(1, 10**6), st.integers(1, 9999)), min_size=2, max_size=3
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from([("s", 1000), ("ms", 1), ("us", 0.001)]),
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, rows, delimiter, newline, unit):
    lines = [
        (f"Arrival ({unit[0]})", "INPUT TOKENS", "Output-Tokens"),
        *((ms / unit[1], p, o) for ms, p, o in rows),
    ]
    entries, _ = read(tmp_path, "\ufeff" + newline.join(delimiter.join(map(str, line)) for line in lines))
    rows.sort(key=lambda row: row[0])
    found = [(round(1000 * e.at_s), e.prompt_tokens, e.output_tokens) for e in entries]
    assert found == [(ms - rows[0][0], prompt, output) for ms, prompt, output in rows]


NAMES = st.sampled_from(
    "timestamp date time prompt messages conversations request response usage body choices "
    "output_tokens prompt_tokens hash_ids block_size role content timings_ms max_tokens n data".split()
)
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=9)
    | st.sampled_from(["1:2", "assistant", "{}"])
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)


@given(
    st.lists(st.dictionaries(NAMES, VALUES, max_size=6), max_size=3).map(
        lambda rows: "\n".join(map(json.dumps, rows)).encode()
    )
    | st.binary(max_size=60).map(lambda data: b"time,prompt,output_tokens\n" + data)
)
def test_any_file_is_read_or_refused_and_never_gives_a_traceback(tmp_path, data):
    (tmp_path / "any").write_bytes(data)
    with contextlib.suppress(InputError):
        entries, report = read_trace(tmp_path / "any")
        assert all(entry.output_tokens > 0 and entry.at_s >= 0 for entry in entries)
        assert report.summary.isprintable()


def timed_rows(*rows):
    return "\n".join(json.dumps({"timestamp": f"2026-03-02T09:00:0{n}"} | row) for n, row in enumerate(rows))


GOOD = {"prompt_tokens": 1000, "output_tokens": 200}
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "text",
    [
        "ts,input_tokens,cache_creation_input_tokens,cache_read_input_tokens,output_tokens\n1,10,90,900,200",
        "task,arrival_s,prompt_tokens,output_tokens\nsummary,1,1000,200\nAverage,,1000,200",
        "startTime,prompt_tokens,completion_tokens,messages,response\n"
        '"Mar 2, 2026 @ 09:00:00.123",1000,200,{},{}',
        timed_rows({"input": {"messages": HI}, "output": "ok", "usage": {"input": 1000, "output": 200}}),
        timed_rows(GOOD, GOOD | {"level": "ERROR"}, GOOD | {"type": "SPAN"}, GOOD | {"response_status": 429}),
        timed_rows(GOOD, {"messages": HI, "response": {"object": "error", "message": "too long"}}),
    ],
    ids=[
        "cache columns",
        "a task named summary",
        "no stored text",
        "langfuse",
        "failures and spans",
        "flat error",
    ],
)
def test_gateways_exports_hold_one_answered_request(tmp_path, text):
    entries, bad = read(tmp_path, text)
    assert [(entry.prompt_tokens, entry.output_tokens) for entry in entries] == [(1000, 200)]
    assert not bad


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start_time,num_model_requests,input_tokens,output_tokens\n1,50,900,40", "sums up 50 requests"),
        ("Begun,input_tokens,output_tokens,Time (ms)\n2026-03-02 09:00:00,9,4,150", "'Begun' has dates"),
        (table("time", *(n * 7 % 11 for n in range(30))), "may be a latency"),
        (table("timestamp", "1.77244E+12", "1.77245E+12"), "rounded its times"),
    ],
)
def test_what_only_looks_like_a_trace_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_batch_files_caps_are_lengths_only_when_the_user_says_so(tmp_path):
    text = timed_rows({"custom_id": "a", "body": {"messages": HI, "max_tokens": 70}})
    with pytest.raises(InputError, match="--column output_tokens=max_tokens"):
        read(tmp_path, text)
    assert read(tmp_path, text, columns={"output_tokens": "max_tokens"})[0][0].output_tokens == 70


def test_a_log_of_several_services_is_read_for_one(tmp_path):
    line = json.loads((FIXTURES / "request-log-v1.jsonl").read_text().splitlines()[0])
    text = "\n".join(json.dumps(line | {"service": name}) for name in ("chat", "code", "code"))
    with pytest.raises(InputError, match=r"chat \(1\), code \(2\)\. Give one of them with --service"):
        read(tmp_path, text)
    assert len(read(tmp_path, text, service="code")[0]) == 2
    with pytest.raises(InputError, match="--service"):
        read_arrivals(tmp_path / "trace")
    assert len(read_arrivals(tmp_path / "trace", Hints(service="code"))[0]) == 2


@pytest.mark.parametrize(
    "text",
    ["prompt,n,api_key\nHi,2,secret", timed_rows({"prompt": "Hi", "n": 2, "metadata": {"key": "secret"}})],
)
def test_of_a_logs_columns_only_sampling_options_are_for_the_engine(tmp_path, text):
    (tmp_path / "log").write_text(text)
    [entry] = Traffic(tmp_path / "log").entries
    assert entry.row.request == {"prompt": "Hi", "n": 2}


def test_a_comma_that_could_group_digits_or_end_the_seconds_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match="could group digits or end the seconds"):
        read(tmp_path, "arrival_s;prompt_tokens;output_tokens\n5;9;9\n1,250;9;9\n")


def test_a_request_log_with_no_features_cannot_be_trained_on_and_the_error_names_the_flag(tmp_path):
    lines = map(json.loads, (FIXTURES / "request-log-v1.jsonl").read_text().splitlines())
    bare = [json.dumps({name: value for name, value in line.items() if name != "features"}) for line in lines]
    (path := tmp_path / "log.jsonl").write_text("\n".join(bare))
    with pytest.raises(InputError, match="--log-features"):
        read_examples(path)


def test_a_logged_replys_own_time_stands_in_for_a_missing_column(tmp_path):
    usage = {"prompt_tokens": 9, "completion_tokens": 9}
    replies = [{"created": 1_770_000_000 + later_s, "usage": usage, "choices": []} for later_s in (0, 7)]
    lines = [json.dumps({"request": {"prompt": "Hi"}, "response": reply}) for reply in replies]
    (path := tmp_path / "log.jsonl").write_text("\n".join(lines))
    traffic = Traffic(path)
    assert [entry.at_s for entry in traffic.timed(traffic.answered())] == [0, 7]
