"""Traces: arrival times and lengths without text. Azure's, Mooncake's, our request log, and their like."""

import contextlib
import math
import re
import statistics
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from dateutil import parser as dates

from tailcut.core.errors import InputError
from tailcut.core.files.text import BadRows, count, plain_name, read_records
from tailcut.core.tiers import FLEX

_SPELLINGS = {
    "time": "timestamp time ts datetime date arrival arrivaltime arrivedat starttime created createdat",
    "time_s": "timestamps times seconds arrivals",
    "time_ms": "timestampms timems arrivalms",
    "prompt": "contexttokens prompttokens inputtokens inputlength inputlen promptlength requesttokens",
    "output": "generatedtokens outputtokens completiontokens outputlength outputlen responsetokens",
    "blocks": "hashids",
    "predicted": "predictedtokens",
    "p90": "predictedp90",
    "ending": "ending",
    "tier": "tier",
}
_FIELDS = {spelling: field for field, spellings in _SPELLINGS.items() for spelling in spellings.split()}
BLOCK_TOKENS = 512
"""Of Mooncake's hash_ids."""


@dataclass(slots=True)
class Entry:
    """One request of a trace."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    block_ids: list[int]
    prediction: tuple[int, int] | None
    """What the router predicted at the time, in a request log."""


class _Clock:
    """Reads the times of one file."""

    def __init__(self, texts: list[str]) -> None:
        pairs = [m for text in texts if (m := re.match(r"(\d\d?)[/.-](\d\d?)[/.-]\d{2,4}\b", text))]
        self._day_first = any(int(pair[1]) > 12 for pair in pairs)
        days = {(int(pair[1]), int(pair[2])) for pair in pairs}
        self.ambiguous = len(days) > 1 and all(max(day) <= 12 for day in days)

    def seconds(self, text: str) -> float:
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(text.replace(",", "."))):
                return number
        try:
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                if ":" not in text:
                    raise
                moment = dates.parse(text, dayfirst=self._day_first and not re.match(r"\d{4}", text))
        except (ValueError, OverflowError):
            raise ValueError(f"{text[:40]!r} is neither a number nor a date with a time") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    usage = record.get("usage")
    named = [*(usage.items() if isinstance(usage, dict) else ()), *record.items()]
    return {
        _FIELDS[name]: v for key, v in named if (name := plain_name(key)) in _FIELDS and v not in (None, "")
    }


def _time_of(fields: dict[str, Any]) -> str:
    return str(fields.get("time", fields.get("time_s", fields.get("time_ms", "")))).strip()


def _entry(fields: dict[str, Any], clock: _Clock) -> Entry:
    for field, name in (("prompt", "prompt_tokens"), ("output", "output_tokens")):
        if field not in fields:
            raise ValueError(f"no {name}")
    if not (time := _time_of(fields)):
        raise ValueError("no timestamp")
    blocks = fields.get("blocks", [])
    blocks = re.findall(r"\d+", blocks) if isinstance(blocks, str) else blocks
    if not isinstance(blocks, list):
        raise ValueError("hash_ids must be a list")
    predicted = count(fields["predicted"], "predicted_tokens") if "predicted" in fields else 0
    return Entry(
        clock.seconds(time),
        max(1, count(fields["prompt"], "prompt_tokens")),
        max(1, count(fields["output"], "output_tokens")),
        [block if type(block) is int else count(block, "hash_ids") for block in blocks],
        (predicted, count(fields.get("p90", predicted), "predicted_p90")) if predicted else None,
    )


def _units_per_second(first: dict[str, Any], entries: list[Entry], path: Path) -> float:
    """From the column's name, the size of an epoch time, or Mooncake's format. Otherwise seconds."""
    typical = statistics.median(entry.at_s for entry in entries)
    if typical > 1e11:
        return float(1000 ** min(3, math.ceil(math.log(typical / 1e11, 1000))))
    if "time_ms" in first or ("blocks" in first and "time_s" not in first):
        return 1000
    times = [entry.at_s for entry in entries]
    if "time" in first and typical < 1e9 and max(times) - min(times) > 30 * len(times) > 3000:
        raise InputError(f"{path}: are its times seconds? Name the column timestamp_s or timestamp_ms")
    return 1


def kind_of(path: Path) -> Literal["prompts", "trace", "sessions"]:
    """A trace has lengths in place of text, and a session has requests of its own."""
    columns = {*_FIELDS, "prompt", "messages"}
    first = next((record for _, record in read_records(path, columns, BadRows(path))), {})
    if isinstance(first.get("requests"), list):
        return "sessions"
    return (
        "prompts"
        if {"prompt", "messages", "conversations", "request"} & set(map(plain_name, first))
        else "trace"
    )


def read_trace(path: Path) -> tuple[list[Entry], BadRows]:
    """In order of time. Of a request log, flex work is left out, and so is what never finished."""
    bad, entries = BadRows(path), []
    records = [(line, _fields(record)) for line, record in read_records(path, _FIELDS, bad)]
    clock = _Clock([_time_of(fields) for _, fields in records])
    if clock.ambiguous:
        raise InputError(f"{path}: its dates could be day-first or month-first; write them as 2026-01-31")
    for line, fields in records:
        try:
            if fields.get("ending", "completed") == "completed" and fields.get("tier") != FLEX:
                entries.append(_entry(fields, clock))
        except ValueError as error:
            bad.add(line, error)
    if not entries:
        raise InputError(f"no usable rows in {bad or path}")
    units = _units_per_second(records[0][1], entries, path)
    entries.sort(key=lambda entry: entry.at_s)
    start = entries[0].at_s
    for entry in entries:
        entry.at_s = (entry.at_s - start) / units
    return entries, bad
