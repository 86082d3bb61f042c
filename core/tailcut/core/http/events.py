"""Server-sent events, cut at whole events however the bytes were split on the way."""

from collections.abc import Iterator

from tailcut.core.http.client import TransportError

DONE = b"[DONE]"
MAX_EVENT_BYTES = 16 << 20


class Framer:
    """Holds back the start of an event until its end has come."""

    __slots__ = ("after_cr", "partial")

    def __init__(self) -> None:
        self.partial = b""
        self.after_cr = False

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes, with LF line endings. May be empty."""
        if self.after_cr:
            data = data.removeprefix(b"\n")
        self.after_cr = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events, gap, self.partial = (self.partial + data).rpartition(b"\n\n")
        if len(self.partial) > MAX_EVENT_BYTES:
            raise TransportError(f"an event is over the limit of {MAX_EVENT_BYTES} bytes")
        return events + gap


def payload(event: bytes) -> bytes:
    """The data of one event. Empty for a comment."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return event[6:]
    return b"\n".join(line[5:].removeprefix(b" ") for line in event.split(b"\n") if line.startswith(b"data:"))


def payloads(events: bytes) -> Iterator[bytes]:
    """The JSON of each of some whole events."""
    for event in events.split(b"\n\n"):
        if event and (data := payload(event)) and data != DONE:
            yield data
