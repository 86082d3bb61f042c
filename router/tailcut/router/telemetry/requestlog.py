"""Each request's timeline: the latest in memory, for diagnosis, and all in a file if one is given."""

import logging
from collections import deque
from pathlib import Path

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.timeline import Timeline
from tailcut.router.predict.features import stored
from tailcut.router.predict.learner import Prediction
from tailcut.router.telemetry.linefile import LineFile

KEPT = 10_000

log = logging.getLogger(__name__)


class RequestLog:
    """Where timelines go."""

    def __init__(self, path: Path | None, with_features: bool) -> None:
        """A path of - is standard output."""
        self._path = path
        self._with_features = with_features
        self._file = LineFile(path) if path else None
        self.recent: deque[bytes] = deque(maxlen=KEPT)

    @property
    def is_rotatable(self) -> bool:
        return str(self._path or "-") != "-"

    def reopen(self) -> None:
        """For after the file has been renamed. If that fails, lines go on to the old one."""
        assert self._path is not None
        try:
            new = LineFile(self._path)
        except InputError as error:
            log.error("%s", error)
        else:
            self.close()
            self._file = new

    def write(self, timeline: Timeline, prediction: Prediction | None, *, is_private: bool) -> None:
        """Anyone who reaches the admin port can read the latest, so those may not say whose they are."""
        shown = msgspec.structs.replace(timeline, tenant="", client="") if is_private else timeline
        self.recent.append(msgspec.json.encode(shown) + b"\n")
        if self._file is None:
            return
        if prediction and self._with_features:
            timeline = msgspec.structs.replace(timeline, features=stored(prediction.features))
        self._file.write(msgspec.json.encode(timeline) + b"\n")

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
