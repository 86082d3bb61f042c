"""Which replicas probably hold a prompt's prefix, judged from what each has been sent."""

from tailcut.core.prompt import Prefix
from tailcut.router.schedule.replica import Replica

_ASSUMED_KV_TOKENS = 400_000
_MAX_KEYS = 4096
_MAX_HOLDERS = 4


def cached_tokens(replica: Replica, prefix: Prefix) -> int:
    found = 0
    for key, tokens in prefix:
        if key not in replica.cached:
            break
        found = tokens
    return found


class Affinity:
    """Mirrors each engine's prefix cache: least recently used out first, within the size of its KV cache."""

    def __init__(self) -> None:
        self._holders: dict[int, list[Replica]] = {}

    def holders(self, prefix: Prefix) -> tuple[list[Replica], int]:
        """The latest replicas to have been sent the longest known part of `prefix`, and its length."""
        for key, tokens in reversed(prefix):
            if holders := self._holders.get(key):
                return holders, tokens
        return [], 0

    def remember(self, replica: Replica, prefix: Prefix) -> None:
        cached, index = replica.cached, self._holders
        # From the end, so that a prompt is forgotten from its end, as in the engine.
        for at in range(len(prefix) - 1, -1, -1):
            key, tokens = prefix[at]
            if key in cached:
                cached.move_to_end(key)
            else:
                cached[key] = size = tokens - (prefix[at - 1][1] if at else 0)
                replica.cached_tokens += size
            if (holders := index.get(key)) is None:
                index[key] = [replica]
            elif replica not in holders:
                holders[:] = *holders[1 - _MAX_HOLDERS :], replica
        self._shrink(replica, replica.kv_tokens or _ASSUMED_KV_TOKENS)

    def forget(self, replica: Replica) -> None:
        self._shrink(replica, 0)

    def _shrink(self, replica: Replica, to_tokens: int) -> None:
        while replica.cached_tokens > to_tokens or len(replica.cached) > _MAX_KEYS:
            key, size = replica.cached.popitem(last=False)
            replica.cached_tokens -= size
            if replica in (holders := self._holders.get(key, [])):
                holders.remove(replica)
                if not holders:
                    del self._holders[key]
