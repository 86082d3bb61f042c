"""What no single row says, but a file's rows show together."""

import statistics
from collections.abc import Sequence

from tailcut.core.errors import InputError
from tailcut.tools.readers.entries import Entry

_BLOCK_SIZES = [1 << power for power in range(13)]
_SIZES_TO_JUDGE_TEXT = 5
_LONGEST_PLACEHOLDER_TOKENS = 24


def ends_in_totals(entries: Sequence[Entry]) -> bool:
    """Whether the last row, though it has no label, is the sum of the others."""
    return len(entries) > 3 and all(
        0 < sum(getattr(entry, size) or 0 for entry in entries[:-1]) == getattr(entries[-1], size)
        for size in ("prompt_tokens", "output_tokens")
    )


def drop_a_placeholder(entries: Sequence[Entry]) -> int:
    """A few words, for prompts that are far larger and of many sizes, are not their text. Returns how many
    had such words."""
    rows = [entry.row for entry in entries if entry.row]
    sizes = {row.prompt_tokens or 0 for row in rows}
    if len(sizes) < _SIZES_TO_JUDGE_TEXT:
        return 0
    longest_tokens = max(row.prompt.tokens for row in rows)
    if longest_tokens > _LONGEST_PLACEHOLDER_TOKENS or statistics.median(sizes) < 10 * longest_tokens:
        return 0
    for entry in entries:
        entry.row = None
    return len(rows)


def block_tokens(entries: Sequence[Entry], usual: int) -> int:
    """The size of a block, from how many blocks each prompt has. Raises InputError if several sizes fit."""

    def misses(size: int) -> int:
        return sum(abs(len(each.block_ids or ()) - (each.prompt_tokens or 0) / size) >= 1 for each in entries)

    fitting = [size for size in _BLOCK_SIZES if misses(size) <= len(entries) / 10]
    if len(fitting) == 1 or usual in fitting:
        return usual if usual in fitting else fitting[0]
    raise InputError("its lengths and block ids do not tell how many tokens a block has: give --block-tokens")
