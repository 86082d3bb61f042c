import gzip

import pytest

from tailcut.core.errors import InputError
from tailcut.core.files.prompts import read_rows
from tailcut.core.files.text import read_text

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
        "Export\r\n\r\nOutput Tokens;PROMPT\r\n1200;Café, please\r\n;\r\n2;b\r\n".encode("cp1252"),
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
        (b"\0\1", "not a text file"),
        (b"a,b\n1,2", "column named"),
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
