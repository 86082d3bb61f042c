import pytest
from commands import FIXTURES

from tailcut.core.errors import InputError
from tailcut.tools.traffic.trace import read_trace


def read(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    return read_trace(tmp_path / "trace")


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
    ],
    ids=["azure", "spreadsheet", "epoch-ms", "mooncake", "openai-usage"],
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
