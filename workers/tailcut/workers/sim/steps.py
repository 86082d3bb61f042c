"""Continuous batching as vLLM schedules it, with no clock. The sim engine and the simulator share it.

A caller asks for a `plan`, lets `duration_s` pass, and then commits it. Between arrivals and endings all
steps are alike, so one plan can stand for many, and a step costs the same whatever the size of the batch.

When KV runs out, the latest sequence to start is preempted: it waits again, and then recomputes what the
cache no longer has of it.

In a hand-off, the first leg ends with its KV `kept` until someone calls `release`. The second leg is given
room for that KV and is then `receiving`, outside the batch, until its caller says that the KV has `arrived`.
A sequence that loads a part of its prompt from the host cache waits in the same way.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from tailcut.core.kvcache import KvCache
from tailcut.core.prompt import Prefix, pairs_in
from tailcut.workers.sim.host import HostCache
from tailcut.workers.sim.profile import Profile

UNRANKED = 3
"""The `size_class` after short, medium and long, for work that no report ranks."""


@dataclass(slots=True, eq=False)
class Sequence:
    """One answer inside an engine."""

    prompt_tokens: int
    output_tokens: int
    owner: Any
    blocks: Prefix = field(default_factory=list)
    priority: int = 0
    size_class: int = 0
    keeps_kv: bool = False
    """It is the first leg of a hand-off."""
    pulls_kv: bool = False
    """It is a second leg, whose KV has yet to arrive."""
    loading_tokens: int = 0
    """Of its prompt, which have yet to come from the host cache."""
    cached_tokens: int = 0
    generated: int = 0
    """Up to date except while it decodes: see `Steps.generated`."""
    to_prefill: int = 0
    since_step: int = 0
    order: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def unshared_tokens(self) -> int:
        return self.tokens - (self.blocks[-1][1] if self.blocks else 0)


class Steps:
    """An engine's waiting and running sequences, and what its next step does."""

    def __init__(self, profile: Profile, slots: int, *, chunked_prefill: bool = True) -> None:
        self._profile, self._slots, self._chunked = profile, slots, chunked_prefill
        self.cache = KvCache()
        self.host = HostCache(profile)
        self._unshared_tokens = 0
        """KV outside the cache's blocks: the ends of prompts, and what has been generated."""
        self._context_tokens = 0
        """What the decoding sequences read in a step."""
        self._pairs = 0.0
        self.preemptions = 0
        self._order = itertools.count()
        self._queue: list[tuple[int, int, Sequence]] = []
        self._ends: list[tuple[int, int, Sequence]] = []
        self._step = 0
        self._chunks: list[tuple[Sequence, int]] = []
        self._decodes = True
        self.waiting: set[Sequence] = set()
        self.prefilling: dict[Sequence, None] = {}
        self.decoding: dict[Sequence, None] = {}
        self.receiving: set[Sequence] = set()
        self.kept: set[Sequence] = set()
        self.decoding_by_class = [0] * (UNRANKED + 1)
        self.started: list[Sequence] = []
        """Those that the latest plan took from the queue."""

    @property
    def kv_tokens(self) -> int:
        """In use by running sequences."""
        return self.cache.held_tokens + self._unshared_tokens

    def add(self, sequence: Sequence) -> None:
        if not self._profile.prefix_caching:
            sequence.blocks = []
        sequence.order = sequence.order or next(self._order) + 1
        self.waiting.add(sequence)
        heapq.heappush(self._queue, (sequence.priority, sequence.order, sequence))

    def __contains__(self, sequence: Sequence) -> bool:
        return any(
            sequence in each for each in (self.decoding, self.prefilling, self.waiting, self.receiving)
        )

    def generated(self, sequence: Sequence) -> int:
        return sequence.generated + (self._step - sequence.since_step if sequence in self.decoding else 0)

    def remove(self, sequence: Sequence) -> None:
        sequence.generated = self.generated(sequence)
        self.waiting.discard(sequence)
        if sequence in self.decoding:
            del self.decoding[sequence]
            self.decoding_by_class[sequence.size_class] -= 1
            self._context_tokens -= sequence.tokens
        elif sequence in self.prefilling:
            del self.prefilling[sequence]
        elif sequence in self.receiving:
            self.receiving.remove(sequence)
        else:
            return
        if sequence.keeps_kv and sequence.generated:
            self.kept.add(sequence)
        else:
            self._free(sequence)

    def release(self, sequence: Sequence) -> None:
        """Frees the KV that a first leg has kept, if it still does."""
        if sequence in self.kept:
            self.kept.remove(sequence)
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.cache.release(sequence.blocks)
        self._unshared_tokens -= sequence.unshared_tokens

    def arrived(self, sequence: Sequence, *, is_whole: bool = True) -> None:
        """Ends a transfer or a load. After a whole transfer, only the prompt's last token is computed."""
        if sequence in self.receiving:
            self.receiving.remove(sequence)
            if sequence.pulls_kv and is_whole:
                sequence.to_prefill = 1
            sequence.pulls_kv, sequence.loading_tokens = False, 0
            self.prefilling[sequence] = None

    def plan(self) -> int:
        """Decides the next step. Returns how many times it can repeat, and 0 when there is nothing to do."""
        capacity = self._profile.kv_tokens
        while self.kv_tokens + len(self.decoding) > capacity and len(self.decoding) > 1:
            latest = next(reversed(self.decoding))
            self.remove(latest)
            self.add(latest)
            self.preemptions += 1
        self.cache.evict_to(capacity - self._unshared_tokens)
        self._plan_prefill()
        self._decodes = self._chunked or not self._chunks
        if self._chunks or not self.decoding:
            return int(bool(self._chunks))
        while not self._is_current(self._ends[0]):
            heapq.heappop(self._ends)
        until_full = (capacity - self.kv_tokens) // len(self.decoding) if len(self.decoding) > 1 else 1 << 30
        return max(1, min(self._ends[0][0] - self._step, until_full))

    def _plan_prefill(self) -> None:
        self._chunks = []
        self._pairs = 0.0
        self.started = []
        most = self._profile.batch_tokens
        if len(self.decoding) + len(self.prefilling) + len(self.waiting) > 1:  # as in vLLM, not when alone
            most = self._profile.prefill_chunk_tokens or most
        budget = max(1, self._profile.batch_tokens - len(self.decoding))
        begun = iter(list(self.prefilling))
        while budget > 0 and (sequence := next(begun, None) or self._start_next()):
            if sequence in self.receiving:
                continue
            tokens = min(sequence.to_prefill, budget, most) if self._chunked else sequence.to_prefill
            self._chunks.append((sequence, tokens))
            self._pairs += pairs_in(tokens, sequence.tokens - sequence.to_prefill)
            budget -= tokens

    def _start_next(self) -> Sequence | None:
        while self._queue and self._queue[0][2] not in self.waiting:
            heapq.heappop(self._queue)
        running = len(self.decoding) + len(self.prefilling) + len(self.receiving)
        if not self._queue or running >= self._slots:
            return None
        sequence = self._queue[0][2]
        more_kv = sequence.tokens - self.cache.find_held(sequence.blocks)
        if (running or self.kept) and self.kv_tokens + more_kv + running > 0.99 * self._profile.kv_tokens:
            return None
        heapq.heappop(self._queue)
        self.waiting.remove(sequence)
        cached = min(self.cache.find(sequence.blocks), sequence.prompt_tokens - 1)
        if not sequence.generated:
            in_host = (
                0 if sequence.pulls_kv else min(self.host.find(sequence.blocks), sequence.prompt_tokens - 1)
            )
            sequence.loading_tokens = max(0, in_host - cached)
            cached += sequence.loading_tokens
            self.host.store(sequence.blocks)
            sequence.cached_tokens = cached
            self.started.append(sequence)
        sequence.to_prefill = sequence.tokens - cached
        if sequence.pulls_kv or sequence.loading_tokens:
            self.receiving.add(sequence)
        else:
            self.prefilling[sequence] = None
        self.cache.hold(sequence.blocks)
        self._unshared_tokens += sequence.unshared_tokens
        self.cache.evict_to(self._profile.kv_tokens - self._unshared_tokens)
        return sequence

    @property
    def decodes(self) -> bool:
        """False when the planned step is an unchunked prefill, which every running answer waits for."""
        return self._decodes

    def duration_s(self, steps: int) -> float:
        decoding = len(self.decoding) * self._decodes
        prefill = sum([tokens for _, tokens in self._chunks])
        context = self._context_tokens + decoding * (steps - 1) / 2 if decoding else 0
        return steps * self._profile.step_s(decoding, prefill, context, self._pairs)

    def steps_to_cover(self, span_s: float) -> int:
        """The fewest planned steps that take at least `span_s`."""
        first = self.duration_s(1)
        growth = self.duration_s(2) - 2 * first
        linear = first - growth / 2
        return max(1, math.ceil(2 * span_s / (linear + math.sqrt(linear**2 + 2 * max(0, growth) * span_s))))

    def commit(self, steps: int) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that finished their prefill, and so gave a token, and those that ended."""
        if self._decodes:
            self._step += steps
            self._unshared_tokens += steps * len(self.decoding)
            self._context_tokens += steps * len(self.decoding)
        prefilled, ended = [], []
        for sequence, tokens in self._chunks:
            sequence.to_prefill -= tokens
            if sequence in self.prefilling and not sequence.to_prefill:
                del self.prefilling[sequence]
                self.decoding[sequence] = None
                self.decoding_by_class[sequence.size_class] += 1
                sequence.generated += 1
                sequence.since_step = self._step
                self._unshared_tokens += 1
                self._context_tokens += sequence.tokens
                end = self._step + sequence.output_tokens - sequence.generated
                heapq.heappush(self._ends, (end, next(self._order), sequence))
                prefilled.append(sequence)
        while self._ends and self._ends[0][0] <= self._step:
            if self._is_current(entry := heapq.heappop(self._ends)):
                self.remove(entry[2])
                ended.append(entry[2])
        return prefilled, ended

    def _is_current(self, entry: tuple[int, int, Sequence]) -> bool:
        end, _, sequence = entry
        return (
            sequence in self.decoding
            and end == sequence.since_step + sequence.output_tokens - sequence.generated
        )
