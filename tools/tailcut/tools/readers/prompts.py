"""The requests in one record that has text: a prompt, a chat, a logged call, or a whole conversation."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tailcut.core.prompt import Prompt, led_by
from tailcut.tools.readers.answers import estimate, unpacked
from tailcut.tools.readers.columns import count, plain_name, role_of

Json = dict[str, Any]
_NOT_FOR_THE_ENGINE = (
    "task",
    "model",
    "stream",
    "streamoptions",
    "context",
    "system",
    "instructions",
    "customid",
    "id",
)
_OPTIONS = frozenset(
    "temperature top_p top_k min_p n seed stop max_completion_tokens min_tokens ignore_eos frequency_penalty "
    "presence_penalty repetition_penalty logprobs top_logprobs tools tool_choice response_format "
    "reasoning_effort chat_template_kwargs continue_final_message add_generation_prompt structured_outputs "
    "guided_regex guided_grammar suffix priority service_tier cache_salt".split()
)
"""Beside a prompt in a log or a spreadsheet, only these are for the engine. The rest may be keys and
addresses."""
_TEXT_OPTIONS = ("stop", "guided_regex", "guided_grammar", "suffix", "cache_salt")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
}
_ASKED_IN_A_CHAT = ("instruction", "question", "query", "input")


@dataclass(slots=True)
class Row:
    """One request that has its text."""

    line: int
    request: Json
    prompt: Prompt
    output_tokens: int | None
    prompt_tokens: int | None
    source: str
    uncut: bool = True
    """False when the answer was cut at a cap."""


def _turn(message: Json) -> Json:
    """Turns a ShareGPT message into OpenAI's shape. One that has that shape is left as it is."""
    if "role" in message:
        return message
    fields = {key.lower(): value for key, value in message.items()}
    role = str(fields.get("from") or fields.get("role") or "tool").lower()
    return {"role": _ROLES.get(role, role), "content": fields.get("value", fields.get("content", [message]))}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _option(key: str, value: Any) -> Any:
    """Gives a sampling option its type, since a CSV cell is text whatever it stands for."""
    if isinstance(value, str) and key in _OPTIONS and (key not in _TEXT_OPTIONS or value.startswith('["')):
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(value)
    return value


def request_in(record: Mapping[str, Any], name: str, *, is_logged: bool) -> Json:
    """Reads a record as an OpenAI request. `name` is the column that has the text. With `is_logged`, most
    other columns only describe the request, and are not sent."""
    plain = {plain_name(key): value for key, value in record.items() if value not in (None, "")}
    kind, text = plain_name(name.rpartition(".")[2]), record[name]

    def is_for_the_engine(key: str, value: Any) -> bool:
        if is_logged or isinstance(value, str):
            return key in _OPTIONS
        return not role_of(key) and "." not in key and plain_name(key) not in _NOT_FOR_THE_ENGINE

    request = {
        key: _option(key, value)
        for key, value in record.items()
        if key != name and value not in (None, "") and is_for_the_engine(key, value)
    }
    if (cap := plain.get("maxtokens") or plain.get("maxoutputtokens")) is not None:
        request["max_tokens"] = count(cap, "max_tokens")
    turns = unpacked(text) if kind in ("messages", "conversations", "conversation", "input") else text
    if isinstance(turns, list) and turns and isinstance(turns[0], dict):
        messages = list(map(_turn, turns))
    elif kind in _ASKED_IN_A_CHAT:
        more = None if kind == "input" else plain.get("input") or plain.get("context")
        messages = [{"role": "user", "content": f"{text}\n\n{more}" if more else _as_text(text)}]
    elif kind.startswith(("messages", "conversation")):
        raise ValueError(f"{name} must be a list of messages")
    else:
        return request | {"prompt": text}
    system = plain.get("system") or plain.get("instructions")
    return request | {"messages": led_by(system, messages)}


def exchanges(request: Json) -> Iterator[tuple[Json, int | None]]:
    """Each answer of a conversation, with the request that led to it and its estimated length."""
    messages = request["messages"]
    for at, message in enumerate(messages):
        if at and message.get("role") == "assistant":
            yield (
                request | {"messages": messages[:at]},
                estimate({k: v for k, v in message.items() if k != "name"}),
            )
