"""What a replica keeps beyond its GPUs, in host memory or anywhere else. Nothing is configured.

Such a tier holds the blocks that the GPUs evicted last. Its *reach* is how many tokens can be evicted after a
block before that block is gone. The reach is learned from the prompts that an engine says were cached, though
they should have left its GPUs: a hit extends it, and a miss shortens it. So it is also found on an engine
whose metrics do not mention it.
"""

from tailcut.core.kvcache import KvCache
from tailcut.core.prompt import Prefix
from tailcut.router.schedule.costs.fits import Ratio

_ASSUMED_S_PER_TOKEN = 3e-6
"""About an 8B model's KV at 40 GB/s."""
_ASSUMED_REACH = 4
"""In sizes of the GPUs' KV, for an engine that says it has a host cache. Misses soon correct it."""
_BEYOND_A_HIT = 1.1
"""A hit shows that the reach is at least its depth. Taking it for more lets the rest be found."""
_LEAST_TELLING_TOKENS = 1024
"""A smaller part of a prompt is within the error of the estimate of its size."""
_BLOCKS_TO_FIND_ONE = 1024
_TOKENS_IN_A_BLOCK = 128
_MOST_BLOCKS = 32_768
"""Enough evicted blocks are remembered to cover the reach, within these bounds on the router's memory."""


class HostTier:
    """What the router believes about one replica's cache in host memory."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._cache.most_evicted_blocks = _BLOCKS_TO_FIND_ONE
        self.reach_tokens = 0.0
        self.is_declared = False
        """Whether the engine's metrics say that it has one."""
        self.may_reach_further = True
        """Until a miss shows where its reach ends."""
        self._s_per_token = Ratio(_ASSUMED_S_PER_TOKEN, 100)
        self._loads = 0.0, 0.0

    def find(self, prefix: Prefix) -> int:
        """The leading tokens that it or the GPUs have."""
        return self._cache.find_evicted(prefix, self.reach_tokens) if self.reach_tokens else 0

    def load_s(self, tokens: float) -> float:
        return tokens * self._s_per_token.value

    def _set_reach(self, tokens: float) -> None:
        self.reach_tokens = tokens
        self._cache.most_evicted_blocks = min(
            _MOST_BLOCKS, _BLOCKS_TO_FIND_ONE + int(tokens / _TOKENS_IN_A_BLOCK)
        )

    def take_report(self, loads: tuple[float, float], kv_tokens: int) -> None:
        if not self.is_declared:
            self.is_declared = True
            self._set_reach(_ASSUMED_REACH * kv_tokens)
        tokens, seconds = loads[0] - self._loads[0], loads[1] - self._loads[1]
        if tokens > 0 and seconds > 0:
            self._s_per_token.observe(seconds, tokens)
            self._loads = loads
        elif tokens < 0:  # the engine has restarted
            self._loads = loads

    def take_hit_report(self, on_gpus: int, remembered: int, depth: int, cached: float) -> None:
        """Of one prompt: the tokens that were on the GPUs, those that had at least been there, the depth of
        the last of those, and the tokens that the engine says it had cached."""
        if remembered - on_gpus < _LEAST_TELLING_TOKENS:
            return
        self.may_reach_further = cached > (on_gpus + remembered) / 2
        if self.may_reach_further:
            self._set_reach(max(self.reach_tokens, _BEYOND_A_HIT * depth))
        elif depth < self.reach_tokens:
            self._set_reach((self.reach_tokens + 3 * depth) / 4)
