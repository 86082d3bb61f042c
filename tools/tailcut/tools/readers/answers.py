"""The lengths in a logged reply, of OpenAI's, Anthropic's or Gemini's shape, whole or as its stream."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tailcut.core.parts import BYTES_PER_TOKEN
from tailcut.tools.readers.columns import count

_GENERATED = frozenset(
    "choices candidates output message delta content parts text reasoning reasoning_content thinking summary "
    "refusal tool_calls function function_call name arguments partial_json value".split()
)
_PROMPT_COUNTS = ("prompt_tokens", "input_tokens", "promptTokenCount", "promptTokens", "inputTokens", "input")
_CACHE_COUNTS = (
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "input_cached_tokens",
    "input_cache_read",
)
"""Anthropic and Langfuse count cached tokens under these names, and not among their input tokens."""
_OUTPUT_COUNTS = (
    "completion_tokens",
    "output_tokens",
    "candidatesTokenCount",
    "completionTokens",
    "outputTokens",
    "output",
)
_CAPPED = ("length", "max_tokens", "max_output_tokens", "incomplete")
_is_a_placeholder = re.compile(
    r"[\W_]*(\w+ )?(redacted|masked|omitted)([-_ ]\w+){0,4}[\W_]*|\*{3,}", re.I
).fullmatch


@dataclass
class Answer:
    """What a log says of one answer."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    is_estimate: bool = False
    is_capped: bool = False
    has_failed: bool = False
    created: Any = None
    model: Any = None


def unpacked(value: Any) -> Any:
    """JSON that a log or a CSV cell holds as a string. Any other string is left as it is."""
    if not isinstance(value, str):
        return value
    try:
        if value.startswith(("data:", "event:")):
            return [
                msgspec.json.decode(line[5:])
                for line in value.splitlines()
                if line.startswith(("data: {", "data:{"))
            ]
        return msgspec.json.decode(value) if value.lstrip().startswith(("{", "[")) else value
    except ValueError:
        return value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        for name, inner in value.items():
            if name in ("input", "arguments", "functionCall") and isinstance(inner, dict):
                yield msgspec.json.encode(inner).decode()
            elif name in _GENERATED and not (name == "reasoning" and value.get("reasoning_content")):
                yield from _texts(inner)


def is_redacted(value: Any) -> bool:
    """Whether a log has put a placeholder, such as [REDACTED], in place of all its text."""
    texts = (text for text in _texts(value) if text)
    first = next(texts, "")
    return all(len(text) < 60 and _is_a_placeholder(text) for text in itertools.chain([first], texts))


def estimate(answer: Any) -> int | None:
    """Estimates an answer's tokens from all that was generated: text, reasoning and tool calls."""
    size = sum(len(text.encode(errors="replace")) for text in _texts(answer))
    return max(1, size // BYTES_PER_TOKEN) if size and not is_redacted(answer) else None


def is_capped(reason: Any) -> bool:
    return str(reason).lower() in _CAPPED


def take_usage(answer: Answer, usage: Any) -> None:
    if not isinstance(usage, dict):
        return

    def counts(*names: str) -> list[int]:
        return [count(usage[name], name) for name in names if usage.get(name) is not None]

    if prompt := counts(*_PROMPT_COUNTS):
        answer.prompt_tokens = prompt[0] + sum(counts(*_CACHE_COUNTS)) * ("prompt_tokens" not in usage)
    if output := counts(*_OUTPUT_COUNTS):
        # Some count reasoning only in the total.
        beyond_prompt = [
            total - (answer.prompt_tokens or total)
            for total in counts("total_tokens", "totalTokenCount", "total")
        ]
        answer.output_tokens, answer.is_estimate = max(output[:1] + beyond_prompt), False


def _is_reply(value: Any) -> bool:
    marks = (
        "choices",
        "usage",
        "usageMetadata",
        "candidates",
        "body",
        "status_code",
        "object",
        "role",
        "delta",
    )
    is_error = isinstance(value, dict) and isinstance(value.get("error"), dict)
    is_an_envelope = isinstance(value, dict) and type(value.get("status")) is int
    return is_error or is_an_envelope or (isinstance(value, dict) and any(mark in value for mark in marks))


def answer_in(given: Any) -> Answer:
    """`given` is a reply, or only its text, which may itself be JSON."""
    parts = value if isinstance(value := unpacked(given), list) else [value]
    if not any(map(_is_reply, parts)):
        text = (
            given if isinstance(given, str) else "".join(_texts(given)) or msgspec.json.encode(given).decode()
        )
        return Answer(output_tokens=estimate(text), is_estimate=True)
    parts = [part for part in parts if isinstance(part, dict)]
    replies = [unpacked(part.get("body", part)) for part in parts]
    answer = Answer(output_tokens=estimate(replies), is_estimate=True)
    answer.has_failed = any(
        str(part.get("status_code") or part.get("status"))[:1] in ("4", "5") for part in parts
    )
    for reply in replies:
        reply = reply.get("response") or reply
        for holder in (reply.get("message") or {}, reply):
            take_usage(
                answer, isinstance(holder, dict) and (holder.get("usage") or holder.get("usageMetadata"))
            )
        reasons = [choice.get("finish_reason") for choice in reply.get("choices") or ()]
        answer.is_capped |= any(map(is_capped, [*reasons, reply.get("stop_reason"), reply.get("status")]))
        answer.has_failed |= bool(reply.get("error")) or reply.get("object") == "error"
        answer.has_failed |= reply.get("object") == "list"  # embeddings, which have no output
        answer.model = answer.model or reply.get("model")
        answer.created = answer.created or reply.get("created") or reply.get("created_at")
    return answer
