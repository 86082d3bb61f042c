"""Sessions of an agent, as callanjfox/kv-cache-tester records them: a line a session, with its `requests`.

A turn has no time of its own: it starts when the one before has ended and its `think_time` has passed. Its
`hash_runs` name its prompt's blocks as runs of [first id, count], and ids mean nothing outside a session.

Sessions whose `tool_tokens` are equal are taken to begin with the same tools. If their `system_tokens` are
equal too, they share their system prompt as well.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailcut.core.errors import InputError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS, Prefix, prefix_lengths
from tailcut.tools.readers.records import read_records
from tailcut.tools.readers.report import Report

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_OUTPUT_TOKENS)]
_Ints = NDArray[np.int64]
_KEYED_AT = np.array(list(prefix_lengths(MAX_OUTPUT_TOKENS)))
_LARGEST_BLOCK_TOKENS = 1024
"""An engine's blocks are joined up to this size wherever no prompt ends or branches. That gives the same hits
as small blocks would, and is far quicker to simulate."""


class _Request(msgspec.Struct):
    prompt_tokens: _Count | None = msgspec.field(name="in", default=None)
    output_tokens: _Count | None = msgspec.field(name="out", default=None)
    think_time: Annotated[float, msgspec.Meta(ge=0, le=1e7)] | None = None
    hash_runs: list[tuple[Annotated[int, msgspec.Meta(ge=0, le=1 << 30)], _Count]] = []
    requests: "list[_Request] | None" = None
    """A subagent's."""
    tool_tokens: _Count | None = None
    system_tokens: _Count | None = None


class _Session(_Request, kw_only=True):
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]


@dataclass(slots=True)
class Turn:
    """One request of a session."""

    prompt_tokens: int
    output_tokens: int
    prefix: Prefix
    """As the router keys it."""
    blocks: Prefix
    """As an engine caches it."""
    after: int
    """How many turns back is the one that it waits for. 0 for the first of a session."""
    think_s: float
    is_nested: bool
    """It is a subagent's."""


def _every_request(agent: _Request) -> Iterator[_Request]:
    for request in agent.requests or ():
        yield from [request] if request.requests is None else _every_request(request)


class _Turns:
    """The turns of one session, a subagent's in their place among them."""

    def __init__(self, number: int, session: _Session) -> None:
        self._number = number
        self._block_tokens = session.block_size
        self._keys: dict[int, tuple[int, int]] = {}
        """So that turns share the memory of what they have in common, which is nearly everything."""
        self._shared: dict[int, int] = {}
        """For each block that other sessions have too: a name for the tools or the system prompt it is in."""
        self._shared_ends: dict[int, int] = {}
        self._request_ends: dict[int, int] = {}
        """These two give a position, in tokens, by the id of the block that ends there."""
        runs = (np.array(each.hash_runs)[:, 1] for each in _every_request(session) if each.hash_runs)
        self._branches = (
            np.unique([0, *(end for counts in runs for end in counts.cumsum())]) * session.block_size
        )
        self.turns: list[Turn] = []

    def _ids_at(self, runs: list[tuple[int, int]], lengths: _Ints) -> _Ints:
        """The id of the block that holds the last token of each of these beginnings."""
        firsts, counts = np.array(runs).T
        ends, blocks = counts.cumsum(), (lengths - 1) // self._block_tokens
        run = np.searchsorted(ends, blocks, "right")
        return np.asarray(firsts[run] + blocks - (ends - counts)[run])

    def _keyed(self, runs: list[tuple[int, int]], lengths: _Ints) -> Prefix:
        names, known = self._ids_at(runs, lengths) << 25 | lengths, self._keys
        return [known.get(name) or self._new_key(name) for name in names.tolist()]

    def _new_key(self, name: int) -> tuple[int, int]:
        block, length = divmod(name, 1 << 25)
        key = hash((self._shared[block], length)) if block in self._shared else (self._number << 56) + name
        return self._keys.setdefault(name, (key, length))

    def _note_shared(self, agent: _Request, first: _Request) -> None:
        tools, system = agent.tool_tokens or 0, agent.system_tokens or 0
        most = self._block_tokens * sum(count for _, count in first.hash_runs)
        for start, end, name in ((0, tools, tools), (tools, tools + system, tools << 25 | system)):
            lengths = np.arange(self._block_tokens, min(end, most) + 1, self._block_tokens)
            if len(lengths := lengths[lengths > start]):
                ids = self._ids_at(first.hash_runs, lengths).tolist()
                self._shared |= dict.fromkeys(ids, name)
                self._shared_ends[ids[-1]] = int(lengths[-1])

    def _with_ends(
        self, runs: list[tuple[int, int]], lengths: _Ints, ends: dict[int, int], most: int
    ) -> _Ints:
        """Adds those of `ends` that lie on this prompt."""
        ids, at = np.array([(block, end) for block, end in ends.items() if end <= most], int).reshape(-1, 2).T
        return np.union1d(lengths, at[self._ids_at(runs, at) == ids])

    def _prefix_and_blocks(self, runs: list[tuple[int, int]], prompt_tokens: int) -> tuple[Prefix, Prefix]:
        tokens = (
            min(prompt_tokens // self._block_tokens, sum(count for _, count in runs)) * self._block_tokens
        )
        if not tokens:
            return [], []
        branches = self._branches[(self._branches > 0) & (self._branches <= tokens)]
        branches = branches[[each not in self._shared for each in self._ids_at(runs, branches).tolist()]]
        cuts = np.union1d(np.arange(_LARGEST_BLOCK_TOKENS, tokens + 1, _LARGEST_BLOCK_TOKENS), branches)
        if (last := int(self._ids_at(runs, np.array([tokens]))[0])) not in self._shared:
            self._request_ends[last] = tokens
        keyed_at = self._with_ends(runs, _KEYED_AT[tokens >= _KEYED_AT], self._request_ends, tokens)
        return self._keyed(runs, keyed_at), self._keyed(
            runs, self._with_ends(runs, cuts, self._shared_ends, tokens)
        )

    def add(self, agent: _Request, previous: int | None = None) -> None:
        if first := next((each for each in agent.requests or () if each.hash_runs), None):
            self._note_shared(agent, first)
        for request in agent.requests or ():
            if request.requests is not None:
                self.add(request, previous)
                continue
            if request.prompt_tokens is None or request.output_tokens is None:
                raise ValueError("each of its requests needs `in` and `out`")
            after = 0 if previous is None else len(self.turns) - previous
            previous = len(self.turns)
            keys = self._prefix_and_blocks(request.hash_runs, request.prompt_tokens)
            sizes = max(1, request.prompt_tokens), max(1, request.output_tokens)
            self.turns.append(
                Turn(*sizes, *keys, after, request.think_time or 0, not isinstance(agent, _Session))
            )


def read_sessions(path: Path, bad: Report) -> Iterator[list[Turn]]:
    found = False
    for line, record in read_records(path, "requests".__eq__, bad):
        try:
            session = msgspec.convert(record, _Session, strict=False)
            if session.requests is None:
                raise ValueError("it has no `requests`")
            turns = _Turns(line, session)
            turns.add(session)
        except ValueError as error:
            bad.add(line, error)
        else:
            found |= bool(turns.turns)
            yield turns.turns
    if not found:
        raise InputError(f"no usable sessions in {bad or path}")
