"""Prompt files: rows with `messages` or `prompt`, and `output_tokens` where the answer's length is known.

Logs of OpenAI calls, ShareGPT conversations and transcripts that end in an answer are read into the same
rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tailcut.core.endings import RequestError
from tailcut.core.errors import InputError
from tailcut.core.files.text import BadRows, count, plain_name, read_records
from tailcut.core.parts import BYTES_PER_TOKEN, text_of
from tailcut.core.prompt import Prompt, read_prompt

COLUMNS = ("prompt", "messages", "conversations")
_NAMES = {
    "messages": "messages",
    "prompt": "prompt",
    "conversations": "conversations",
    "maxtokens": "max_tokens",
    "outputtokens": "output_tokens",
    "completiontokens": "output_tokens",
    "generatedtokens": "output_tokens",
    "prompttokens": "prompt_tokens",
    "finishreason": "finish_reason",
    "source": "source",
    "request": "request",
    "body": "request",
    "response": "response",
    "completion": "response",
    "output": "response",
    "answer": "response",
    "usage": "usage",
}
_NOT_FOR_THE_ENGINE = ("task", "model", "stream", "stream_options")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}


@dataclass(slots=True)
class Row:
    """One request of a prompt file."""

    line: int
    request: dict[str, Any]
    prompt: Prompt
    output_tokens: int | None
    prompt_tokens: int | None
    source: str
    uncut: bool = True
    """False when the answer was cut at a cap."""


def _named(record: dict[str, Any]) -> dict[str, Any]:
    fields = {
        _NAMES.get(plain_name(key), key): value
        for key, value in record.items()
        if key and value not in (None, "") and key not in _NOT_FOR_THE_ENGINE
    }
    for name in ("messages", "conversations", "request", "usage"):
        if isinstance(fields.get(name), str) and fields[name].lstrip().startswith(("[", "{")):
            fields[name] = msgspec.json.decode(fields[name])
    return fields


def _estimate(answer: Any) -> int:
    return max(1, len(text_of(answer).encode(errors="replace")) // BYTES_PER_TOKEN)


def _labels(response: Any, usage: Any) -> dict[str, Any]:
    """From the usage where there is one, since it counts hidden reasoning. Otherwise from the text."""
    labels: dict[str, Any] = {}
    if isinstance(response, str):
        labels["output_tokens"] = _estimate(response)
    elif isinstance(response, dict):
        response = response.get("body", response)
        usage, choices = usage or response.get("usage"), response.get("choices")
        if choices:
            said = choices[0].get("message") or {}
            labels["output_tokens"] = _estimate(said.get("content") or choices[0].get("text"))
            labels["finish_reason"] = choices[0].get("finish_reason")
    return labels | {k: v for k, v in _named(usage or {}).items() if k in ("output_tokens", "prompt_tokens")}


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    fields = {key.lower(): value for key, value in message.items()}
    role = str(fields.get("from") or fields.get("role") or "").lower()
    return {"role": _ROLES.get(role, role), "content": fields.get("value", fields.get("content"))}


def _requests(record: dict[str, Any], labelled: bool) -> Iterator[dict[str, Any]]:
    fields = _named(record)
    labels = _labels(fields.pop("response", None), fields.pop("usage", None))
    if isinstance(inner := fields.pop("request", None), dict):
        fields = _named(inner.get("body", inner)) | {k: v for k, v in fields.items() if k in _NAMES.values()}
    fields = labels | fields
    if turns := fields.pop("conversations", None):
        fields = {"messages": list(map(_turn, turns)), "source": fields.get("source", "")}
    messages = fields.get("messages")
    if (turns or labelled) and "output_tokens" not in fields and isinstance(messages, list):
        answers = [at for at, message in enumerate(messages) if at and message.get("role") == "assistant"]
        if answers and (turns or answers[-1] == len(messages) - 1):
            for at in answers:
                yield fields | {
                    "messages": messages[:at],
                    "output_tokens": _estimate(messages[at].get("content")),
                }
            return
    yield fields


def _row(line: int, request: dict[str, Any], labelled: bool) -> Row:
    for name in ("output_tokens", "prompt_tokens", "max_tokens"):
        if name in request:
            request[name] = count(request[name], name)
    if "messages" not in request and "prompt" not in request:
        raise ValueError("no messages or prompt")
    if labelled and "output_tokens" not in request:
        raise ValueError("no output_tokens, usage or response")
    tokens, prompt_tokens = request.pop("output_tokens", None), request.pop("prompt_tokens", None)
    source, capped = str(request.pop("source", "")), str(request.pop("finish_reason", "")).lower() == "length"
    prompt = read_prompt(request, chat="messages" in request)
    tokens = tokens and tokens // prompt.choices
    capped = capped or bool(tokens and tokens == prompt.max_tokens)
    return Row(line, request, prompt, tokens, prompt_tokens, source, not capped)


def rows_of(records: Iterable[tuple[int, dict[str, Any]]], bad: BadRows, *, labelled: bool) -> list[Row]:
    rows = []
    for line, record in records:
        try:
            rows += [_row(line, request, labelled) for request in _requests(record, labelled)]
        except (ValueError, RequestError) as error:
            bad.add(line, error)
        except (AttributeError, TypeError, KeyError, RecursionError):
            bad.add(line, "its messages, request or response do not have the usual shape")
    return rows


def read_rows(path: Path, *, labelled: bool) -> tuple[list[Row], BadRows]:
    """The usable rows, and the others. With `labelled`, a row needs the length of its answer."""
    bad = BadRows(path)
    if not (rows := rows_of(read_records(path, COLUMNS, bad), bad, labelled=labelled)):
        raise InputError(f"no usable rows in {bad or path}")
    return rows, bad
