"""Keeps a flex stream from its client for as long as a recall would have to start it again.

A client must never see an answer begin twice. So it is sent nothing until the answer could be continued from
where it stands, or, for an answer that never could be, until it is whole.
"""

from collections.abc import Callable

from tailcut.router.relay.reply import check_size
from tailcut.router.relay.transcript import Transcript


class Hold:
    """Stands between one attempt's relay and the client. `opened` is called before the first `write`."""

    def __init__(
        self, transcript: Transcript | None, opened: Callable[[], None], write: Callable[[bytes], None]
    ) -> None:
        self._transcript = transcript
        self._opened = opened
        self._write = write
        self._held: bytearray | None = bytearray()

    def write(self, events: bytes) -> None:
        if self._held is None:
            self._write(events)
            return
        self._held += events
        check_size(self._held)
        if self._transcript and self._transcript.can_continue() and self._transcript.text:
            self.release()

    def release(self) -> None:
        if held := self._held:
            self._held = None
            self._opened()
            self._write(bytes(held))
