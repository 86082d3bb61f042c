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
MAX_MEDIA = 4096
_MEDIA_TOKENS = 768
_SIGNALS = (
    "response_format",
    "structured_outputs",
    "tool_choice",
    "stop",
    "reasoning_effort",
    "reasoning",
    "thinking",
    "chat_template_kwargs",
    "verbosity",
    "ignore_eos",
)

Prefix = list[tuple[int, int]]
"""(key, tokens) at growing lengths. Two prompts with one key in common share that many leading tokens."""


class Prompt(msgspec.Struct):
    """What routing and prediction know of a request's text."""

    chat: bool
    chars: int
    messages: int
    head: str
    """The start of the last message."""
    tail: str
    """Its end, without what `head` has."""
    last_chars: int
    system_head: str
    system_chars: int
    answer_chars: list[int]
    """Of the latest earlier answers, oldest first."""
    previous_chars: int
    """Of the user's message before the last."""
    max_tokens: int | None
    choices: int
    media: int
    """Images and other parts that are not text, in the last message."""
    tools: int
    tags: list[str]
    """What else bears on the answer's length: its system prompt, tools, format, stops and reasoning."""

    # These take a pass over the whole text, which prediction has no need of.
    tokens: int = 0
    prefix: Prefix = []
    digest: int = 0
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


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and not isinstance(part.get("text"), str) and "content" not in part


def _check_media(content: list[Any]) -> None:
    """Each stands as filler, so a small body could otherwise grow without bound."""
    media, level = 0, content
    while level:
        media += sum(map(_is_media, level))
        inner = (part.get("content") if isinstance(part, dict) else part for part in level)
        level = [part for parts in inner if isinstance(parts, list) for part in parts]
    if media > MAX_MEDIA:
        raise _invalid(f"{media} images and other parts without text are over the limit of {MAX_MEDIA}")


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return text_of(part)
    if isinstance(text := part.get("text"), str):
        return text
    if "content" in part:  # the result of a tool, on /v1/messages
        inner = part["content"]
        return text_of(inner) if isinstance(inner, str | list) else ""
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
        _check_media([request["prompt"]])
        return [("user", text_of(request["prompt"]))]
    messages = request.get("messages")
    if not isinstance(messages, list) or not messages:
        raise _invalid("messages must be a list with at least one message")
    if len(messages) > MAX_MESSAGES:
        raise _invalid(f"{len(messages)} messages are over the limit of {MAX_MESSAGES}")
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        raise _invalid("each message must be an object with a role")
    _check_media([parts for message in messages if isinstance(parts := message.get("content"), list)])
    return [(message["role"], _message_text(message)) for message in messages]


def _message_text(message: dict[str, Any]) -> str:
    text = text_of(message.get("content"))
    return text + msgspec.json.encode(calls).decode() if (calls := message.get("tool_calls")) else text


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(msgspec.json.encode(value)):x}"


def _tags(request: dict[str, Any], system: str, last_role: str) -> list[str]:
    tags = [f"{name}={_checksum(request[name])}" for name in _SIGNALS if request.get(name) is not None]
    if system:
        tags.append(f"system={_checksum(system[:EDGE_CHARS])}")
    if isinstance(tools := request.get("tools"), list) and tools:
        named = (tool.get("function", tool) for tool in tools[:16] if isinstance(tool, dict))
        tags += [
            "tools",
            f"tools={_checksum([tool.get('name') for tool in named if isinstance(tool, dict)])}",
        ]
    return tags if last_role == "user" else [*tags, f"last={last_role[:16]}"]


def prompts_of(request: dict[str, Any]) -> list[Any]:
    """The prompts of a completions request, which may hold a list of them."""
    prompt = request["prompt"]
    return prompt if isinstance(prompt, list) and type(prompt[0]) is not int else [prompt]


def summarise(request: dict[str, Any], turns: list[tuple[str, str]], *, chat: bool) -> Prompt:
    """What prediction reads. It takes no longer for longer texts."""
    last = turns[-1][1]
    system = turns[0][1] if turns[0][0] in ("system", "developer") else ""
    answers = [len(text) for role, text in turns if role == "assistant"]
    parts, tools = request["messages"][-1].get("content") if chat else None, request.get("tools")
    caps = [whole_number(request, n, 0, MAX_OUTPUT_TOKENS) for n in ("max_completion_tokens", "max_tokens")]
    choices = (whole_number(request, "n", 1, MAX_CHOICES) or 1) * (1 if chat else len(prompts_of(request)))
    if choices > MAX_CHOICES:
        raise _invalid(f"{choices} choices are over the limit of {MAX_CHOICES}")
    return Prompt(
        chat=chat,
        chars=sum([len(text) for _, text in turns]),
        messages=len(turns),
        head=last[:EDGE_CHARS],
        tail=last[max(EDGE_CHARS, len(last) - EDGE_CHARS) :],
        last_chars=len(last),
        system_head=system[: EDGE_CHARS // 2],
        system_chars=len(system),
        answer_chars=answers[-16:],
        previous_chars=next((len(text) for role, text in reversed(turns[:-1]) if role == "user"), 0),
        max_tokens=caps[1] if caps[0] is None or not chat else caps[0],
        choices=choices,
        media=sum(map(_is_media, parts)) if isinstance(parts, list) else 0,
        tools=len(tools) if isinstance(tools, list) else 0,
        tags=_tags(request, system, turns[-1][0]),
    )


def read_prompt(request: dict[str, Any], *, chat: bool) -> Prompt:
    """Checks the fields that routing depends on. The rest are the engine's to check."""
    turns = turns_of(request, chat)
    prompt = summarise(request, turns, chat=chat)
    data = "".join([f"{role}\n{text}\n" for role, text in turns]).encode(errors="replace")
    if tools := request.get("tools"):
        data = msgspec.json.encode(tools) + data
    prompt.tokens, prompt.prefix = len(data) // BYTES_PER_TOKEN + 1, _prefix(data)
    prompt.digest = len(data) << 32 | zlib.crc32(data)
    return prompt
