"""Says when the process has run out of file descriptors. The event loop then drops connections in silence."""

import errno
import logging
import math
import os
import resource

_SPARE = 4
"""A busy router frees and takes them all the time, so it counts as out when it has fewer than this."""
_LOG_EVERY_S = 60.0

log = logging.getLogger(__name__)


class Descriptors:
    """Logs at most once a minute."""

    def __init__(self) -> None:
        self._logged_at = -math.inf

    def are_out(self, now: float) -> bool:
        opened: list[int] = []
        try:
            opened.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(_SPARE))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) and now - self._logged_at > _LOG_EVERY_S:
                self._logged_at = now
                limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                log.error("out of file descriptors at %d, so connections fail: raise `ulimit -n`", limit)
        for descriptor in opened:
            os.close(descriptor)
        return len(opened) < _SPARE
