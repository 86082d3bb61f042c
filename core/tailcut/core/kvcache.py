"""An engine's KV memory, which running requests share with the prefix cache.

A block of a prompt is *held* while a request uses it, and is stored once however many do. After that it stays
*cached* until its room is needed, the least recently used going first. The sim engine keeps its memory this
way, and the router keeps one of these for each replica as its belief about the real one.
"""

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

    def find(self, prefix: Prefix) -> int:
        """The leading tokens that need no prefill."""
        return _leading_tokens(prefix, self._sizes)

    def find_held(self, prefix: Prefix) -> int:
        """The leading tokens that would take no more room."""
        return _leading_tokens(prefix, self._users)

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
            self.tokens -= self._sizes.pop(self._unused.popitem(last=False)[0])
