"""Checks a request's body, and prepares the one that a worker is sent.

The client's bytes go to the worker as they are, save that a stream is asked to report its usage, and that
the flex tier, which no engine knows, is left out.
"""

from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.prompt import Prompt, read_prompt, whole_number
from tailcut.core.tiers import FLEX
from tailcut.router.admit.routes import Route, as_openai

MAX_NESTING = 128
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
}
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Asked(msgspec.Struct):
    """What a request's body asks for."""

    prompt: Prompt
    model: str | None
    stream: bool
    wants_usage: bool
    priority: int | None
    continuable: bool
    """Whether another worker could go on from a part of the answer."""
    tier: str = "auto"


def _typed(request: dict[str, Any], name: str, kind: type, in_words: str) -> Any:
    value = request.get(name)
    if value is not None and not isinstance(value, kind):
        raise RequestError(Ending.INVALID, f"{name} must be {in_words}")
    return value


def _continuable(request: dict[str, Any], prompt: Prompt) -> bool:
    given = [request[name] for name in _NOT_CONTINUABLE.intersection(request)]
    if prompt.choices > 1 or any(value and value != {"type": "text"} for value in given):
        return False
    if prompt.chat:
        return request.get("add_generation_prompt") is not False
    return isinstance(request["prompt"], str)


def _check_nesting(request: dict[str, Any]) -> None:
    level: list[Any] = [request]
    for _ in range(MAX_NESTING):
        values = (value for each in level for value in (each.values() if type(each) is dict else each))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return
    raise RecursionError


def with_model(body: list[bytes], model: str) -> list[bytes]:
    return [msgspec.json.encode({**_fields.decode(b"".join(body)), "model": model})]


def admit(body: bytes, route: Route) -> tuple[Asked, bytes]:
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        request = msgspec.json.decode(body)
        if not isinstance(request, dict):
            raise RequestError(Ending.INVALID, "the body must be a JSON object")
        _check_nesting(request)
        readable, chat = as_openai(route, request)
        prompt = read_prompt(readable, chat=chat)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(Ending.INVALID, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError(
            Ending.INVALID, f"the body is nested deeper than the limit of {MAX_NESTING}"
        ) from None
    stream = bool(_typed(request, "stream", bool, "true or false")) and route.generates
    options = _typed(request, "stream_options", dict, "an object") or {}
    asked = Asked(
        prompt=prompt,
        model=_typed(request, "model", str, "a string"),
        stream=stream,
        wants_usage=bool(options.get("include_usage")),
        priority=whole_number(request, "priority", -(1 << 31), (1 << 31) - 1),
        continuable=stream and route.has_choices and _continuable(request, prompt),
        tier=(_typed(request, "service_tier", str, "a string") or "auto").strip().lower(),
    )
    if asked.tier == FLEX:
        body = msgspec.json.encode({k: v for k, v in _fields.decode(body).items() if k != "service_tier"})
    if not (stream and route.has_choices):
        return asked, body
    if "stream_options" in request:
        body = msgspec.json.encode({**_fields.decode(body), "stream_options": options | _USAGE})
    else:
        body = body.rstrip()[:-1] + _USAGE_FIELD
    return asked, body
