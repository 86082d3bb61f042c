"""What Tailcut reads from an OpenAI request: a summary whose size does not grow with the prompt."""

import re
import string
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.parts import BYTES_PER_TOKEN, MEDIA_TOKENS, Parts, is_media

EDGE_CHARS = 256
MAX_MESSAGES = 20_000
MAX_OUTPUT_TOKENS = 1 << 24
MAX_CHOICES = 1024
_OTHER_SPACES = re.compile("[\u00a0\u1680\u2000-\u200a\u202f\u205f]")
_LEAST_KEYED_TOKENS = 128
_MOST_TURNS_KEYED = 1000
_BEFORE_THE_MESSAGES = ("tools", "functions", "documents")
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


_DIGIT, _MARK, _WIDE = b"0", b".", b"~"
_KIND_OF_BYTE = b"".join(
    _WIDE
    if byte > 127
    else _DIGIT
    if chr(byte).isdigit()
    else _MARK
    if chr(byte) in string.punctuation + "\n"
    else b"a"
    for byte in range(256)
)


class Makeup(NamedTuple):
    """What a prompt is made of. Each kind has its own number of tokens, which depends on the model."""

    plain_bytes: float = 0
    """Letters and spaces."""
    digits: float = 0
    marks: float = 0
    wide_bytes: float = 0
    """Of characters outside ASCII."""
    media: float = 0
    messages: float = 0
    chats: float = 0
    """1 for a chat, which its template adds to."""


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
    """At four bytes each, as are those of `prefix`."""
    makeup: Makeup = Makeup()
    token_ids: int = 0
    """Tokens that were given as such, and are not in `makeup`."""
    longest_share: float = 1.0
    """Where there are several prompts, as for embeddings, the share of the tokens in the longest."""
    prefix: Prefix = []
    digest: int = 0
    """Identifies the whole prompt."""
    opening: int = 0
    """Identifies its turns up to the user's first, which every later turn of a conversation repeats."""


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


def pairs_in(new: float, cached: float) -> float:
    """Pairs of a new prompt token and an earlier one. Attention's time in a prefill grows with them."""
    return new * (cached + new / 2)


