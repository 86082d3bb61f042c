"""An engine for each way of batching. Each tells its `World` what happens, and when to call back."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from tailcut.core.prompt import Prefix, pairs_in
from tailcut.workers.sim.host import HostCache
from tailcut.workers.sim.link import Link
from tailcut.workers.sim.profile import Profile
from tailcut.workers.sim.steps import Sequence, Steps


@dataclass(frozen=True)
class Batching:
    """How simulated engines form their batches."""

    kind: Literal["continuous", "dynamic", "static"] = "continuous"
    chunked_prefill: bool = True
    window_s: float = 0.05
    """How long a dynamic batch waits to fill. A static one waits until it is full."""
    by_length: bool = False
    """Static and dynamic batches hold only requests of one home pool."""
    least_prefill_first: bool = False
    """A continuous engine starts its waiting requests in order of their uncached tokens, as vLLM would if a
    balancer sent that as their priority."""


class World(Protocol):
    """The clock, and what an engine reports to."""

    now: float
    padded_tokens: int
    more_to_come: bool

    def at(self, time: float, action: Callable[[int], None], value: int) -> None: ...
    def started(self, sequence: Sequence) -> None: ...
    def first_token(self, sequence: Sequence) -> None: ...
    def stepped(self, gap_s: float, tokens_by_class: list[int]) -> None: ...
    def left(self, sequence: Sequence) -> None:
        """It has ended, or was taken out before its end."""


class Continuous:
    """Continuous batching, as in vLLM."""

    def __init__(self, world: World, profile: Profile, slots: int, batching: Batching) -> None:
        self._world, self._slots = world, slots
        self._engine = Steps(profile, slots, chunked_prefill=batching.chunked_prefill)
        self._steps = self._plan_id = 0
        self._since = self._stalled_s = 0.0
        self._taking_out: list[Sequence] = []
        self._least_prefill_first = batching.least_prefill_first
        self.link = Link(profile)
        self._producers: dict[Sequence, Callable[[], None]] = {}

    def add(self, sequence: Sequence) -> None:
        if self._least_prefill_first and not sequence.pulls_kv:
            sequence.priority = sequence.prompt_tokens - self.cached_tokens(sequence.blocks)
        self._engine.add(sequence)
        self._wake()

    def pull(self, sequence: Sequence, release: Callable[[], None]) -> None:
        """Adds a second leg. `release` is called once its first leg's KV is no longer needed."""
        sequence.pulls_kv = True
        self._producers[sequence] = release
        self.add(sequence)

    def release(self, sequence: Sequence) -> None:
        """Frees the KV that a first leg has kept."""
        self._engine.release(sequence)
        if self._engine.waiting:
            self._wake()

    def _end_transfer(self, sequence: Sequence, _: int = 0) -> None:
        if release := self._producers.pop(sequence, None):
            release()
            self._engine.arrived(sequence)
            self._wake()

    def _end_load(self, sequence: Sequence, _: int) -> None:
        self._engine.arrived(sequence)
        self._wake()

    def _wake(self) -> None:
        """Lets the next step see what has changed."""
        if not self._steps:
            self._plan()
        elif len(self._engine.decoding) < self._slots:
            self._interrupt()

    def take_out(self, sequence: Sequence) -> None:
        if sequence.pulls_kv or not self._steps:
            self._engine.remove(sequence)
            self._end_transfer(sequence)
            self._world.at(self._world.now, lambda _: self._world.left(sequence), 0)
        else:
            self._taking_out.append(sequence)
            self._interrupt()

    def die(self) -> None:
        engine = self._engine
        held = *engine.decoding, *engine.prefilling, *engine.waiting, *engine.receiving
        for sequence in sorted(held, key=lambda sequence: sequence.order):
            self.take_out(sequence)

    def load(self) -> tuple[int, int]:
        """Waiting requests, and KV tokens in use."""
        engine = self._engine
        done = (
            min(self._steps, engine.steps_to_cover(self._world.now - self._since)) if self._steps > 1 else 0
        )
        return len(engine.waiting), engine.kv_tokens + done * len(engine.decoding)

    @property
    def receiving(self) -> int:
        """How many requests wait for their KV to arrive."""
        return len(self._engine.receiving)

    def cached_tokens(self, prefix: Prefix) -> int:
        """On its GPUs or in host memory."""
        return max(self._engine.cache.find(prefix), self._engine.host.find(prefix))

    @property
    def host(self) -> HostCache:
        return self._engine.host

    def _interrupt(self) -> None:
        if (
            self._steps > 1
            and (steps := self._engine.steps_to_cover(self._world.now - self._since)) < self._steps
        ):
            self._schedule(steps)

    def _schedule(self, steps: int) -> None:
        self._steps, self._plan_id = steps, self._plan_id + 1
        self._world.at(self._since + self._engine.duration_s(steps), self._commit, self._plan_id)

    def _plan(self) -> None:
        self._since, self._steps = self._world.now, self._engine.plan()
        for sequence in self._engine.started:
            self._world.started(sequence)
            if sequence.pulls_kv:
                arrives_at = self.link.transfer(sequence.to_prefill, self._since)
                self._world.at(arrives_at, functools.partial(self._end_transfer, sequence), 0)
            elif sequence.loading_tokens:
                loaded_at = self.host.load(sequence.loading_tokens, self._since)
                self._world.at(loaded_at, functools.partial(self._end_load, sequence), 0)
        if self._steps:
            self._schedule(self._steps)

    def _commit(self, plan_id: int) -> None:
        if plan_id != self._plan_id:
            return
        world, engine, steps = self._world, self._engine, self._steps
        took_s = world.now - self._since
        if not engine.decodes:
            self._stalled_s += took_s
        elif engine.decoding:
            by_class, plain = engine.decoding_by_class, steps - bool(self._stalled_s)
            if self._stalled_s:
                world.stepped(self._stalled_s + took_s / steps, by_class)
            world.stepped(took_s / steps, [plain * count for count in by_class])
            self._stalled_s = 0.0
        prefilled, ended = engine.commit(steps)
        while self._taking_out:
            if (sequence := self._taking_out.pop()) in engine:
                engine.remove(sequence)
                ended.append(sequence)
        self._plan()
        for sequence in prefilled:
            world.first_token(sequence)
        for sequence in ended:
            world.left(sequence)


