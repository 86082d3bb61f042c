"""The ways in which a worker says that it has failed, some of them under a 200."""

import re
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError

_BY_STATUS = {404: Ending.NOT_FOUND, 413: Ending.TOO_LARGE, 429: Ending.QUEUE_FULL, 503: Ending.UNAVAILABLE}
_DRAINING = "cannot schedule new futures after shutdown"
"""What vLLM answers, with 500, once it has had SIGTERM. Its /health still says 200."""
_FULL = "try again later or on a different instance"
"""In what vLLM answers, with 503, when its queue is full."""
SHUTTING_DOWN = "the worker is shutting down"
_GIVEN_UP = ("abort", "error", "cancelled", "failed")
says_too_long = re.compile(
    r"context (length|window|size)|max_model_len|model length|too long|longer than|max_seq_len|max_input_len",
    re.IGNORECASE,
).search
"""Whether an engine's refusal is about the size of the prompt and its answer."""
_is_page = re.compile(rb"\s*<(!doctype html|html|head|body)\b", re.IGNORECASE).match
_is_object = re.compile(rb'\s*\{\s*"').match


def worker_error(status: int, body: bytes) -> RequestError:
    """A worker's error, with its own status and body where it has OpenAI's shape."""
    if status == 401:
        return RequestError(Ending.WORKER_FAILED, "the worker does not accept the router's key")
    try:
        reply = msgspec.json.decode(body)
        error = reply.get("error") or reply.get("response", {}).get("error") or reply
        message = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, AttributeError, KeyError, RecursionError):
        message, body = f"the worker answered {status}: {body[:200].decode(errors='replace')}", b""
    if status == 500 and message == _DRAINING:
        return RequestError(Ending.UNAVAILABLE, SHUTTING_DOWN, retry_after_s=1)
    ending = _BY_STATUS.get(status, Ending.INVALID if 400 <= status < 500 else Ending.WORKER_FAILED)
    if status == 503 and _FULL in message:
        ending = Ending.QUEUE_FULL
    own_status = status if status >= 400 else 0
    retry_after_s = int(ending is Ending.QUEUE_FULL)
    return RequestError(ending, message, status=own_status, body=body, retry_after_s=retry_after_s)


class _Finish(msgspec.Struct):
    """Of a choice, a delta or a response."""

    index: int = 0
    finish_reason: Any = ""
    stop_reason: Any = ""
    status: Any = None

    @property
    def is_given_up(self) -> bool:
        return str(self.finish_reason).lower() in _GIVEN_UP or self.status in _GIVEN_UP


class Head(_Finish):
    """The fields that say how a reply or an event went. Elsewhere, one may echo whatever a client sent."""

    object: Any = None
    type: Any = None
    error: Any = None
    code: Any = None
    detail: Any = None
    """FastAPI's errors have nothing else."""
    choices: list[_Finish] | None = None
    delta: _Finish | str | None = None
    response: _Finish | None = None


_head = msgspec.json.Decoder(Head).decode


def checked(data: bytes, *, is_event: bool = True) -> Head:
    """Takes an unstreamed reply or an event's data. Raises if that is an error, or ends an answer early."""
    try:
        head = _head(data)
    except (ValueError, RecursionError):
        raise TransportError("the reply is not a JSON object of the API's shape") from None
    if (
        head.error
        or (head.detail and not head.choices)
        or "error" in (head.object, head.type)
        or head.type == "response.failed"
    ):
        code = head.error.get("code") if isinstance(head.error, dict) else head.code
        # A stream's status is sent before its request is checked. A whole reply could have had the right one.
        raise worker_error(code if is_event and type(code) is int and 400 <= code < 600 else 502, data)
    parts = [
        part for part in (head, head.delta, head.response, *(head.choices or ())) if isinstance(part, _Finish)
    ]
    # vLLM has no stop reason to give for an answer that it has aborted.
    is_cut = head.type == "message" and head.stop_reason in ("", None) and head.response is None
    if head.type == "message_delta" and isinstance(head.delta, _Finish):
        is_cut = head.delta.stop_reason is None
    if is_cut or any(part.is_given_up for part in parts):
        raise TransportError("the engine gave the answer up")
    return head


def check_choices(finished: int, asked: int) -> None:
    if finished < asked:
        raise TransportError(f"it finished {finished} of the {asked} choices that were asked for")


def check_whole(status: int, body: bytes, asked_choices: int = 1, *, is_generated: bool = True) -> None:
    """Raises unless an unstreamed reply is whole. Other routes may also answer with a list, text or bytes."""
    if status != 200:
        raise worker_error(status, body)
    if _is_page(body):
        raise TransportError("the reply is a web page")
    if is_generated or _is_object(body):
        choices = checked(body, is_event=False).choices
        if choices is not None and (choices or is_generated):
            is_finished = [choice.finish_reason is not None or not is_generated for choice in choices]
            check_choices(sum(is_finished), max(asked_choices, len(choices)))
