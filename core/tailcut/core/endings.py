"""The ways a request can end. An ending gives the metric label, the HTTP status and the gRPC code."""

from enum import Enum
from typing import Any

import msgspec


class Ending(Enum):
    """A label, an HTTP status and a gRPC code."""

    COMPLETED = ("completed", 200, "OK")
    CANCELLED = ("cancelled", 499, "CANCELLED")
    DEADLINE = ("deadline_exceeded", 504, "DEADLINE_EXCEEDED")
    QUEUE_FULL = ("queue_full", 429, "RESOURCE_EXHAUSTED")
    SHED = ("shed", 429, "RESOURCE_EXHAUSTED")
    """It could not have started in time for its deadline."""
    RATE_LIMITED = ("rate_limited", 429, "RESOURCE_EXHAUSTED")
    CLIENT_STALLED = ("client_stalled", 408, "CANCELLED")
    UNAUTHENTICATED = ("unauthenticated", 401, "UNAUTHENTICATED")
    FORBIDDEN = ("forbidden", 403, "PERMISSION_DENIED")
    INVALID = ("invalid_request", 400, "INVALID_ARGUMENT")
    NOT_FOUND = ("not_found", 404, "NOT_FOUND")
    TOO_LARGE = ("too_large", 413, "RESOURCE_EXHAUSTED")
    UNAVAILABLE = ("unavailable", 503, "UNAVAILABLE")
    WORKER_FAILED = ("worker_failed", 502, "UNAVAILABLE")
    INTERNAL = ("internal_error", 500, "INTERNAL")

    def __init__(self, label: str, status: int, grpc_code: str) -> None:
        self.label = label
        self.status = status
        self.grpc_code = grpc_code


CUT_BY_THE_CLIENT = (Ending.CANCELLED, Ending.DEADLINE, Ending.CLIENT_STALLED)


class RequestError(Exception):
    """Any ending but a whole answer. `status` and `body` are set when they are a worker's own."""

    def __init__(
        self, ending: Ending, message: str, *, retry_after_s: int = 0, status: int = 0, body: bytes = b""
    ) -> None:
        super().__init__(message)
        self.ending = ending
        self.retry_after_s = retry_after_s
        self.status = status or ending.status
        self._body = body
        self.forbids_retry = False
        """The same request would do harm again, so clients are told not to retry it."""

    @property
    def body(self) -> bytes:
        return self._body or msgspec.json.encode({"error": self.own_fields})

    @property
    def own_fields(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 429 else "server_error"
        return {"message": str(self), "type": kind, "param": None, "code": self.ending.label}

    @property
    def workers_fields(self) -> dict[str, Any]:
        """Of a worker's refusal of the request itself. Clients act on its type and its words."""
        if not self._body or self.status >= 429:
            return {}
        reply = msgspec.json.decode(self._body)
        error = reply.get("error") or reply
        return error if isinstance(error, dict) else {}

    @property
    def event(self) -> bytes:
        """As the last event of a stream, in OpenAI's shape."""
        return b"data: %b\n\n" % msgspec.json.encode({"error": self.own_fields | self.workers_fields})
