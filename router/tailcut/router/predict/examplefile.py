"""Examples from a user's file: a prompt file of any shape, or a request log."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailcut.core.errors import InputError
from tailcut.core.files.prompts import COLUMNS, Row, rows_of
from tailcut.core.files.text import BadRows, read_records
from tailcut.core.prompt import turns_of
from tailcut.core.timeline import Features, timeline_of
from tailcut.router.predict.example import Example
from tailcut.router.predict.features import extract, restored


def example_of(row: Row) -> Example:
    opening = next((text for role, text in turns_of(row.request, row.prompt.chat) if role == "user"), "")
    family = zlib.crc32(opening[:100].encode(errors="replace"))
    return Example(extract(row.prompt), row.output_tokens or 0, row.uncut, row.source, family)


def _logged(record: dict[str, Any]) -> Iterator[Example]:
    """A request that gave no token, as a refused one, has nothing to teach and is no bad row."""
    entry = timeline_of(record)
    if entry.output_tokens:
        if not isinstance(entry.features, Features):
            raise ValueError("it was logged without features")
        uncut = entry.ending == "completed" and entry.finish_reason != "length"
        yield Example(restored(entry.features), entry.output_tokens // entry.choices, uncut, entry.tenant)


def read_examples(path: Path) -> tuple[list[Example], BadRows]:
    examples, bad = [], BadRows(path)
    for line, record in read_records(path, COLUMNS, bad):
        if "timings_ms" not in record:
            examples += [example_of(row) for row in rows_of([(line, record)], bad, labelled=True)]
            continue
        try:
            examples += _logged(record)
        except ValueError as error:
            bad.add(line, error)
    if not examples:
        raise InputError(f"no usable rows in {bad or path}")
    return examples, bad
