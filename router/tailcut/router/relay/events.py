"""Streams that are passed on as they are, and only checked for how they end."""

from collections.abc import Iterator

from tailcut.core.http.client import TransportError
from tailcut.core.http.events import DONE, payloads
from tailcut.router.relay.errors import Head, checked

Passed = tuple[bytes, bytes]
"""An event as the transcript keeps it, and as the client sees it. Both end in a blank line."""

_CLOSING = ("response.completed", "response.incomplete", "message_stop")
_BEFORE_ANY_TOKEN = ("response.created", "response.queued", "response.in_progress", "message_start", "ping")


class Events:
    """Named ones, as on /v1/responses and /v1/messages, have a last event. Others end with [DONE]."""

    def __init__(self, *, are_named: bool) -> None:
        self._are_named = are_named
        self._preamble: list[bytes] | None = []
        """What comes before the engine has so much as queued the request. It is held back, so that it is not
        taken for a first token, and so that another worker can still be tried."""
        self._with_usage: list[bytes] = []
        self._is_finished: dict[int, bool] = {}
        """By choice, where it has them."""
        self.done = False

    @property
    def has_every_finish(self) -> bool:
        return self.done

    def vet(self, event: bytes, data: bytes) -> Iterator[Passed]:
        head = Head() if data == DONE else checked(data)
        kind = head.type
        for choice in head.choices or ():
            self._is_finished[choice.index] = bool(choice.finish_reason)
        if data == DONE and not all(self._is_finished.values()):
            raise TransportError("the stream ended before the answer did")
        self.done = self.done or (kind in _CLOSING if self._are_named else data == DONE)
        if b'"usage"' in data:
            self._with_usage = [*self._with_usage[-1:], event]
        if self._preamble is not None:
            if kind in _BEFORE_ANY_TOKEN:
                self._preamble += [event] * (kind != "ping")
                return
            event, self._preamble = b"".join([*self._preamble, event]), None
        yield event, event

    def ending(self) -> Iterator[Passed]:
        """Nothing can be made up for such a stream."""
        return iter(())

    def last_payloads(self) -> list[bytes]:
        return [*payloads(b"".join(self._with_usage))]
