"""The worker routes that clients may reach. No other path is ever sent to a worker.

A new route is a `Route` in `ROUTES`, and a case in `as_openai` that says where its prompt is.
"""

from dataclasses import dataclass
from typing import Any

from tailcut.core.endings import Ending, RequestError


@dataclass(frozen=True)
class Route:
    """One path of the OpenAI API."""

    path: bytes
    operation: str
    """As OpenTelemetry's GenAI conventions name it."""
    generates: bool = True
    has_choices: bool = False
    """Its stream is made of OpenAI chunks, and so can be counted and continued."""


CHAT = Route(b"/v1/chat/completions", "chat", has_choices=True)
COMPLETIONS = Route(b"/v1/completions", "text_completion", has_choices=True)
RESPONSES = Route(b"/v1/responses", "chat")
MESSAGES = Route(b"/v1/messages", "chat")
EMBEDDINGS = Route(b"/v1/embeddings", "embeddings", generates=False)
TOKENIZE = Route(b"/tokenize", "tokenize", generates=False)
ROUTES = {route.path: route for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, TOKENIZE)}

_KEPT_ON_ONE_WORKER = ("previous_response_id", "conversation", "background")


def _led_by(system: Any, messages: Any) -> Any:
    return (
        [{"role": "system", "content": system}, *messages]
        if system and isinstance(messages, list)
        else messages
    )


def _as_message(item: Any) -> Any:
    if isinstance(item, dict) and "role" not in item:
        return {"role": "tool", "content": [item]}
    return item


def as_openai(route: Route, request: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The request in the words of chat or completions, for reading only, and whether it is a chat."""
    if route.has_choices:
        return request, route is CHAT
    request = request | {"max_completion_tokens": None}  # only chat obeys it
    if route is MESSAGES:
        messages = _led_by(request.get("system"), request.get("messages"))
        return request | {"messages": messages, "stop": request.get("stop_sequences")}, True
    if route is RESPONSES:
        if name := next((name for name in _KEPT_ON_ONE_WORKER if request.get(name)), None):
            message = f"{name} is not supported, since one worker would keep the state: send the whole input"
            raise RequestError(Ending.INVALID, message)
        if not isinstance(given := request.get("input"), str | list):
            raise RequestError(Ending.INVALID, "input must be a string or a list")
        items = (
            [{"role": "user", "content": given}] if isinstance(given, str) else list(map(_as_message, given))
        )
        messages = _led_by(request.get("instructions"), items)
        return request | {"messages": messages, "max_tokens": request.get("max_output_tokens")}, True
    if "messages" in request:
        return {"messages": request["messages"], "tools": request.get("tools"), "max_tokens": 1}, True
    name = "input" if route is EMBEDDINGS else "prompt"
    if request.get(name) in (None, []):
        raise RequestError(Ending.INVALID, f"{name} is required")
    return {"prompt": [request[name]], "max_tokens": 1}, False  # as one prompt: a batch takes one slot
