"""Which replicas may hold a prompt's prefix, so that a large fleet's caches need not all be searched."""

from tailcut.core.prompt import Prefix
from tailcut.router.schedule.replicas.replica import Replica

_EVERY = 4
"""Only so many-th a key is indexed."""
_MAX_HOLDERS = 4
_KEYS_IN_A_GENERATION = 100_000


class Affinity:
    """An index of what was sent where. It may be stale: each replica's own `cache` has the last word."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[Replica, ...]] = {}
        self._older: dict[int, tuple[Replica, ...]] = {}

    def holders(self, prefix: Prefix) -> tuple[Replica, ...]:
        """The latest replicas to have been sent the longest known part of `prefix`."""
        for key, _ in reversed(prefix[::_EVERY]):
            if holders := self._recent.get(key) or self._older.get(key):
                return holders
        return ()

    def remember(self, replica: Replica, prefix: Prefix) -> None:
        recent, alone = self._recent, (replica,)
        for key, _ in prefix[::_EVERY]:
            holders = recent.setdefault(key, alone)
            if replica not in holders:
                recent[key] = (*holders[1 - _MAX_HOLDERS :], replica)
        if len(recent) > _KEYS_IN_A_GENERATION:
            self._older = recent
            self._recent = {}
