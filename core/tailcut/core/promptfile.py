"""Prompt files: rows with `messages` or `prompt`, and `output_tokens` where the answer's length is known."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tailcut.core.endings import RequestError
from tailcut.core.errors import InputError
from tailcut.core.prompt import Prompt, read_prompt
from tailcut.core.textfile import BadRows, count, plain_name, read_records

_NAMES = {
    "messages": "messages",
    "prompt": "prompt",
    "maxtokens": "max_tokens",
    "outputtokens": "output_tokens",
    "completiontokens": "output_tokens",
    "prompttokens": "prompt_tokens",
    "source": "source",
}
_NOT_FOR_THE_ENGINE = ("task", "model", "stream", "stream_options")


@dataclass(slots=True)
class Row:
    line: int
    request: dict[str, Any]
    prompt: Prompt
    output_tokens: int | None
    prompt_tokens: int | None
    source: str


def _row(line: int, record: dict[str, Any], labelled: bool) -> Row:
    request = {
        _NAMES.get(plain_name(key), key): value
        for key, value in record.items()
        if key and value not in (None, "") and key not in _NOT_FOR_THE_ENGINE
    }
    for name in ("output_tokens", "prompt_tokens", "max_tokens"):
        if name in request:
            request[name] = count(request[name], name)
    if isinstance(request.get("messages"), str):
        request["messages"] = msgspec.json.decode(request["messages"])
    if labelled and "output_tokens" not in request:
        raise ValueError("no output_tokens")
    if "messages" not in request and "prompt" not in request:
        raise ValueError("no messages or prompt")
    labels = request.pop("output_tokens", None), request.pop("prompt_tokens", None)
    source = str(request.pop("source", ""))
    return Row(line, request, read_prompt(request, chat="messages" in request), *labels, source)


def read_rows(path: Path, *, labelled: bool) -> tuple[list[Row], BadRows]:
    """The usable rows, and the others. With `labelled`, a row needs `output_tokens`."""
    rows, bad = [], BadRows(path)
    for line, record in read_records(path, ("prompt", "messages"), bad):
        try:
            rows.append(_row(line, record, labelled))
        except (ValueError, RequestError) as error:
            bad.add(line, error)
    if not rows:
        raise InputError(f"no usable rows in {bad or path}")
    return rows, bad
