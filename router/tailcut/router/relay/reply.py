"""Passes one worker's reply on, and tells a whole answer from one that was cut.

Streamed chunks are nearly all of a router's load, so there are two ways through. `_forward` sends a read on
unparsed when it holds only complete events of an answer that goes on. Anything else (the first event, the
last ones, a split event, several choices, a continuation) goes through `_sift`, event by event.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from time import monotonic

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.http.events import DONE, Framer, payload
from tailcut.router.relay.chunks import Chunks
from tailcut.router.relay.errors import check_whole
from tailcut.router.relay.events import Events, Passed
from tailcut.router.relay.gaps import Gaps
from tailcut.router.relay.summary import Summary, summary_of
from tailcut.router.relay.transcript import Transcript

MAX_UNSTREAMED_BYTES = 256 << 20
_JSON = b"application/json"


def check_size(answer: bytearray) -> None:
    """For an answer that is kept until it is whole."""
    if len(answer) > MAX_UNSTREAMED_BYTES:
        raise RequestError(Ending.TOO_LARGE, f"the answer is over the limit of {MAX_UNSTREAMED_BYTES} bytes")


class Relay:
    """One attempt at one worker. `opened` is called before the first `write`."""

    def __init__(
        self,
        stream: Chunks | Events | None,
        opened: Callable[[], None],
        write: Callable[[bytes], None],
        transcript: Transcript | None = None,
        *,
        choices: int = 1,
        is_generated: bool = True,
    ) -> None:
        """`stream` is None for an unstreamed answer."""
        self.stream = stream
        self._opened: Callable[[], None] | None = opened
        self._write = write
        self._transcript = transcript
        self._choices = choices
        self._is_generated = is_generated
        self._framer = Framer()
        self._direct: Chunks | None = None
        """The stream, while its events need no closer look."""
        self._status = 0
        self._headers: dict[bytes, bytes] = {}
        self._unstreamed = bytearray()
        self._is_whole = False
        self.transport: asyncio.Transport | None = None
        self.gaps = Gaps()
        self._note_read = self.gaps.note_read
        self._raw, self._fold_at = (transcript.raw, transcript.fold_at) if transcript else ([], 16)

    @property
    def done(self) -> bool:
        return self.stream.done if self.stream else self._is_whole

    @property
    def has_every_finish(self) -> bool:
        """Whether nothing but the closing events can be missing."""
        return self.stream.has_every_finish if self.stream else self._is_whole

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
        self._status, self._headers, self.transport = status, headers, transport
        return self._forward if status == 200 and self.stream else self._gather

    def _gather(self, data: bytes) -> None:
        self._unstreamed += data
        check_size(self._unstreamed)

    def _forward(self, data: bytes) -> None:
        chunks = self._direct
        events = data.count(b"\n\n")
        if chunks and data.count(chunks.goes_on or b"") == events and data[-2:] == b"\n\n":
            self._write(chunks.usage.sub(b"", data) if chunks.usage else data)
            chunks.last = data
            chunks.pieces += events
            self._raw.append(data)
            self._note_read(monotonic())
        else:
            self._sift(data)
        if len(self._raw) >= self._fold_at:
            if self._transcript:
                self._transcript.fold()
            else:
                self._raw.clear()

    def _sift(self, data: bytes) -> None:
        """Forwards what the client should see of `data`, event by event."""
        events = [(event, payload(event)) for event in self._framer.feed(data).split(b"\n\n") if event]
        self._pass_on(self._vetted(events))
        if self.is_flowing and any(data for _, data in events):  # a comment is no sign of progress
            self._note_read(monotonic())
        stream, is_split = self.stream, self._framer.partial or self._framer.after_cr
        is_plain = self.is_flowing and not is_split
        self._direct = stream if is_plain and isinstance(stream, Chunks) and stream.goes_on else None

    def _vetted(self, events: Iterable[tuple[bytes, bytes]]) -> Iterator[Passed]:
        assert self.stream is not None
        has_begun = self.is_flowing
        for event, data in events:
            if data:
                for passed in self.stream.vet(event + b"\n\n", data):
                    has_begun = True
                    yield passed
            elif has_begun:
                yield b"", event + b"\n\n"

    def _pass_on(self, events: Iterable[Passed]) -> None:
        """What came before an error is still sent."""
        shown = []
        try:
            for kept, seen in events:
                self._raw.append(kept)
                shown.append(seen)
        finally:
            if shown:
                if opened := self._opened:
                    self._opened = None
                    opened()
                self._write(b"".join(shown))

    def check_end(self) -> None:
        """Call it when the reply has ended. It raises unless that looks like a whole answer."""
        if self._status != 200 or not self.stream:
            check_whole(self._status, bytes(self._unstreamed), self._choices, is_generated=self._is_generated)
            return
        if self._framer.partial.rstrip().endswith((b"}", DONE)):
            self._sift(b"\n\n")
        if not self.has_every_finish:
            raise TransportError("the stream ended before the answer did")

    def result(self) -> bytes:
        """Takes the answer for whole. It ends a stream, or returns an unstreamed answer."""
        self._is_whole = True
        self.write_last_events()
        return bytes(self._unstreamed)

    @property
    def header_lines(self) -> bytes:
        """Those of an unstreamed answer that its client needs. vLLM describes raw embeddings in
        `metadata`."""
        kind = _JSON if self._is_generated else self._headers.get(b"content-type", _JSON)
        metadata = self._headers.get(b"metadata")
        return b"content-type: %b\r\n%b" % (kind, b"metadata: %b\r\n" % metadata if metadata else b"")

    def write_last_events(self, finish: dict[str, object] | None = None) -> None:
        """Sends the closing events, unless the worker has. `finish` is a last chunk that it did not send."""
        if finish and isinstance(self.stream, Chunks):
            self._pass_on(self.stream.add(finish))
        if self.stream:
            self._pass_on(self.stream.last_events())

    def summary(self) -> Summary:
        """As much as is known, also of an answer that was cut short."""
        return summary_of(self.stream.last_payloads() if self.stream else [self._unstreamed])
