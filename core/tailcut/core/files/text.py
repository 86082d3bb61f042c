"""The one place that opens users' files: gzip, byte-order marks, line endings, CSV dialects, JSON Lines."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tailcut.core.errors import InputError

MAX_BYTES = 2 << 30
_HEADER_WITHIN_LINES = 20


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _encoding(start: bytes | bytearray) -> str:
    """As the byte-order mark declares it."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_lines(path: Path, max_characters: int) -> Iterator[tuple[int, str | None]]:
    """Each line that is not blank, with its number, in flat memory. One that is too long is None.

    A byte that is not text becomes a lone surrogate, so that it spoils only its own line.
    """
    with _unpacked(path) as source:
        text = io.TextIOWrapper(source, _encoding(source.peek(2)), errors="surrogateescape")
        for number in itertools.count(1):
            if not (line := text.readline(max_characters + 1)):
                return
            if len(line) > max_characters and not line.endswith("\n"):
                while (line := text.readline(1 << 20)) and not line.endswith("\n"):
                    pass
                yield number, None
            elif line := line.strip().lstrip("\ufeff"):
                yield number, line


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A file's text with \\n line endings, whether or not it is compressed."""
    data = bytearray()
    with _unpacked(path) as source:
        while len(data) <= max_bytes and (block := source.read(1 << 20)):
            data += block
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes >> 20} MiB")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows programs save when it is not UTF-8
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def plain_name(name: str) -> str:
    """A column or key with case, spaces and punctuation removed: `Output Tokens` is `outputtokens`."""
    return re.sub(r"[\W_]", "", name).lower()


@dataclass
class BadRows:
    """The rows of a file that could not be used, by line."""

    path: Path
    problems: list[tuple[int, str]] = field(default_factory=list)

    def add(self, line: int, problem: object) -> None:
        self.problems.append((line, str(problem)))

    def __bool__(self) -> bool:
        return bool(self.problems)

    def __str__(self) -> str:
        shown = "; ".join(f"line {line}: {problem}" for line, problem in self.problems[:5])
        more = f"; and {len(self.problems) - 5} more" if len(self.problems) > 5 else ""
        return f"{self.path}: {len(self.problems)} bad row{'s' * (len(self.problems) != 1)} ({shown}{more})"


def read_records(path: Path, columns: Collection[str], bad: BadRows) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record of a JSON Lines, JSON or CSV file, with its line number.

    A CSV file's header is the first row that has one of `columns`, compared by `plain_name`.
    """
    text = read_text(path)
    first = re.search(r"^[ \t]*(?!//|```)([^\s#])", text, re.MULTILINE)
    if first is None:
        raise InputError(f"{path} is empty")
    records = _json_records(text, bad) if first[1] in "[{" else _csv_records(text, columns, bad)
    for line, record in records:
        if isinstance(record, dict):
            yield line, record
        else:
            bad.add(line, "not a JSON object")


def _json_records(text: str, bad: BadRows) -> Iterator[tuple[int, Any]]:
    try:
        document = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        pass
    else:
        yield from enumerate(document if isinstance(document, list) else [document], 1)
        return
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip().lstrip("\ufeff").removesuffix(",")
        if line and not line.startswith(("#", "//", "```")):
            try:
                yield number, msgspec.json.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                bad.add(number, error)


def _csv_records(text: str, columns: Collection[str], bad: BadRows) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(1 << 30)
    stream = io.StringIO(text)
    for skipped, line in enumerate(itertools.islice(stream, _HEADER_WITHIN_LINES), 1):
        splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in ",;\t|"}
        delimiter, header = max(splits.items(), key=lambda split: len(split[1]))
        if any(plain_name(name) in columns for name in header):
            reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
            number = skipped + 1
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    bad.add(number, f"{len(row)} values under {len(header)} columns")
                elif any(cell.strip() for cell in row) and row != header:
                    yield number, dict(zip(header, row, strict=False))
                number = skipped + reader.line_num + 1
            return
    raise InputError(
        f"{bad.path} is neither JSON Lines nor CSV with a column named one of: {', '.join(sorted(columns))}"
    )


def count(value: Any, name: str) -> int:
    """A whole number from JSON or a spreadsheet, where `1,234`, `1 234`, `12.0` and `1E+3` are all one."""
    text = str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2}([,'\s]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    elif re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = f"{float(text):.2f}"
    if isinstance(value, bool) or not re.fullmatch(r"\+?\d{1,12}([.,]00?)?", text):
        raise ValueError(f"{name} must be a whole number, not {text[:40]!r}")
    return int(re.split(r"[.,]", text)[0])
