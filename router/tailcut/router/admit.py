"""Checks a request's body, and prepares the one that a worker is sent.

The client's bytes go to the worker as they are, save that a stream is asked to report its usage.
"""

from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.prompt import Prompt, read_prompt, whole_number

_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_USAGE_FIELD = b',"stream_options":%b}' % msgspec.json.encode(_USAGE)
# With any of these, the text so far does not say all that the engine needs to go on.
_NOT_CONTINUABLE = {
    "tools",
    "functions",
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "logprobs",
    "prompt_logprobs",
    "echo",
    "suffix",
    "best_of",
    "use_beam_search",
    "continue_final_message",
    "return_token_ids",
    "truncate_prompt_tokens",
    "presence_penalty",
    "frequency_penalty",
}
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Admitted(msgspec.Struct):
    prompt: Prompt
    model: str | None
    stream: bool
    wants_usage: bool
    priority: int
    continuable: bool
    """Whether another worker could go on from a part of the answer."""


def _typed(request: dict[str, Any], name: str, kind: type, in_words: str) -> Any:
    value = request.get(name)
    if value is not None and not isinstance(value, kind):
        raise RequestError(Ending.INVALID, f"{name} must be {in_words}")
    return value


def _continuable(request: dict[str, Any], prompt: Prompt) -> bool:
    if prompt.choices > 1 or any(request[name] for name in _NOT_CONTINUABLE.intersection(request)):
        return False
    if prompt.chat:
        return request.get("add_generation_prompt") is not False
    # Without max_tokens, a completion is capped by a default that only the engine knows.
    return isinstance(request["prompt"], str) and prompt.max_tokens is not None


def admit(body: bytes, *, chat: bool) -> tuple[Admitted, bytes]:
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        request = msgspec.json.decode(body)
        if not isinstance(request, dict):
            raise RequestError(Ending.INVALID, "the body must be a JSON object")
        prompt = read_prompt(request, chat=chat)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(Ending.INVALID, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError(Ending.INVALID, "the body is nested too deeply") from None
    stream = bool(_typed(request, "stream", bool, "true or false"))
    options = _typed(request, "stream_options", dict, "an object") or {}
    admitted = Admitted(
        prompt=prompt,
        model=_typed(request, "model", str, "a string"),
        stream=stream,
        wants_usage=bool(options.get("include_usage")),
        priority=whole_number(request, "priority", -(1 << 31), (1 << 31) - 1) or 0,
        continuable=stream and _continuable(request, prompt),
    )
    if stream and "stream_options" in request:
        body = msgspec.json.encode({**_fields.decode(body), "stream_options": options | _USAGE})
    elif stream:
        body = body.rstrip()[:-1] + _USAGE_FIELD
    return admitted, body
