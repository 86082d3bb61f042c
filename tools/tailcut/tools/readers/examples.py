"""Examples from a user's file: a prompt file of any shape, or a request log."""

import zlib
from pathlib import Path

from tailcut.core.errors import InputError
from tailcut.core.prompt import turns_of
from tailcut.core.timeline import Features, Timeline
from tailcut.router.predict.example import Example
from tailcut.router.predict.features import extract, restored
from tailcut.tools.readers.columns import Hints
from tailcut.tools.readers.prompts import Row
from tailcut.tools.readers.report import Report
from tailcut.tools.readers.traffic import Traffic


def example_of(row: Row) -> Example:
    opening = next((text for role, text in turns_of(row.request, row.prompt.chat) if role == "user"), "")
    family = zlib.crc32(opening[:100].encode(errors="replace"))
    return Example(extract(row.prompt), row.output_tokens or 0, row.uncut, row.source, family)


def _logged(logged: Timeline) -> Example:
    if not isinstance(logged.features, Features):
        raise ValueError("it has no hashes of its words: log with --log-features, or router.logFeatures")
    uncut = logged.ending == "completed" and logged.finish_reason != "length"
    return Example(
        restored(logged.features), (logged.output_tokens or 0) // logged.choices, uncut, logged.tenant
    )


def read_examples(path: Path, hints: Hints | None = None) -> tuple[list[Example], Report]:
    """Of a request log, an answer that was cut off counts too, as a least length."""
    traffic, examples = Traffic(path, hints), []
    traffic.keep_one_service()
    entries = [entry for entry in traffic.entries if entry.logged and entry.output_tokens]
    entries = entries or traffic.with_text(traffic.answered())
    for entry in entries:
        try:
            examples += (
                [example_of(entry.row)] if entry.row else [_logged(entry.logged)] if entry.logged else []
            )
        except ValueError as error:
            traffic.report.add(entry.line, error)
    if not examples:
        raise InputError(f"no usable rows in {traffic.report}")
    return examples, traffic.describe(entries)
