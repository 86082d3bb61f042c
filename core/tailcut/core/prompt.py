"""What Tailcut reads from an OpenAI request: a summary whose size does not grow with the prompt."""

import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError

BYTES_PER_TOKEN = 4
"""The router has no tokenizer, so prompt tokens are estimated."""
EDGE_CHARS = 256
MAX_MESSAGES = 20_000
MAX_OUTPUT_TOKENS = 1 << 24
MAX_CHOICES = 1024
_MEDIA_TOKENS = 768

Prefix = list[tuple[int, int]]
"""(key, tokens) at growing lengths. Two prompts with one key in common share that many leading tokens."""


class Prompt(msgspec.Struct):
    chat: bool
    tokens: int
    messages: int
    head: str
    """The start of the last message."""
    tail: str
    """Its end, without what `head` has."""
    last_chars: int
    system_head: str
    system_chars: int
    earlier_answers: int
    earlier_answer_chars: int
    last_answer_chars: int
    max_tokens: int | None
    choices: int
    prefix: Prefix
    digest: int
    """Identifies the whole prompt."""


def _invalid(message: str) -> RequestError:
    return RequestError(Ending.INVALID, message)


def whole_number(request: dict[str, Any], name: str, low: int, high: int) -> int | None:
    value = request.get(name)
    if value is None:
        return None
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not low <= value <= high:
        raise _invalid(f"{name} must be a whole number from {low} to {high}")
    return value


def text_of(content: Any) -> str:
    """The text of a message's content or a prompt. An image or a token id stands as filler of its size."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if not isinstance(content, list):
        raise _invalid("a prompt or a message's content must be a string or a list")
    if content and type(content[0]) is int:
        if set(map(type, content)) != {int}:
            raise _invalid("a prompt of token ids must hold only whole numbers")
        return "".join([f"{token % 4096:03x} " for token in content])
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return text_of(part)
    if isinstance(text := part.get("text"), str):
        return text
    return f"{zlib.crc32(msgspec.json.encode(part)):08x}".ljust(_MEDIA_TOKENS * BYTES_PER_TOKEN)


def prefix_lengths(tokens: int) -> Iterator[int]:
    """Where a prompt is keyed: in steps of a tenth, so that a million tokens take under a hundred keys."""
    length = 128
    while length <= tokens:
        yield length
        length += max(64, length // 10)


def _prefix(data: bytes) -> Prefix:
    view, start, crc, prefix = memoryview(data), 0, 0, []
    for tokens in prefix_lengths(len(data) // BYTES_PER_TOKEN):
        crc = zlib.crc32(view[start : (start := tokens * BYTES_PER_TOKEN)], crc)
        prefix.append((tokens << 32 | crc, tokens))
    return prefix


def turns_of(request: dict[str, Any], chat: bool) -> list[tuple[str, str]]:
    """The request's (role, text) pairs."""
    if not chat:
        if request.get("prompt") in (None, []):
            raise _invalid("prompt is required")
        return [("user", text_of(request["prompt"]))]
    messages = request.get("messages")
    if not isinstance(messages, list) or not messages:
        raise _invalid("messages must be a list with at least one message")
    if len(messages) > MAX_MESSAGES:
        raise _invalid(f"{len(messages)} messages are over the limit of {MAX_MESSAGES}")
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        raise _invalid("each message must be an object with a role")
    return [(message["role"], text_of(message.get("content"))) for message in messages]


def prompts_of(request: dict[str, Any]) -> list[Any]:
    """The prompts of a completions request, which may hold a list of them."""
    prompt = request["prompt"]
    return prompt if isinstance(prompt, list) and type(prompt[0]) is not int else [prompt]


def read_prompt(request: dict[str, Any], *, chat: bool) -> Prompt:
    """Checks the fields that routing depends on. The rest are the engine's to check."""
    turns = turns_of(request, chat)
    last = turns[-1][1]
    system = turns[0][1] if turns[0][0] in ("system", "developer") else ""
    answers = [len(text) for role, text in turns if role == "assistant"]
    data = "".join([f"{role}\n{text}\n" for role, text in turns]).encode(errors="replace")
    if tools := request.get("tools"):
        data = msgspec.json.encode(tools) + data
    caps = [whole_number(request, n, 0, MAX_OUTPUT_TOKENS) for n in ("max_completion_tokens", "max_tokens")]
    choices = (whole_number(request, "n", 1, MAX_CHOICES) or 1) * (1 if chat else len(prompts_of(request)))
    if choices > MAX_CHOICES:
        raise _invalid(f"{choices} choices are over the limit of {MAX_CHOICES}")
    return Prompt(
        chat=chat,
        tokens=len(data) // BYTES_PER_TOKEN + 1,
        messages=len(turns),
        head=last[:EDGE_CHARS],
        tail=last[max(EDGE_CHARS, len(last) - EDGE_CHARS) :],
        last_chars=len(last),
        system_head=system[: EDGE_CHARS // 2],
        system_chars=len(system),
        earlier_answers=len(answers),
        earlier_answer_chars=sum(answers),
        last_answer_chars=answers[-1] if answers else 0,
        max_tokens=caps[1] if caps[0] is None else caps[0],
        choices=choices,
        prefix=_prefix(data),
        digest=len(data) << 32 | zlib.crc32(data),
    )