class Padded:
    """Static or dynamic batching: a batch is padded to its longest prompt and answer, and ends together."""

    DEPTH = 4
    """Batches' worth of requests that it is given, so that it has some to choose from."""
    receiving = 0

    def __init__(self, world: World, profile: Profile, slots: int, batching: Batching) -> None:
        self._world, self._profile, self._slots, self._batching = world, profile, slots, batching
        self._groups: dict[str, deque[tuple[float, Sequence]]] = {}
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        group = sequence.owner.lease.ticket.home if self._batching.by_length else ""
        self._groups.setdefault(group, deque()).append((self._world.now, sequence))
        if self._batching.kind == "dynamic":
            self._world.at(self._world.now + self._batching.window_s, self.consider, 0)
        self.consider(0)

    def take_out(self, sequence: Sequence) -> None:
        """Nothing leaves a batch early."""

    def load(self) -> tuple[int, int]:
        return 0, 0

    def _fitting(self, group: deque[tuple[float, Sequence]]) -> int:
        prompt = output = 0
        for size, (_, sequence) in enumerate(group):
            prompt, output = max(prompt, sequence.prompt_tokens), max(output, sequence.output_tokens)
            if size == self._slots or (size and (size + 1) * (prompt + output) > self._profile.kv_tokens):
                return size
        return len(group)

    def consider(self, _: int) -> None:
        world, groups = (
            self._world,
            sorted(filter(None, self._groups.values()), key=lambda group: group[0][0]),
        )
        stuck = not world.more_to_come or sum(map(len, groups)) >= self.DEPTH * self._slots
        for group in () if self._running else groups:
            size = self._fitting(group)
            waited = self._batching.kind == "dynamic" and world.now >= group[0][0] + self._batching.window_s
            if size == self._slots or size < len(group) or waited or stuck:
                self._start([group.popleft()[1] for _ in range(size)])
                return

    def _start(self, group: list[Sequence]) -> None:
        world, size, self._running = self._world, len(group), group
        prompt, output = max(s.prompt_tokens for s in group), max(s.output_tokens for s in group)
        prefill_s = self._profile.step_s(0, size * prompt, 0, size * pairs_in(prompt, 0))
        step_s = self._profile.step_s(size, 0, size * (prompt + output / 2))
        by_class = [0, 0, 0]
        for sequence in group:
            world.started(sequence)
            world.padded_tokens += output - sequence.output_tokens
            by_class[sequence.size_class] += sequence.output_tokens - 1
        world.stepped(step_s, by_class)
        world.at(world.now + prefill_s, self._prefilled, 0)
        world.at(world.now + prefill_s + (output - 1) * step_s, self._end, 0)

    def _prefilled(self, _: int) -> None:
        for sequence in self._running:
            self._world.first_token(sequence)

    def _end(self, _: int) -> None:
        group, self._running = self._running, []
        for sequence in group:
            sequence.generated = sequence.output_tokens
            self._world.left(sequence)
        self.consider(0)
