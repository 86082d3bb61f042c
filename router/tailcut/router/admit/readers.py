"""Each route's request in the words of chat or completions. That is only read, for its size: it is never
sent."""

from collections.abc import Callable
from typing import Any

from tailcut.core.endings import Ending, RequestError
from tailcut.core.parts import text_of
from tailcut.core.prompt import led_by

Json = dict[str, Any]
Reader = Callable[[Json], tuple[Json, bool]]
"""Returns the request, and whether it is a chat."""

_KEPT_ON_ONE_WORKER = ("previous_response_id", "conversation", "background")
QUERIES = ("query", "queries", "text_1", "data_1", "state")
TEXTS = ("input", "inputs", "texts", "messages", "documents", "items", "text_2", "data_2", "questions")


def _listed(value: Any) -> list[Any]:
    is_several = isinstance(value, list) and not (value and type(value[0]) is int)
    return value if is_several else [value]


def _as_message(item: Any) -> Any:
    if isinstance(item, dict) and "role" not in item:
        is_the_models = str(item.get("type")).endswith(("_call", "reasoning"))
        return {"role": "assistant" if is_the_models else "tool", "content": [item]}
    return item


def _has_several_chats(request: Json) -> bool:
    given = request.get("messages")
    return isinstance(given, list) and bool(given) and isinstance(given[0], list)


def chat(request: Json) -> tuple[Json, bool]:
    return request, True


def completions(request: Json) -> tuple[Json, bool]:
    return request, False


def messages(request: Json) -> tuple[Json, bool]:
    led = led_by(request.get("system"), request.get("messages"))
    return request | {
        "messages": led,
        "stop": request.get("stop_sequences"),
        "max_completion_tokens": None,
        "n": None,
    }, True


def cohere(request: Json) -> tuple[Json, bool]:
    """It has one choice, and no cap but `max_tokens`."""
    return request | {"max_completion_tokens": None, "n": None}, True


def responses(request: Json) -> tuple[Json, bool]:
    if name := next((name for name in _KEPT_ON_ONE_WORKER if request.get(name)), None):
        message = f"{name} is not supported, since one worker would keep the state: send the whole input"
        raise RequestError(Ending.INVALID, message)
    if not isinstance(given := request.get("input"), str | list):
        raise RequestError(Ending.INVALID, "input must be a string or a list")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else list(map(_as_message, given))
    caps = {"max_tokens": request.get("max_output_tokens"), "max_completion_tokens": None, "n": None}
    return request | caps | {"messages": led_by(request.get("instructions"), items)}, True


def chats(request: Json) -> tuple[Json, bool]:
    """Several conversations, each of which takes a slot."""
    cap = request.get("max_completion_tokens") or request.get("max_tokens")
    prompts = [text_of([each]) for each in _listed(request.get("messages"))]
    return {"prompt": prompts, "max_tokens": cap, "n": request.get("n")}, False


def token_ids(request: Json) -> tuple[Json, bool]:
    sampling = request.get("sampling_params")
    sampling = sampling if isinstance(sampling, dict) else {}
    sizes = {"max_tokens": sampling.get("max_tokens"), "n": sampling.get("n")}
    return {"prompt": request.get("token_ids") or "", **sizes}, False


def embeddings(request: Json) -> tuple[Json, bool]:
    if _has_several_chats(request):
        return texts(request)
    if "messages" in request:
        return {"messages": request["messages"], "tools": request.get("tools"), "max_tokens": 1}, True
    if request.get("input") in (None, []):
        raise RequestError(Ending.INVALID, "input is required")
    return {"prompt": [request["input"]], "max_tokens": 1}, False  # as one prompt: a batch takes one slot


def texts(request: Json) -> tuple[Json, bool]:
    """Texts that a model reads once and gives no answer to. A query is read again with each of them."""
    found = [text_of([each]) for name in TEXTS if name in request for each in _listed(request[name])]
    query = text_of([request[name] for name in QUERIES if name in request])
    # Its share of each is bounded, or a small body could grow without bound here.
    query = query[: 1 + (16 << 20) // max(1, len(found))]
    return {"prompt": [[query + text for text in found or [""]]], "max_tokens": 1}, False


def count_of_texts(request: Json) -> int:
    """For the routes that read texts and give no answer."""
    return sum(len(_listed(request[name])) for name in TEXTS if name in request and name != "messages")


def by_shape(request: Json) -> tuple[Json, bool]:
    """SageMaker sends every kind of request to one path."""
    if "prompt_embeds" in request:
        request = {"prompt": ""} | request
    if "messages" in request and "prompt" in request:  # the engine could answer either
        raise RequestError(Ending.INVALID, "give either messages or prompt")
    if ("messages" in request or "prompt" in request) and not _has_several_chats(request):
        return request, "messages" in request
    return texts(request)


def nothing(_: Json) -> tuple[Json, bool]:
    """For work that only a worker's CPU does, however long its text."""
    return {"prompt": "", "max_tokens": 1}, False
