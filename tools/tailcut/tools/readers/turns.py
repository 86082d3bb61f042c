"""Joins rows into sessions, where a later turn has only its new tokens, or waits for the answer before it."""

import itertools
from collections.abc import Iterable, Sequence

from tailcut.core.errors import InputError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS
from tailcut.tools.readers.entries import Entry

BLOCK_TOKENS = 512
"""Of the blocks that are made up for a history, in a file that names none."""
_ENOUGH_TO_JUDGE = 3


def sessions_in(entries: Iterable[Entry]) -> list[list[Entry]]:
    sessions: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.session:
            sessions.setdefault(entry.session, []).append(entry)
    return list(sessions.values())


def _repeats(earlier: Entry, later: Entry) -> bool:
    """Whether the later prompt looks as if it has the earlier one in it."""
    if earlier.block_ids and later.block_ids:
        whole_blocks = earlier.block_ids[:-1] or earlier.block_ids
        return later.block_ids[: len(whole_blocks)] == whole_blocks
    return (later.prompt_tokens or 0) > (earlier.prompt_tokens or 0) + (earlier.output_tokens or 0)


def has_only_new_tokens(sessions: Sequence[Sequence[Entry]], *, by_format: bool) -> bool:
    """A log has a time for each whole prompt. Of any other file, the sizes and the blocks tell."""
    pairs = [pair for session in sessions for pair in itertools.pairwise(session)]
    if not pairs or not (by_format or any(later.delay_s is not None for _, later in pairs)):
        return False
    if any(later.row and later.row.prompt.messages > 2 for _, later in pairs):  # it brings its history
        return False
    is_telling = len(pairs) >= _ENOUGH_TO_JUDGE or bool(pairs[0][1].block_ids)
    return not is_telling or sum(itertools.starmap(_repeats, pairs)) < 0.8 * len(pairs)


def add_history(session: Sequence[Entry]) -> None:
    """Puts all earlier prompts and answers before each turn's own tokens."""
    for earlier, later in itertools.pairwise(session):
        history_tokens = (earlier.prompt_tokens or 0) + (earlier.output_tokens or 0)
        later.prompt_tokens = history_tokens + (later.prompt_tokens or 0)
        later.row = later.block_ids = None  # those are of its new tokens alone
        if later.prompt_tokens > MAX_OUTPUT_TOKENS:
            raise InputError(
                f"line {later.line}: its session is over the limit of {MAX_OUTPUT_TOKENS} tokens"
            )


def share_blocks(session: Sequence[Entry], block_tokens: int) -> None:
    """Gives each turn that names no blocks those of the turn before, and new ones after them."""
    earlier: list[int] = []
    for turn in session:
        count, own = -(-(turn.prompt_tokens or 0) // block_tokens), hash((turn.session, turn.line))
        earlier = turn.block_ids = turn.block_ids or earlier[:count] + [own] * (count - len(earlier))


def link(session: Sequence[Entry]) -> None:
    """A turn with a delay, or with no time of its own, waits for the answer before it."""
    for earlier, later in itertools.pairwise(session):
        if later.delay_s is not None or not later.time:
            later.follows = earlier


def timed_after(timed: Iterable[Entry], later_turns: Iterable[Entry]) -> list[Entry]:
    """Gives each later turn the earliest time at which it could come. It is left out if its session is."""
    kept, known = [], set(map(id, timed))
    for turn in later_turns:
        if turn.follows and id(turn.follows) in known:
            turn.at_s = turn.follows.at_s + (turn.delay_s or 0)
            known.add(id(turn))
            kept.append(turn)
    return kept
