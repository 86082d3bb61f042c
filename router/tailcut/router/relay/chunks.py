"""A stream of OpenAI's chunks: its choices must all finish, and its usage is what the client asked for."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tailcut.core.http.client import TransportError
from tailcut.core.http.events import DONE, payloads
from tailcut.router.relay.errors import check_choices, checked
from tailcut.router.relay.events import Passed
from tailcut.router.relay.seam import Seam

_DONE_EVENT = b"data: [DONE]\n\n"
# None of these can occur inside a JSON string, where quotes are escaped.
_goes_on = re.compile(rb'"finish_reason"\s*:\s*null').search
_has_choice = re.compile(rb'"choices"\s*:\s*\[\s*\{').search
_has_usage = re.compile(rb'"usage"\s*:\s*\{').search
_is_empty = re.compile(rb'"delta"\s*:\s*\{\s*("role"\s*:\s*"\w+",?\s*)?("content"\s*:\s*"")?\}').search
_fingerprint = re.compile(rb'"system_fingerprint"\s*:\s*"[^"\\]*"').search
_REST_OF_AN_OBJECT = rb"[^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+\}"
_USAGE = re.compile(rb',"usage":\{' + _REST_OF_AN_OBJECT)
_SPACED_USAGE = re.compile(rb', "usage": \{' + _REST_OF_AN_OBJECT)


class _Choice(msgspec.Struct):
    index: int = 0
    finish_reason: Any = None


class _Choices(msgspec.Struct):
    choices: list[_Choice]


_choices = msgspec.json.Decoder(_Choices).decode


def _event(chunk: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def _parsed(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise TransportError("an event is not a JSON object") from None


class Chunks:
    """With a `seam`, it is the rest of an answer that another worker began."""

    def __init__(
        self, choices: int, *, wants_usage: bool, hides_usage: bool, seam: Seam | None = None
    ) -> None:
        self._choices = choices
        self._wants_usage = wants_usage
        self._hides_usage = hides_usage
        self._seam = seam
        self._begun: set[int] = set()
        self._finished: set[int] = set()
        self._last_finish: Passed | None = None
        self._usage_event = b""
        self.done = False
        self.pieces = 0
        """How many events have brought a part of the answer."""
        self.last = b""
        """The latest events that had a choice."""
        self.goes_on: bytes | None = None
        """A null finish_reason as this worker spells it, while events that have it need no closer look."""
        self.usage = _USAGE if hides_usage else None
        """What to take out of such events."""

    @property
    def has_every_finish(self) -> bool:
        """Whether nothing but the closing events can be missing."""
        return self.done or len(self._finished) >= self._choices

    def vet(self, event: bytes, data: bytes) -> Iterator[Passed]:
        if data == DONE:
            if not self._finished or self._begun - self._finished:
                raise TransportError("the stream ended before the answer did")
            check_choices(len(self._finished), self._choices)
            yield from self.last_events()
        elif self._seam:
            checked(data)
            for chunk in self._seam.joined(_parsed(data)):
                yield from self.add(chunk)
            if self._seam.has_stopped:
                raise TransportError("a stop string began before the break")  # this ends the call
        else:
            yield from self._vet_chunk(event, data)

    def add(self, chunk: dict[str, Any]) -> Iterator[Passed]:
        """Takes a chunk that the router has made or changed."""
        return self._vet_chunk(_event(chunk), msgspec.json.encode(chunk))

    def _vet_chunk(self, event: bytes, data: bytes) -> Iterator[Passed]:
        has_choice = _has_choice(data)
        goes_on = has_choice and _goes_on(data)
        if goes_on and self._choices == 1:
            self._begun.add(0)
        else:
            checked(data)
            if has_choice:
                self._note_choices(data)
            elif _has_usage(data):
                yield from self._usage(event)
                return
        self.pieces += bool(has_choice and not _is_empty(data))
        self.goes_on = goes_on[0] if goes_on and self._choices == 1 and not self._seam else None
        self.last = event if has_choice else self.last
        passed = event, self._without_usage(event, data)
        if has_choice and self.has_every_finish and not (self._wants_usage or self._last_finish):
            self._last_finish = passed
        else:
            yield from self._held_finish()
            yield passed

    def _note_choices(self, data: bytes) -> None:
        try:
            choices = _choices(data).choices
        except ValueError:
            raise TransportError("an event does not have OpenAI's shape") from None
        self._begun.update(choice.index for choice in choices)
        self._finished.update(choice.index for choice in choices if choice.finish_reason)

    def _without_usage(self, event: bytes, data: bytes) -> bytes:
        if not (self._hides_usage and _has_usage(event)):
            return event
        for self.usage in (_USAGE, _SPACED_USAGE):
            if not _has_usage(shown := self.usage.sub(b"", event)):
                return shown
        self.goes_on = None
        return _event({name: value for name, value in _parsed(data).items() if name != "usage"})

    def _usage(self, event: bytes) -> Iterator[Passed]:
        self._usage_event = event
        if self._wants_usage:
            yield event, event
        elif self._last_finish and (found := _fingerprint(event)):
            # vLLM puts it in whichever chunk is the last, which for this client is the finish.
            kept, shown = self._last_finish
            if b'"system_fingerprint"' not in shown:
                self._last_finish = kept, b"%b,%b}\n\n" % (shown.rstrip()[:-1], found[0])
        yield from self._held_finish()

    def _held_finish(self) -> Iterator[Passed]:
        if finish := self._last_finish:
            self._last_finish = None
            yield finish

    def last_events(self) -> Iterator[Passed]:
        """The closing events, as far as the client has not had them."""
        if self.done:
            return
        self.done = True
        yield from self._held_finish()
        if self._wants_usage and self._hides_usage and not self._usage_event and _has_usage(self.last):
            usage = _event(_parsed([*payloads(self.last)][-1]) | {"choices": []})
            yield usage, usage
        yield _DONE_EVENT, _DONE_EVENT

    def last_payloads(self) -> list[bytes]:
        return [*list(payloads(self.last))[-1:], *payloads(self._usage_event)]