def prefix_lengths(tokens: int) -> Iterator[int]:
    """Where a prompt is keyed: every 64 tokens at first, every 512 at 100,000, and 700 times in a million."""
    length = _LEAST_KEYED_TOKENS
    while length <= tokens:
        yield length
        length += max(64, min(length // 10, 512), length // 200)


def _keyed(data: bytes, lengths: Iterable[int], cache_salt: Any) -> Prefix:
    """`lengths` are in tokens, and ascend."""
    view, start, prefix = memoryview(data), 0, []
    crc = zlib.crc32(msgspec.json.encode(cache_salt)) if cache_salt else 0
    for tokens in lengths:
        crc = zlib.crc32(view[start : (start := tokens * BYTES_PER_TOKEN)], crc)
        prefix.append((tokens << 32 | crc, tokens))
    return prefix


def _lengths_to_key(turns: list[tuple[str, str]], encoded: list[bytes], size: int) -> list[int]:
    """A chat is also keyed at its end, and wherever an earlier request of it ended: before each answer. So a
    turn is told from its neighbours however little it adds to a long system prompt."""
    ends, at = [], size - sum(map(len, encoded))
    for (role, _), (next_role, _), text in zip(turns, turns[1:], encoded, strict=False):
        at += len(text)
        if next_role == "assistant" != role:
            ends.append(at // BYTES_PER_TOKEN)
    tokens = size // BYTES_PER_TOKEN
    own = (end for end in (*ends[:_MOST_TURNS_KEYED], tokens) if end >= _LEAST_KEYED_TOKENS)
    return sorted({*prefix_lengths(tokens), *own})


def turns_of(request: dict[str, Any], chat: bool, parts: Parts | None = None) -> list[tuple[str, str]]:
    """The request's (role, text) pairs."""
    parts = parts or Parts()
    if not chat:
        if request.get("prompt") in (None, []):
            raise _invalid("prompt is required")
        return [("user", parts.text_of(request["prompt"]))]
    messages = request.get("messages")
    if not isinstance(messages, list) or not messages:
        raise _invalid("messages must be a list with at least one message")
    if len(messages) > MAX_MESSAGES:
        raise _invalid(f"{len(messages)} messages are over the limit of {MAX_MESSAGES}")
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        raise _invalid("each message must be an object with a role")
    return [(message["role"], _message_text(message, parts)) for message in messages]


def led_by(system: Any, messages: Any) -> Any:
    """The messages, after a system prompt that was given apart from them."""
    if system and isinstance(messages, list):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _message_text(message: dict[str, Any], parts: Parts) -> str:
    text = parts.text_of(message.get("content"))
    if isinstance(reasoning := message.get("reasoning") or message.get("reasoning_content"), str):
        text = reasoning + text
    calls = message.get("tool_calls") or message.get("function_call")
    return text + msgspec.json.encode(calls).decode() if calls else text


def _plain_spaces(text: str) -> str:
    """Word processors and web pages put in spaces that look the same, such as the no-break space."""
    return text if text.isascii() else _OTHER_SPACES.sub(" ", text)


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(msgspec.json.encode(value)):x}"


def _tags(request: dict[str, Any], system: str, last_role: str) -> list[str]:
    tags = [f"{name}={_checksum(request[name])}" for name in _SIGNALS if request.get(name) is not None]
    if system:
        tags.append(f"system={_checksum(_plain_spaces(system[:EDGE_CHARS]))}")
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
        head=_plain_spaces(last[:EDGE_CHARS]),
        tail=_plain_spaces(last[max(EDGE_CHARS, len(last) - EDGE_CHARS) :]),
        last_chars=len(last),
        system_head=_plain_spaces(system[: EDGE_CHARS // 2]),
        system_chars=len(system),
        answer_chars=answers[-16:],
        previous_chars=next((len(text) for role, text in reversed(turns[:-1]) if role == "user"), 0),
        max_tokens=caps[1] if caps[0] is None or not chat else caps[0],
        choices=choices,
        media=sum(map(is_media, parts)) if isinstance(parts, list) else 0,
        tools=len(tools) if isinstance(tools, list) else 0,
        tags=_tags(request, system, turns[-1][0]),
    )


def _preamble(request: dict[str, Any]) -> bytes:
    """What a chat template puts before the messages."""
    listed = [
        each for name in _BEFORE_THE_MESSAGES if isinstance(request.get(name), list) for each in request[name]
    ]
    read = [
        {name: value for name, value in each.items() if name != "cache_control"}
        if isinstance(each, dict)
        else each
        for each in listed
    ]
    return msgspec.json.encode(read) if read else b""


def _makeup(data: bytes, parts: Parts, messages: int, *, chat: bool) -> Makeup:
    if parts.token_ids and not chat:
        return Makeup()
    kinds = data.translate(_KIND_OF_BYTE)
    digits, marks, wide = kinds.count(_DIGIT), kinds.count(_MARK), kinds.count(_WIDE)
    plain = max(0, len(data) - digits - marks - wide - parts.media * MEDIA_TOKENS * BYTES_PER_TOKEN)
    return Makeup(plain, digits, marks, wide, parts.media, messages if chat else 0, int(chat))


def _longest_share(request: dict[str, Any]) -> float:
    prompts = prompts_of(request)
    if (
        len(prompts) == 1 and isinstance(prompts[0], list) and prompts[0]
    ):  # an input of several, as one prompt
        prompts = prompts_of({"prompt": prompts[0]})
    sizes = [len(each) for each in prompts if isinstance(each, str | list)]
    return max(sizes) / sum(sizes) if any(sizes) else 1.0


def read_prompt(request: dict[str, Any], *, chat: bool, block_tokens: int = 0) -> Prompt:
    """Checks the fields that routing depends on. The rest are the engine's to check.

    With `block_tokens`, the prefix is in blocks of that size, as an engine caches it.
    """
    parts = Parts()
    turns = turns_of(request, chat, parts)
    prompt = summarise(request, turns, chat=chat)
    encoded = [f"{role}\n{text}\n".encode(errors="replace") for role, text in turns]
    data = _preamble(request) + b"".join(encoded)
    first_asked = next((number for number, (role, _) in enumerate(turns) if role == "user"), 0)
    prompt.opening = zlib.crc32(b"".join(encoded[: first_asked + 1]))
    prompt.tokens = len(data) // BYTES_PER_TOKEN + 1
    prompt.makeup = _makeup(data, parts, len(turns), chat=chat)
    prompt.token_ids = 0 if chat else parts.token_ids
    prompt.longest_share = 1.0 if chat else _longest_share(request)
    lengths: Iterable[int] = prefix_lengths(prompt.tokens - 1)
    if block_tokens:
        lengths = range(block_tokens, prompt.tokens, block_tokens)
    elif chat:
        lengths = _lengths_to_key(turns, encoded, len(data))
    prompt.prefix = _keyed(data, lengths, request.get("cache_salt")) if prompt.longest_share == 1 else []
    prompt.digest = len(data) << 32 | zlib.crc32(data)
    return prompt
