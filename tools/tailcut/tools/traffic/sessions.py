"""Sessions of an agent, as callanjfox/kv-cache-tester records them: a line a session, with its `requests`.

A turn has no time of its own: it starts when the one before has ended and its `think_time` has passed. Its
`hash_runs` name its prompt's blocks as runs of [first id, count], and ids mean nothing outside a session.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from tailcut.core.errors import InputError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS, Prefix, prefix_lengths
from tailcut.tools.readers.records import read_records
from tailcut.tools.readers.report import Report

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_OUTPUT_TOKENS)]
_KEYED_AT = np.array(list(prefix_lengths(MAX_OUTPUT_TOKENS)))


class _Request(msgspec.Struct):
    prompt_tokens: _Count | None = msgspec.field(name="in", default=None)
    output_tokens: _Count | None = msgspec.field(name="out", default=None)
    think_time: Annotated[float, msgspec.Meta(ge=0, le=1e7)] | None = None
    hash_runs: list[tuple[Annotated[int, msgspec.Meta(ge=0, le=1 << 30)], _Count]] = []
    requests: "list[_Request] | None" = None
    """A subagent's."""


class _Session(msgspec.Struct):
    requests: list[_Request]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]


@dataclass(slots=True)
class Turn:
    """One request of a session."""

    prompt_tokens: int
    output_tokens: int
    prefix: Prefix
    after: int
    """How many turns back is the one that it waits for. 0 for the first of a session."""
    think_s: float


class _Turns:
    """The turns of one session, a subagent's in their place among them."""

    def __init__(self, number: int, block_tokens: int) -> None:
        self._number = number
        self._block_tokens = block_tokens
        self._blocks: dict[int, tuple[int, int]] = {}
        """So that turns share the memory of what they have in common, which is nearly everything."""
        self.turns: list[Turn] = []

    def _prefix(self, runs: list[tuple[int, int]], tokens: int) -> Prefix:
        if not runs:
            return []
        firsts, counts = np.array(runs).T
        ends = counts.cumsum()
        at = _KEYED_AT[: np.searchsorted(_KEYED_AT, min(tokens, ends[-1] * self._block_tokens), "right")]
        blocks = (at - 1) // self._block_tokens
        run = np.searchsorted(ends, blocks, "right")
        names = (firsts[run] + blocks - (ends - counts)[run]) << 25 | at
        known, salt = self._blocks, self._number << 56
        return [
            known.get(name) or known.setdefault(name, (salt + name, length))
            for name, length in zip(names.tolist(), at.tolist(), strict=True)
        ]

    def add(self, requests: list[_Request], previous: int | None = None) -> None:
        for request in requests:
            if request.requests is not None:
                self.add(request.requests, previous)
                continue
            if request.prompt_tokens is None or request.output_tokens is None:
                raise ValueError("each of its requests needs `in` and `out`")
            after = 0 if previous is None else len(self.turns) - previous
            previous = len(self.turns)
            prefix = self._prefix(request.hash_runs, request.prompt_tokens)
            sizes = max(1, request.prompt_tokens), max(1, request.output_tokens)
            self.turns.append(Turn(*sizes, prefix, after, request.think_time or 0))


def read_sessions(path: Path, bad: Report) -> Iterator[list[Turn]]:
    found = False
    for line, record in read_records(path, "requests".__eq__, bad):
        try:
            session = msgspec.convert(record, _Session, strict=False)
            turns = _Turns(line, session.block_size)
            turns.add(session.requests)
        except ValueError as error:
            bad.add(line, error)
        else:
            found |= bool(turns.turns)
            yield turns.turns
    if not found:
        raise InputError(f"no usable sessions in {bad or path}")
