"""Each request's timeline: the latest in memory, for diagnosis, and all in a file if one is given."""

import logging
import sys
from collections import deque
from pathlib import Path

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.timeline import Timeline
from tailcut.router.predict.features import stored
from tailcut.router.predict.learner import Prediction

KEPT = 10_000

log = logging.getLogger(__name__)


class RequestLog:
    """Where timelines go."""

    def __init__(self, path: Path | None, with_features: bool) -> None:
        """A path of - is standard output."""
        own = str(path) != "-"
        try:
            self._file = open(path if own else sys.stdout.fileno(), "ab", 0, closefd=own) if path else None  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot write the request log {path}: {error.strerror}") from None
        self._with_features, self._failing = with_features, False
        self.recent: deque[bytes] = deque(maxlen=KEPT)

    def write(self, timeline: Timeline, prediction: Prediction | None) -> None:
        self.recent.append(line := msgspec.json.encode(timeline) + b"\n")
        if self._file is None:
            return
        if prediction and self._with_features:
            line = (
                msgspec.json.encode(msgspec.structs.replace(timeline, features=stored(prediction.features)))
                + b"\n"
            )
        try:
            self._file.write(line)
            self._failing = False
        except OSError as error:  # a full disk must not fail requests
            if not self._failing:
                log.error("cannot write the request log: %s", error.strerror)
            self._failing = True

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
