"""Passes one worker's reply on, and tells a whole answer from one that was cut.

Streamed chunks are nearly all of a router's load, so there are two ways through. `_forward` sends a read on
unparsed when it holds only complete events of an answer that goes on. Anything else (the first event, the
last ones, a split event, several choices, a continuation) goes through `_sift`, event by event.
"""

import asyncio
import re
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.http.events import DONE, Framer, payload, payloads
from tailcut.router.relay.gaps import Gaps
from tailcut.router.relay.summary import Summary, summary_of, worker_error
from tailcut.router.relay.transcript import Transcript

MAX_UNSTREAMED_BYTES = 256 << 20
# None of these can occur inside a JSON string, where quotes are escaped.
_goes_on = re.compile(rb'"finish_reason"\s*:\s*null').search
_has_choice = re.compile(rb'"choices"\s*:\s*\[\s*\{').search
_finish_reasons = re.compile(rb'"finish_reason"\s*:\s*"(\w*)').findall
_CLOSING = ("response.completed", "response.incomplete", "message_stop")
_FAILING = ("response.failed", "error")
_GIVEN_UP = {b"abort", b"error"}


class _Head(msgspec.Struct):
    type: Any = None
    error: Any = None


def _head_of(data: bytes) -> _Head:
    """Only the top level: deeper down, a reply may echo whatever a client sent."""
    try:
        return msgspec.json.decode(data, type=_Head)
    except (ValueError, RecursionError):
        if data == DONE:
            return _Head()
        raise TransportError("the reply is not a JSON object") from None


