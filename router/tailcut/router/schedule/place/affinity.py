"""Which replicas may hold a prompt's prefix, so that a large fleet's caches need not all be searched."""

from tailcut.core.prompt import Prefix
from tailcut.router.schedule.replicas.replica import Replica

_EVERY = 4
"""Index every fourth prefix key. That quarters the memory, and a lookup is at most three keys short."""
_MAX_HOLDERS = 4
"""Replicas kept for a key. A prefix that more of them hold is common, and needs no index to be found."""
_KEYS_IN_A_GENERATION = 100_000
"""The index keeps two generations of this many keys, which bounds its memory to a few tens of MB."""


class Affinity:
    """An index of which prefixes were sent where. It may be stale, so a replica's own `cache` decides."""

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
