"""A simulated cache in host memory. It has a copy of every prompt, and drops the least recently used."""

from tailcut.core.kvcache import KvCache
from tailcut.core.prompt import Prefix
from tailcut.workers.sim.profile import Profile


class HostCache:
    """With a size of 0, it never has anything."""

    def __init__(self, profile: Profile) -> None:
        self._blocks = KvCache()
        self._most_tokens = profile.host_cache_tokens
        self._s_per_token = profile.kv_bytes / (profile.host_gigabytes_per_second * 1e9)
        self._busy_until = 0.0
        self.loaded_tokens = 0

    @property
    def loaded_s(self) -> float:
        return self.loaded_tokens * self._s_per_token

    def find(self, blocks: Prefix) -> int:
        return self._blocks.find(blocks)

    def store(self, blocks: Prefix) -> None:
        if self._most_tokens:
            self._blocks.hold(blocks)
            self._blocks.release(blocks)
            self._blocks.evict_to(self._most_tokens)

    def load(self, tokens: int, now: float) -> float:
        """Returns when they will be on the GPUs. Loads go one at a time, and hold no step up."""
        self.loaded_tokens += tokens
        self._busy_until = max(now, self._busy_until) + tokens * self._s_per_token
        return self._busy_until
