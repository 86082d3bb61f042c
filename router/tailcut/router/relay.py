"""Passes one worker's reply on. An ordinary event is forwarded as the bytes that came, unparsed."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.http.events import DONE, Framer, payload, payloads
from tailcut.router.transcript import FOLD_EVERY, Transcript, Usage

MAX_WHOLE_BYTES = 256 << 20
# These cannot occur inside a JSON string, where quotes are escaped.
_HAS_CHOICE = b'"choices":[{'
_has_choice = re.compile(rb'"choices"\s*:\s*\[\s*\{').search
_has_finished = re.compile(rb'"finish_reason"\s*:\s*"').search


class _Metrics(msgspec.Struct):
    queue_time_ms: float | None = None
    generation_time_ms: float | None = None


class _Ended(msgspec.Struct):
    finish_reason: str | None = None


class Summary(msgspec.Struct):
    """What is read from the end of an answer."""

    usage: Usage | None = None
    metrics: _Metrics | None = None
    choices: list[_Ended] = []


_summary = msgspec.json.Decoder(Summary)


def worker_error(status: int, body: bytes) -> RequestError:
    """A worker's error, with its own status and body where it has OpenAI's shape."""
    try:
        reply = msgspec.json.decode(body)
        error = reply.get("error", reply)
        message = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, AttributeError, KeyError):
        message, body = f"the worker answered {status}: {body[:200].decode(errors='replace')}", b""
    by_status = {
        404: Ending.NOT_FOUND,
        413: Ending.TOO_LARGE,
        429: Ending.QUEUE_FULL,
        503: Ending.UNAVAILABLE,
    }
    ending = by_status.get(status, Ending.INVALID if 400 <= status < 500 else Ending.WORKER_FAILED)
    own_status = status if status >= 400 else 0
    return RequestError(ending, message, status=own_status, body=body, retry_after_s=int(status == 429))


class Relay:
    """One attempt at one worker. `opened` is called before the first `write`."""

    def __init__(
        self,
        *,
        stream: bool,
        wants_usage: bool,
        opened: Callable[[], None],
        write: Callable[[bytes], None],
        keep: Transcript | None = None,
        continues: Transcript | None = None,
    ) -> None:
        self._stream = stream
        self._wants_usage = wants_usage
        self._opened: Callable[[], None] | None = opened
        self._write = write
        self._keep = keep
        self._continues = continues
        self._framer = Framer()
        self._direct = False
        self._last = b""
        """The latest events that had a choice."""
        self._usage_event = b""
        self._status = 0
        self._whole = bytearray()
        self.transport: asyncio.Transport | None = None
        self.done = False

    def begin(
        self, status: int, headers: dict[bytes, bytes], transport: asyncio.Transport
    ) -> Callable[[bytes], None]:
        self._status, self.transport = status, transport
        return self._forward if status == 200 and self._stream else self._gather

    def _gather(self, data: bytes) -> None:
        self._whole += data
        if len(self._whole) > MAX_WHOLE_BYTES:
            raise RequestError(
                Ending.WORKER_FAILED, f"the answer is over the limit of {MAX_WHOLE_BYTES} bytes"
            )

    def _forward(self, data: bytes) -> None:
        if self._direct and data.endswith(b"\n\n") and data.count(_HAS_CHOICE) == data.count(b"\n\n"):
            self._write(data)
            self._last = data
        else:
            data = self._sift(data)
        if self._keep:
            self._keep.raw.append(data)
            if len(self._keep.raw) >= FOLD_EVERY:
                self._keep.fold()

    def _sift(self, data: bytes) -> bytes:
        """Forwards what the client should see of `data`, event by event, and returns that."""
        passed: list[bytes] = []
        failure = None
        try:
            for event in self._framer.feed(data).split(b"\n\n"):
                if event and (event := self._vet(event, first=bool(self._opened and not passed))):
                    passed.append(event + b"\n\n")
        except RequestError as error:
            failure = error
        if data := b"".join(passed):
            if self._opened:
                self._opened()
                self._opened = None
            self._write(data)
        if failure:
            raise failure
        self._direct = not (self._opened or self._continues or self._framer.partial or self._framer.after_cr)
        return data

    def _vet(self, event: bytes, first: bool) -> bytes:
        data = payload(event)
        if not data:
            return b"" if first else event
        if data == DONE:
            self.done = True
            return event
        ordinary = _has_choice(data)
        if self._continues or not ordinary:
            chunk = self._parsed(data)
            if self._continues:
                event = self._continues.as_one_answer(chunk)
            if not ordinary and chunk.get("usage"):
                self._usage_event = event
                return event if self._wants_usage else b""
        if ordinary:
            self._last = event
        return event

    @staticmethod
    def _parsed(data: bytes) -> dict[str, Any]:
        try:
            chunk: dict[str, Any] = msgspec.json.decode(data, type=dict)
        except ValueError:
            raise TransportError("an event is not a JSON object") from None
        if error := chunk.get("error") or (chunk.get("object") == "error" and chunk):
            code = error.get("code") if isinstance(error, dict) else None
            raise worker_error(code if isinstance(code, int) and 400 <= code < 600 else 502, data)
        return chunk

    def result(self) -> bytes:
        """Call when the reply has ended: raises unless it was a whole answer. Returns an unstreamed one."""
        if self._status != 200:
            raise worker_error(self._status, bytes(self._whole))
        if self._stream:
            self._sift(b"\n\n")
            if not (self.done or _has_finished(self._last)):
                raise TransportError("the stream ended before the answer did")
        self.done = True
        return bytes(self._whole)

    def summary(self) -> Summary:
        """As much as is known, also of an answer that was cut short."""
        summary = Summary()
        last = [*payloads(self._last)][-1:]
        for data in [self._whole] if self._whole else [*last, *payloads(self._usage_event)]:
            try:
                part = _summary.decode(data)
            except ValueError:
                continue
            summary = Summary(part.usage or summary.usage, part.metrics, part.choices or summary.choices)
        return summary
