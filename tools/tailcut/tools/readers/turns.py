"""Joins rows into sessions, where a later turn has only its new tokens, or waits for the answer before it."""

import itertools
from collections.abc import Iterable, Sequence

from tailcut.core.errors import InputError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS
from tailcut.tools.readers.entries import Entry, is_unix_time

BLOCK_TOKENS = 512
"""Of the blocks that are made up for a history, in a file that names none."""
_ENOUGH_TO_JUDGE = 3
_MOST = 0.8


def _sessions_in(entries: Iterable[Entry]) -> list[list[Entry]]:
    sessions: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.session:
            sessions.setdefault(entry.session, []).append(entry)
    return list(sessions.values())


def _share_that_repeat(pairs: Sequence[tuple[Entry, Entry]]) -> float:
    """Of later turns: those whose prompt looks as if it has the earlier one in it."""

    def repeats(earlier: Entry, later: Entry) -> bool:
        if earlier.block_ids and later.block_ids:
            whole_blocks = earlier.block_ids[:-1] or earlier.block_ids
            return later.block_ids[: len(whole_blocks)] == whole_blocks
        return (later.prompt_tokens or 0) > (earlier.prompt_tokens or 0)

    return sum(itertools.starmap(repeats, pairs)) / len(pairs)


def _has_only_new_tokens(pairs: Sequence[tuple[Entry, Entry]], *, by_format: bool) -> bool:
    """Raises InputError where the file could be read either way."""
    is_timed = all(later.time for _, later in pairs)
    has_delays = not is_timed and any(later.delay_s is not None or first.time for first, later in pairs)
    is_a_log = is_timed and (":" in pairs[0][1].time or bool(is_unix_time(pairs[0][1].time)))
    brings_history = any(later.row and later.row.prompt.messages > 2 for _, later in pairs)
    if is_a_log or brings_history or not (by_format or has_delays):
        return False
    has_blocks, grows = all(later.block_ids for _, later in pairs), _share_that_repeat(pairs) >= _MOST
    if has_blocks or (len(pairs) >= _ENOUGH_TO_JUDGE if grows else not is_timed):
        return not grows
    raise InputError(
        "a session's row could have its whole prompt, or only its new tokens: give --turns whole or new"
    )


def join(entries: Sequence[Entry], told: str | None, block_tokens: int, *, by_format: bool) -> str:
    """Gives turns their whole prompts, and the turn that each waits for. Returns what it did, if anything.

    `told` is `--turns`, and `by_format` says that the file's format has only new tokens in a row.
    """
    sessions = _sessions_in(entries)
    delayed = [entry for entry in entries if entry.delay_s is not None and not entry.time]
    if not sessions and 0 < len(delayed) < len(entries):
        raise InputError(f"line {delayed[0].line} has a delay, but no session: give --column session=NAME")
    if not (pairs := [pair for session in sessions for pair in itertools.pairwise(session)]):
        return ""
    adds = told == "new" if told else _has_only_new_tokens(pairs, by_format=by_format)
    if not adds and not any(
        later.delay_s is not None or first.time for first, later in pairs if not later.time
    ):
        return ""
    for session in sessions:
        if adds:
            _add_history(session)
        _share_blocks(session, block_tokens)
    for earlier, later in pairs:
        later.follows = None if later.time else earlier
    what = "only its turn's new tokens, so the history was added" if adds else "its whole prompt"
    return f"{len(sessions):,} sessions, where a row is taken to have {what} (see --turns)"


def _add_history(session: Sequence[Entry]) -> None:
    """Puts all earlier prompts and answers before each turn's own tokens."""
    for earlier, later in itertools.pairwise(session):
        history_tokens = (earlier.prompt_tokens or 0) + (earlier.output_tokens or 0)
        later.prompt_tokens = history_tokens + (later.prompt_tokens or 0)
        later.row = later.block_ids = None  # those are of its new tokens alone
        if later.prompt_tokens > MAX_OUTPUT_TOKENS:
            raise InputError(
                f"line {later.line}: its session is over the limit of {MAX_OUTPUT_TOKENS} tokens"
            )


def _share_blocks(session: Sequence[Entry], block_tokens: int) -> None:
    """Gives each turn that names no blocks those of the turn before, and new ones after them."""
    earlier: list[int] = []
    for turn in session:
        count, own = -(-(turn.prompt_tokens or 0) // block_tokens), hash((turn.session, turn.line))
        earlier = turn.block_ids = turn.block_ids or earlier[:count] + [own] * (count - len(earlier))


def timed_after(timed: Iterable[Entry], later_turns: Iterable[Entry]) -> list[Entry]:
    """Gives each later turn the earliest time at which it could come. It is left out if its session is."""
    kept, known = [], set(map(id, timed))
    for turn in later_turns:
        if turn.follows and id(turn.follows) in known:
            turn.at_s = turn.follows.at_s + (turn.delay_s or 0)
            known.add(id(turn))
            kept.append(turn)
    return kept
