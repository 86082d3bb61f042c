"""One file of API keys, which is followed as it changes."""

import hashlib
import logging
from pathlib import Path

from tailcut.core.errors import InputError
from tailcut.core.files.keys import Key, parse_keys, still_standing
from tailcut.core.files.text import every_line

_MAX_BYTES = 16 << 20

log = logging.getLogger(__name__)


def digest_of(key: str) -> bytes:
    """Keys are compared by digest, so that the time a lookup takes says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class KeyFile:
    """It has no keys until it is reloaded for the first time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text: str | None = None
        """As it was last read."""
        self._is_applied = False
        self.keys: dict[bytes, Key] = {}
        """By digest."""
        self.problem = ""
        """What is wrong with the file, if anything."""

    def reload(self) -> None:
        try:
            text, problem = "".join(every_line(self._path, _MAX_BYTES)), ""
        except InputError as error:
            text, problem = "", str(error)
            if self._path.exists():  # as when the router is out of file descriptors, which revokes nothing
                self._text = None
                self._report(f"{problem}; the keys stay as they were")
                return
        if text == self._text and self._is_applied:
            return
        # A bad file counts only when it is read for the second time, since it may be half written.
        is_settled = text == self._text or not self.keys
        self._text = text
        try:
            keys = parse_keys(text, self._path)
        except InputError as error:
            keys, problem = still_standing(text, self.keys.values()), problem or str(error)
        self._is_applied = is_settled or not problem
        if self._is_applied:
            self.keys = {digest_of(key.key): key for key in keys}
            self._report(problem)

    def _report(self, problem: str) -> None:
        if problem and problem != self.problem:
            log.error("%d API keys work, and their file has a mistake: %s", len(self.keys), problem)
        self.problem = problem
