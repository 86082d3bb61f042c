"""Appends lines to a file without ever failing or holding up a request.

A write to a pipe waits for its reader, so those are made by a thread, and lines are dropped while it is
behind.
"""

import logging
import os
import queue
import stat
import sys
import threading
from pathlib import Path

from tailcut.core.errors import InputError

_MOST_WAITING_LINES = 10_000
_CLOSE_WITHIN_S = 2.0

log = logging.getLogger(__name__)


class LineFile:
    """A path of - is standard output."""

    def __init__(self, path: Path) -> None:
        try:
            if str(path) == "-":
                self._descriptor = os.dup(sys.stdout.fileno())
            else:
                self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"cannot write the request log {path}: {error.strerror}") from None
        self._is_failing = False
        self._dropped = 0
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = None
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            self._thread = threading.Thread(target=self._keep_writing, daemon=True)
            self._thread.start()

    def write(self, line: bytes) -> None:
        if self._thread is None:
            self._write_now(line)
        elif self._waiting.qsize() < _MOST_WAITING_LINES:
            self._waiting.put(line)
        else:
            self._dropped += 1

    def _keep_writing(self) -> None:
        while line := self._waiting.get():
            self._write_now(line)
            if self._waiting.empty():
                self._log_dropped()
        self._log_dropped()
        os.close(self._descriptor)

    def _log_dropped(self) -> None:
        """Only once the reader has caught up, since the process's own log may go to it too."""
        if dropped := self._dropped:
            self._dropped -= dropped
            log.error("%d lines of the request log were dropped while it was not read", dropped)

    def _write_now(self, line: bytes) -> None:
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.error("cannot write the request log: %s", error.strerror)
            self._is_failing = True

    def close(self) -> None:
        if self._thread:
            self._waiting.put(None)
            self._thread.join(_CLOSE_WITHIN_S)
        else:
            os.close(self._descriptor)
