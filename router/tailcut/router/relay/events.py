"""Streams that are passed on as they are, and only checked for how they end."""

from collections.abc import Iterator

from tailcut.core.http.events import DONE, payloads
from tailcut.router.relay.errors import Head, check_choices, checked

Passed = tuple[bytes, bytes]
"""An event as the transcript keeps it, and as the client sees it. Both end in a blank line."""

_CLOSING = ("response.completed", "response.incomplete", "message_stop")
_COHERES_CLOSING = "message-end"
_BEFORE_ANY_TOKEN = ("response.created", "response.queued", "response.in_progress", "message_start", "ping")


class Events:
    """Named ones, as on /v1/responses and /v1/messages, have a last event. Others end with [DONE]."""

    def __init__(self, choices: int, *, are_named: bool) -> None:
        self._choices = choices
        self._are_named = are_named
        self._preamble: list[bytes] | None = []
        """What comes before the engine has so much as queued the request. It is held back, so that it is not
        taken for a first token, and so that another worker can still be tried."""
        self._closing: list[bytes] = []
        """The events that say the answer is over. They are held back until that is known to be true."""
        self._with_usage: list[bytes] = []
        self._is_finished: dict[int, bool] = {}
        """By choice, where it has them."""
        self.pieces = 0
        """How many events have brought a part of the answer."""
        self.has_every_finish = False
        self.done = False

    def vet(self, event: bytes, data: bytes) -> Iterator[Passed]:
        head = Head() if data == DONE else checked(data)
        kind = head.type
        self.pieces += bool(head.choices) or (str(kind).endswith("delta") and kind != "message_delta")
        for choice in head.choices or ():
            self._is_finished[choice.index] = bool(choice.finish_reason)
        if data == DONE and self._is_finished:
            check_choices(sum(self._is_finished.values()), max(self._choices, len(self._is_finished)))
        if b'"usage"' in data:
            self._with_usage = [*self._with_usage[-1:], event]
        if self._preamble is not None:
            if kind in _BEFORE_ANY_TOKEN:
                self._preamble += [event] * (kind != "ping")
                return
            event, self._preamble = b"".join([*self._preamble, event]), None
        self.has_every_finish |= kind in _CLOSING if self._are_named else data == DONE
        if self.has_every_finish or kind == _COHERES_CLOSING:
            self._closing.append(event)
        else:
            yield event, event

    def last_events(self) -> Iterator[Passed]:
        closing, self._closing = self._closing, []
        self.done = self.has_every_finish
        return ((event, event) for event in closing)

    def last_payloads(self) -> list[bytes]:
        return [*payloads(b"".join(self._with_usage))]