class Relay:
    """One attempt at one worker. `opened` is called before the first `write`.

    `choices` is 0 for a stream of named events, as on /v1/responses and /v1/messages.
    """

    def __init__(
        self,
        *,
        stream: bool,
        wants_usage: bool,
        opened: Callable[[], None],
        write: Callable[[bytes], None],
        choices: int = 1,
        transcript: Transcript | None = None,
        continues: bool = False,
    ) -> None:
        self.stream = stream
        self._wants_usage = wants_usage
        self._opened: Callable[[], None] | None = opened
        self._write = write
        self._choices = self._unfinished = choices
        self._transcript = transcript
        self._continues = transcript if continues else None
        self._framer = Framer()
        self._direct = False
        self._goes_on = b'"finish_reason":null'
        """As this worker spells it."""
        self._last = b""
        """The latest events that had a choice."""
        self._usage_event = b""
        self._status = 0
        self._unstreamed = bytearray()
        self.transport: asyncio.Transport | None = None
        self.done = False
        self.gaps = Gaps()
        self._note_read = self.gaps.note_read
        self._raw, self._fold_at = (transcript.raw, transcript.fold_at) if transcript else ([], 16)

    @property
    def is_flowing(self) -> bool:
        return self._opened is None

    @property
    def is_paused(self) -> bool:
        return self.transport is not None and not self.transport.is_reading()

    def pause(self) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self, now: float) -> None:
        self.gaps.resumed(now)
        if self.transport and not self.transport.is_closing():
            self.transport.resume_reading()

    def begin(
        self, status: int, headers: dict[bytes, bytes], transport: asyncio.Transport
    ) -> Callable[[bytes], None]:
        self._status, self.transport = status, transport
        return self._forward if status == 200 and self.stream else self._gather

    def _gather(self, data: bytes) -> None:
        self._unstreamed += data
        if len(self._unstreamed) > MAX_UNSTREAMED_BYTES:
            raise RequestError(
                Ending.TOO_LARGE, f"the answer is over the limit of {MAX_UNSTREAMED_BYTES} bytes"
            )

    def _forward(self, data: bytes) -> None:
        if self._direct and data.count(self._goes_on) == data.count(b"\n\n") and data[-2:] == b"\n\n":
            self._write(data)
            self._last = data
            self._raw.append(data)
        else:
            self._sift(data)
            if self._opened:
                return
        self._note_read(monotonic())
        if len(self._raw) >= self._fold_at:
            if self._transcript:
                self._transcript.fold()
            else:
                self._raw.clear()

    def _sift(self, data: bytes) -> None:
        """Forwards what the client should see of `data`, event by event."""
        passed: list[bytes] = []
        try:
            for event in self._framer.feed(data).split(b"\n\n"):
                if event and (event := self._vet(event, first=bool(self._opened and not passed))):
                    passed.append(event + b"\n\n")
        finally:
            if data := b"".join(passed):
                if self._opened:
                    self._opened()
                    self._opened = None
                self._write(data)
                self._raw.append(data)
        waits = self._opened or self._continues or self._framer.partial or self._framer.after_cr
        self._direct = self._choices == 1 and not waits

    def _vet(self, event: bytes, first: bool) -> bytes:
        data = payload(event)
        if not data:
            return b"" if first else event
        if not self._choices:
            if (kind := _head_of(data).type) in _FAILING:
                raise worker_error(502, data)
            self.done = self.done or kind in _CLOSING
            if b'"usage"' in data:
                self._last, self._usage_event = self._usage_event, event
            return event
        if data == DONE:
            if self._unfinished == self._choices:
                raise TransportError("the stream ended before the answer did")
            self.done = True
            return event
        ordinary = _has_choice(data)
        if self._continues or not ordinary:
            chunk = self._parsed(data)
            if self._continues:
                try:
                    event = self._continues.as_one_answer(chunk)
                except (AttributeError, TypeError):
                    raise TransportError("an event does not have OpenAI's shape") from None
            if not ordinary and chunk.get("usage"):
                self._usage_event = event
                return event if self._wants_usage else b""
        if ordinary:
            self._note_finish(data)
            self._last = event
            self._goes_on = found[0] if (found := _goes_on(data)) else self._goes_on
        return event

    def _note_finish(self, data: bytes) -> None:
        reasons = _finish_reasons(data)
        if _GIVEN_UP.intersection(reasons):
            raise TransportError("the engine gave the answer up")
        self._unfinished -= len(reasons) - reasons.count(b"")

    @staticmethod
    def _parsed(data: bytes) -> dict[str, Any]:
        try:
            chunk: dict[str, Any] = msgspec.json.decode(data, type=dict)
        except (ValueError, RecursionError):
            raise TransportError("an event is not a JSON object") from None
        if error := chunk.get("error") or (chunk.get("object") == "error" and chunk):
            code = error.get("code") if isinstance(error, dict) else None
            raise worker_error(code if isinstance(code, int) and 400 <= code < 600 else 502, data)
        return chunk

    def result(self) -> bytes:
        """Call when the reply has ended: raises unless it was a whole answer. Returns an unstreamed one."""
        if self._status != 200:
            raise worker_error(self._status, bytes(self._unstreamed))
        if not self.stream:
            body = bytes(self._unstreamed)
            if self._choices and _head_of(body).error:
                raise worker_error(502, body)
            if self._choices:
                self._note_finish(body)
            self.done = True
            return body
        self._sift(b"\n\n" if self._framer.partial.rstrip().endswith((b"}", DONE)) else b"")
        if not self.has_every_finish:
            raise TransportError("the stream ended before the answer did")
        self.write_ending()
        return b""

    @property
    def has_every_finish(self) -> bool:
        """Whether nothing but the closing events can be missing."""
        return self.done or bool(self.stream and self._choices and self._unfinished <= 0)

    def write_finish(self, event: bytes) -> None:
        """Sends a last chunk that the worker did not live to send."""
        self._framer = Framer()
        self._continues = None
        self._sift(event + b"\n\n")

    def write_ending(self) -> None:
        """Sends the closing events, unless the worker has."""
        if self.done:
            return
        last = self._parsed([*payloads(self._last)][-1])
        if self._wants_usage and not self._usage_event and last.get("usage") and self._choices == 1:
            self._write(b"data: %b\n\n" % msgspec.json.encode(last | {"choices": []}))
        self._write(b"data: [DONE]\n\n")
        self.done = True

    def summary(self) -> Summary:
        """As much as is known, also of an answer that was cut short."""
        last = [*payloads(self._last)][-1:]
        return summary_of([self._unstreamed] if self._unstreamed else [*last, *payloads(self._usage_event)])
