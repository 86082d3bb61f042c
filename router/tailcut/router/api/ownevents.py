"""The events that the router itself puts into a stream: to keep it alive, and to end it with an error.

Each API has its own way to say both. Its clients take any other way for a dropped connection.
"""

import itertools
import os
import re
import time
from typing import Any

import msgspec

from tailcut.core.endings import RequestError
from tailcut.core.http.events import payloads
from tailcut.router.admit.routes import MESSAGES, RESPONSES
from tailcut.router.relay.errors import says_too_long
from tailcut.router.telemetry.record import Record

_COMMENT = b": keep-alive\n\n"
_MESSAGES_ERRORS = {
    400: "invalid_request_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_RESPONSES_ERRORS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
# Inside a JSON string quotes are escaped, so this matches no text of an answer.
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d+)')


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode(fields | {"type": kind}))


class OwnEvents:
    """For OpenAI's chunks, and any other stream whose events have no names."""

    def passing(self, events: bytes) -> bytes:
        """Takes a worker's events, and returns them as the client should see them."""
        return events

    def keep_alive(self) -> bytes:
        return _COMMENT

    def failure(self, error: RequestError) -> bytes:
        return error.event


class _Messages(OwnEvents):
    def keep_alive(self) -> bytes:
        return _COMMENT + _named("ping")

    def failure(self, error: RequestError) -> bytes:
        kind = _MESSAGES_ERRORS.get(error.status, "api_error")
        fields = error.own_fields | {"type": kind} | error.workers_fields
        return _named("error", code=fields["code"], message=str(error), error=fields)


class _Responses(OwnEvents):
    """A request that waits is given an opening of the router's own. The worker's events are then made to
    follow that: they take its id, and its count of events."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._response: dict[str, Any] = {}
        """As the client's first event had it."""
        self._workers_id: bytes | None = None
        self._latest = b""
        self._numbers: itertools.count[int] | None = None
        """For each event from the router's first on."""

    def _event(self, kind: str, **fields: Any) -> bytes:
        if self._numbers is None:
            last = max(map(int, _SEQUENCE_NUMBER.findall(self._latest)), default=-1)
            self._numbers = itertools.count(last + 1)
        return _named(kind, **fields, sequence_number=next(self._numbers))

    def _first_of_the_workers(self, events: bytes) -> bytes:
        first = msgspec.json.decode(next(payloads(events), b"{}"))
        theirs = given if isinstance(given := first.get("response"), dict) else {}
        self._workers_id = msgspec.json.encode(theirs["id"]) if "id" in theirs else b""
        if self._response and first.get("type") == "response.created":
            return events.partition(b"\n\n")[2]
        self._response = self._response or theirs
        return events

    def passing(self, events: bytes) -> bytes:
        if self._workers_id is None:
            events = self._first_of_the_workers(events)
        if (numbers := self._numbers) is None:
            self._latest = events
            return events
        if self._workers_id:
            events = events.replace(self._workers_id, msgspec.json.encode(self._response["id"]))
        return _SEQUENCE_NUMBER.sub(lambda _: b'"sequence_number":%d' % next(numbers), events) or _COMMENT

    def keep_alive(self) -> bytes:
        if self._workers_id is not None:  # an event with a response in it would undo the output so far
            return self._event("keepalive")
        if self._response:
            return self._event("response.in_progress", response=self._response)
        self._response = {
            "id": f"resp_{os.urandom(8).hex()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._record.model,
            "status": "in_progress",
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        return self._event("response.created", response=self._response)

    def failure(self, error: RequestError) -> bytes:
        """As OpenAI does it. Its own client raises at the first event, and agents read the second."""
        fields = error.own_fields | error.workers_fields
        code = _RESPONSES_ERRORS.get(error.status, "server_error")
        if error.status < 429 and says_too_long(str(error)):
            code = "context_length_exceeded"
        failed = self._response | {"status": "failed", "error": fields | {"code": code}}
        said = self._event("error", code=str(fields["code"]), message=str(error), error=fields)
        return said + self._event("response.failed", response=failed)


def own_events_for(record: Record) -> OwnEvents:
    if record.route is RESPONSES:
        return _Responses(record)
    return _Messages() if record.route is MESSAGES else OwnEvents()
