"""An engine's KV memory, which running requests share with the prefix cache.

A block of a prompt is *held* while a request uses it, and is stored once however many do. After that it stays
*cached* until its room is needed, the least recently used going first. The sim engine keeps its memory this
way, and the router keeps one of these for each replica as its belief about the real one.

A cache in host memory has a copy of every block, and it too drops the least recently used. So it holds what
the GPUs hold, and beyond that the blocks that they evicted last.
"""

import bisect
import math
from collections import OrderedDict
from collections.abc import Container

from tailcut.core.prompt import Prefix

USABLE_KV = 0.9
"""The share of an engine's KV to plan on: the rest is for answers that run longer than predicted."""


def _leading_tokens(prefix: Prefix, present: Container[int]) -> int:
    """A prompt is forgotten from its end, so the blocks that are present can be found by bisection."""
    if not prefix or prefix[0][0] not in present:
        return 0
    low, high = 1, len(prefix)
    while low < high:
        middle = (low + high) // 2
        if prefix[middle][0] in present:
            low = middle + 1
        else:
            high = middle
    return prefix[low - 1][1]


class KvCache:
    """Blocks of prompts, by key. What requests generate is their owner's to count."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()
        self.tokens = 0
        self.held_tokens = 0
        self._evicted: OrderedDict[int, int] = OrderedDict()
        """The latest blocks to be evicted, each with what `_evicted_tokens` was before it."""
        self._evicted_tokens = 0
        self.most_evicted_blocks = 0
        """How many of those are remembered."""

    def find(self, prefix: Prefix) -> int:
        """The leading tokens that need no prefill."""
        return _leading_tokens(prefix, self._sizes)

    def find_held(self, prefix: Prefix) -> int:
        """The leading tokens that would take no more room."""
        return _leading_tokens(prefix, self._users)

    def find_evicted(self, prefix: Prefix, within_tokens: float = math.inf) -> int:
        """As `find`, with the blocks after which at most so many tokens have been evicted."""
        oldest, sizes, evicted = self._evicted_tokens - within_tokens, self._sizes, self._evicted
        count = bisect.bisect_left(
            prefix,
            True,
            key=lambda block: block[0] not in sizes and evicted.get(block[0], -math.inf) <= oldest,
        )
        return prefix[count - 1][1] if count else 0

    def depth_of(self, prefix: Prefix, tokens: int) -> int:
        """The tokens that have been evicted since the block that ends a beginning of this length."""
        key = prefix[bisect.bisect_left(prefix, tokens, key=lambda block: block[1])][0]
        return self._evicted_tokens - self._evicted.get(key, self._evicted_tokens)

    def hold(self, prefix: Prefix) -> None:
        sizes, users, start = self._sizes, self._users, 0
        for key, end in prefix:
            if key in users:
                users[key] += 1
            else:
                users[key] = 1
                if key in sizes:
                    del self._unused[key]
                else:
                    sizes[key] = end - start
                    self.tokens += end - start
                    self._evicted.pop(key, None)
                self.held_tokens += sizes[key]
            start = end

    def release(self, prefix: Prefix) -> None:
        users = self._users
        for key, _ in reversed(prefix):
            if users[key] > 1:
                users[key] -= 1
            else:
                del users[key]
                self._unused[key] = None
                self.held_tokens -= self._sizes[key]

    def evict_to(self, tokens: float, blocks: int = 1 << 30) -> None:
        while self._unused and (self.tokens > tokens or len(self._unused) > blocks):
            key = self._unused.popitem(last=False)[0]
            self.tokens -= (size := self._sizes.pop(key))
            self._evicted[key] = self._evicted_tokens
            self._evicted_tokens += size
        while len(self._evicted) > self.most_evicted_blocks:
            self._evicted.popitem(last=False)
