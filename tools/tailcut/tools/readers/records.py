"""A file's records, whether it is JSON Lines, JSON, CSV, or a log as `kubectl logs` prints it."""

import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.files.text import NOT_UTF8, every_line, is_spoiled
from tailcut.tools.readers.nested import Record, is_table
from tailcut.tools.readers.report import Report

Numbered = Iterator[tuple[int, Any]]

_HEADER_WITHIN_LINES = 20
_DELIMITERS = ",;\t|"
_NOT_DATA = ("#", "//", "```")
_WRAPPERS = ("data", "rows", "records", "items", "results")
_without_prefix = re.compile(r"(\[[^\]{\"]*\] +)?(\d{4}-\d\d-\d\dT\S+ +)?(?=\{)").match
_between_values = re.compile(r"[\s,\[\]\ufeff]*(```.*\n?[\s\[]*)?").match
_TOTALS = re.compile(r"\W*((grand |sub)?totals?|sum|average|mean|summary)\W*", re.IGNORECASE)


def _bare(line: str) -> str:
    """A line without what `kubectl logs --prefix` and `--timestamps` put before it."""
    line = line.strip().lstrip("\ufeff")
    return line[found.end() :] if (found := _without_prefix(line)) else line


def _json_lines(lines: Iterable[str], report: Report) -> Numbered:
    for number, line in enumerate(map(_bare, lines), 1):
        if not line or line.startswith(_NOT_DATA):
            continue
        try:
            yield number, msgspec.json.decode(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            report.add(number, NOT_UTF8 if is_spoiled(line) else error)


def _json_documents(text: str, report: Report) -> Numbered:
    """One array, or values one after another as `jq` prints them. Nothing can be read past a fault."""
    decode, at, number = json.JSONDecoder().raw_decode, 0, 1
    while (gap := _between_values(text, at)) and (start := gap.end()) < len(text):
        number += text.count("\n", at, start)
        try:
            value, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{report.path} is not valid JSON: {error}") from None
        if is_spoiled(text, start, at):
            report.add(number, NOT_UTF8)
        else:
            yield number, value
        number += text.count("\n", start, at)


def _csv_rows(lines: Iterator[str], delimiter: str, width: int, number: int, report: Report) -> Numbered:
    """A quote that is never closed properly spoils its own line, and does not swallow those after it."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if (
                    len(taken) > 1
                    and delimiter == "\t"
                    and all(each.count("\t") == width - 1 for each in taken)
                ):
                    raise csv.Error
                yield number + 1, row
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            number += 1
            if delimiter == "\t":  # such files are often written with no quoting at all
                yield number, taken[0].rstrip("\n").split("\t")
            elif taken[0].count('"') % 2:
                report.add(number, "a quote is not closed")
            else:
                yield number, next(csv.reader(taken[:1], delimiter=delimiter, skipinitialspace=True))
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _is_totals(cells: Record, is_column: Callable[[str], object]) -> bool:
    """A totals row has a label and then only figures. A request whose text is "summary" has more than
    that."""
    (name, label), *others = [(name, cell) for name, cell in cells.items() if cell.strip()] or [("", "total")]
    if not _TOTALS.fullmatch(label) or any(re.search(r"[^\W\d]{4}", cell) for _, cell in others):
        return False
    has_gap = any(is_column(name) and not cell.strip() for name, cell in cells.items())
    return bool("total" in label.lower() or is_column(name) or has_gap)


def _csv_records(
    lines: Iterator[str], header_line: str, number: int, is_column: Callable[[str], object], report: Report
) -> Numbered:
    delimiter, header = _split(header_line)
    if len(named := [name for name in header if name.strip()]) != len(set(named)):
        raise InputError(
            f"{report.path}: two columns are named {max(named, key=named.count)[:40]!r}: rename one"
        )
    for line, row in _csv_rows(lines, delimiter, len(header), number, report):
        filled = [cell for cell in row if cell.strip()]
        if not filled or row == header or filled == ["```"]:
            continue
        cells = dict(zip(header, row, strict=False))
        if _TOTALS.fullmatch(filled[0]) and _is_totals(cells, is_column):
            report.left_out["of totals"] += 1
        elif any(map(is_spoiled, filled)):
            report.add(line, NOT_UTF8)
        elif any(cell.strip() for cell in row[len(header) :]):
            report.add(line, f"{len(row)} values under {len(header)} columns")
        else:
            yield line, cells


def _split(line: str) -> tuple[str, list[str]]:
    splits = {
        each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _DELIMITERS
    }
    return max(splits.items(), key=lambda split: len(split[1]))


def _values(path: Path, is_column: Callable[[str], object], report: Report) -> Numbered:
    csv.field_size_limit(1 << 30)
    lines = every_line(path)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    for number, line in enumerate(head, 1):
        bare, rest = _bare(line), itertools.chain(head[number:], lines)
        if bare == "{" or re.match(r"\[\s*(\{|$)", bare) or (bare[:1] == "{" and bare[-1] in "[{"):
            return _json_documents("\n" * (number - 1) + line + "".join(rest), report)
        if bare.startswith("{"):
            return _json_lines(itertools.chain(head, lines), report)
        if not bare.startswith(_NOT_DATA) and any(map(is_column, _split(line)[1])):
            return _csv_records(rest, line, number, is_column, report)
    if not (filled := [line for line in head if line.strip()]):
        raise InputError(f"{path} is empty")
    if any(map(is_spoiled, filled)):
        raise InputError(f"{path}: {NOT_UTF8}")
    # Its caller says what is missing, from the columns of the first record.
    widest = max(filled, key=lambda line: len(_split(line)[1]))
    return iter([(head.index(widest) + 1, dict.fromkeys(_split(widest)[1], ""))])


def read_records(
    path: Path, is_column: Callable[[str], object], report: Report
) -> Iterator[tuple[int, Record]]:
    """Yields each record with its line. A CSV file's header is the first row that has a known column."""
    for line, value in _values(path, is_column, report):
        if not isinstance(value, dict):
            report.add(line, "not a JSON object")
        elif inner := next((value[key] for key in _WRAPPERS if is_table(value.get(key))), None):
            yield from ((line, record) for record in inner)
        else:
            yield line, value
