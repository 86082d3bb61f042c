import gzip
import json

import pytest
import yaml
from cluster import manifest
from commands import FIXTURES

from tailcut.core.errors import InputError
from tailcut.core.files.spec import load_spec
from tailcut.core.files.text import read_text
from tailcut.tools.readers.traffic import read_rows
from tailcut.tools.timelines import read_timelines

CLEAN = '{"prompt": "Café, please", "output_tokens": 1200}\n{"prompt": "b", "output_tokens": 2}\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("[" + CLEAN.replace("}\n{", "},\n{") + "]").encode(),
        'prompt,output_tokens\n"Café, please","1,200"\nb,2.0\n'.encode(),
        "Export\r\n\r\nOutput Tokens;PROMPT\r\n1200;Café, please\r\n;\r\n2;b\r\n".encode(),
        "prompt\tcompletion_tokens\nCafé, please\t1200\nb\t2".encode(),
    ],
    ids=["clean", "gzip", "bom-crlf", "utf-16", "array", "csv", "spreadsheet", "tabs"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    rows, bad = read_rows(tmp_path / "f", labelled=True)
    assert [(row.request["prompt"], row.output_tokens) for row in rows] == [("Café, please", 1200), ("b", 2)]
    assert not bad


def test_bad_rows_are_named_by_line_and_the_rest_are_kept(tmp_path):
    (tmp_path / "f").write_text(
        CLEAN + '\n{"prompt": "c", "output_tokens": "many"}\n{oops\n{"prompt": "d"}\n'
    )
    rows, bad = read_rows(tmp_path / "f", labelled=True)
    assert (len(rows), [line for line, _ in bad.problems]) == (2, [4, 5, 6])
    assert "output_tokens must be a whole number, not 'many'" in str(bad)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"\n", "is empty"),
        (b"PK\3\4\0", "not a text file"),
        (b"a,b\n1,2", "Its columns are 'a', 'b'. Accepted are"),
        (b"\x1f\x8bx", "cannot read"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, content, named):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(InputError, match=named):
        read_rows(tmp_path / "f", labelled=True)


def test_a_small_archive_of_too_much_text_is_refused(tmp_path):
    (tmp_path / "f").write_bytes(gzip.compress(b" " * (3 << 20)))
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        read_text(tmp_path / "f", max_bytes=1 << 20)


@pytest.mark.parametrize(
    "text",
    [
        "prompt,output_tokens\nHi,1.2E+03\n",
        '```json\n// mine\n{"prompt": "Hi", "output_tokens": 1200},\n```\n',
    ],
)
def test_exponents_comments_and_fences_read_as_a_clean_file(tmp_path, text):
    (tmp_path / "rows").write_text(text)
    rows, bad = read_rows(tmp_path / "rows", labelled=True)
    assert ([row.output_tokens for row in rows], bool(bad)) == ([1200], False)


HI = {"messages": [{"role": "user", "content": "hi"}]}
CALL = {"id": "1", "type": "function", "function": {"name": "note", "arguments": "x" * 3996}}


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        (lines({"custom_id": "a", "url": "/v1/chat/completions", "body": HI, "output_tokens": 10}), [10]),
        (
            lines(
                {
                    "request": json.dumps(HI),
                    "response": json.dumps({"choices": [], "usage": {"completion_tokens": 1500}}),
                }
            ),
            [1500],
        ),
        ('request,response\n"{""prompt"":""hi""}","{""usage"":{""output_tokens"":1500}}"', [1500]),
        (
            lines(
                {"messages": [*HI["messages"], {"role": "assistant", "content": None, "tool_calls": [CALL]}]}
            ),
            [1000],
        ),
        (
            lines(HI | {"response": {"choices": [{"message": {"content": "four", "reasoning": "x" * 396}}]}}),
            [100],
        ),
        (
            lines(
                HI
                | {
                    "response": {
                        "role": "assistant",
                        "content": [{"type": "thinking", "thinking": "x" * 400}],
                    }
                }
            ),
            [100],
        ),
        (lines(HI | {"usage": {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 705}}), [700]),
        (
            lines(HI | {"response": 'data: {"choices":[{"delta":{"content":"12345678"}}]}\n\ndata: [DONE]'}),
            [2],
        ),
        (lines(HI | {"response": '{"colour": "red!!!"}'}), [5]),
        (lines(HI | {"response": {"error": {"message": "no"}}}, HI | {"output_tokens": 3}), [3]),
        (
            json.dumps(HI | {"output_tokens": 5}, indent=2) + json.dumps(HI | {"output_tokens": 6}, indent=2),
            [5, 6],
        ),
        (json.dumps({"data": [HI | {"output_tokens": 5}]}), [5]),
        ('prompt\toutput_tokens\n"To be\t12\nA colour\t3\nSay "so" now\t400', [12, 3, 400]),
        ('prompt,output_tokens\n"Two\nlines",12\nTotal,12', [12]),
    ],
)
def test_an_answers_length_counts_all_that_was_generated_in_every_shape(tmp_path, text, tokens):
    (tmp_path / "f").write_text(text)
    rows, bad = read_rows(tmp_path / "f", labelled=True)
    assert ([row.output_tokens for row in rows], bool(bad)) == (tokens, False)


def test_alpacas_prompt_is_its_instruction_and_then_its_input(tmp_path):
    (tmp_path / "f").write_text(
        json.dumps([{"instruction": "Count.", "input": "To 2.", "output": "1, 2"}], indent=1)
    )
    assert read_rows(tmp_path / "f", labelled=True)[0][0].request == {
        "messages": [{"role": "user", "content": "Count.\n\nTo 2."}]
    }


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (
            '{"prompt": "秋天"}\n'.encode() + b'{"prompt": "caf\xe9"}\n{"prompt": "c"}',
            "line 2: it is not UTF-8",
        ),
        ('prompt,n\n秋天,1\n"To be,1\nc,1'.encode(), "line 3: a quote is not closed"),
    ],
)
def test_a_stray_byte_or_quote_spoils_only_its_own_row(tmp_path, content, problem):
    (tmp_path / "f").write_bytes(content.replace(b",n\n", b",source\n"))
    rows, bad = read_rows(tmp_path / "f", labelled=False)
    assert ([row.request["prompt"] for row in rows], problem in str(bad)) == (["秋天", "c"], True)


def test_a_file_of_settings_that_is_not_utf8_is_refused(tmp_path):
    (tmp_path / "f").write_bytes(b"keys:\n  - {key: caf\xe9}")
    with pytest.raises(InputError, match="line 2: it is not UTF-8"):
        read_text(tmp_path / "f")


def test_a_log_reads_as_kubectl_prints_it(tmp_path):
    own = json.dumps({"time": "now", "level": "info", "logger": "tailcut", "message": "ready"})
    logged = [own, *(FIXTURES / "request-log-v1.jsonl").read_text().splitlines()]
    (tmp_path / "f").write_text(
        "\n".join(f"[pod/r-1/router] 2026-01-30T10:00:00.1Z {line}" for line in logged)
    )
    assert (
        read_timelines(str(tmp_path / "f"))[0]
        == read_timelines(str(FIXTURES / "request-log-v1.jsonl"))[0]
        != []
    )


def test_a_service_is_found_in_a_list_beside_kserves_and_a_date_stays_text(tmp_path):
    theirs = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService"}
    listed = {"apiVersion": "v1", "kind": "List", "items": [theirs, manifest("a", model="DATE")]}
    (tmp_path / "f").write_text(yaml.safe_dump(listed).replace("DATE", "2026-13-45"))
    assert load_spec(tmp_path / "f").model == "2026-13-45"
