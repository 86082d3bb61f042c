"""A request, as the scheduler sees it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tailcut.core.prompt import Prefix, pairs_in
from tailcut.core.target import Target
from tailcut.router.schedule.meter import Reading
from tailcut.router.schedule.timing import Timing

if TYPE_CHECKING:
    from tailcut.router.schedule.replica import Replica

MOST_EXPECTED_TOKENS = 32_768
"""A client may hint at any length. None is planned for beyond this."""


class Answer(NamedTuple):
    """What the scheduler learns from a whole answer."""

    tokens: int
    """Over all its choices."""
    cached_share: float | None = None
    """The share of its prompt that the engine had cached, where the engine says."""
    reads: int = 0
    """The number of pieces in which its stream reached the router. It is 0 where that is not known."""


@dataclass(slots=True, eq=False)
class Ticket:
    """What is known of a request before it runs. A router that follows sends it in `peers/messages.py`."""

    arrival: float
    target: Target
    home: str
    predicted: int
    """Output tokens."""
    p90: int
    prompt_tokens: int
    priority: int = 0
    choices: int = 1
    """It takes a slot for each."""
    max_tokens: int = 0
    prefix: Prefix = field(default_factory=list)
    zone: str = ""
    tenant: str = ""
    deadline_s: float = 0.0
    """From its arrival. 0 for none."""
    longest_tokens: int = 0
    """Of its longest prompt, where it has several. `prompt_tokens` is then their sum."""
    streamed: bool = True
    continuable: bool = False
    """Whether another replica could go on from a part of its answer."""
    home_only: bool = False
    """No other pool may take it."""
    requeued: bool = False
    """It has been in the queue before, so a full queue does not refuse it."""
    avoid: tuple[str, ...] = ()
    """Replicas that have already failed it."""
    needs_largest_context: bool = False
    """A smaller context window would cut its prompt or its answer, and that could not be undone."""
    too_small_context: int = 0
    """The largest context window that has proved too small for it."""
    needs_plain_decoding: bool = False
    """It has sampling settings that an engine with speculative decoding refuses."""
    has_begun: bool = False
    """Its client has a part of the answer. Only its own router knows this and the next two."""
    may_go_back: bool = False
    """The router chose a smaller model for it, so the service's own would do too."""
    is_pinned: bool = False
    """Its client chose the revision."""
    flex: bool = False
    """It runs only on spare time."""
    lost_s: float = 0.0
    """For how long it has run in vain, since it was recalled with nothing to go on from."""

    # The scheduler's own. A copy of a ticket starts without them.
    due: float = field(default=0.0, init=False)
    times_out_at: float = field(default=0.0, init=False)
    expected: float = field(default=0.0, init=False)
    """Output tokens of one choice, on average."""
    weight: float = field(default=0.0, init=False)
    """What a second of delay costs it."""
    work_s: float = field(default=0.0, init=False)
    """The GPU time that it takes from others."""
    pools: tuple[str, ...] = field(default=(), init=False)
    """Those that it may run in."""
    least_context: float = field(default=0, init=False)
    """The smallest context window that it may run in. It is 0 where every replica's would do."""
    lane_since: float = field(default=0.0, init=False)
    """The arrival of the oldest ticket that waits behind it in its lane, or its own."""
    held_until: float = field(default=-math.inf, init=False)
    offered_s: float = field(default=0.0, init=False)
    """What it was counted as in demand."""
    hoped_cached_tokens: float = field(default=0.0, init=False)
    """The cache hit that this assumed."""
    shared_tokens: int = field(default=0, init=False)
    """Of its prompt, whose KV running requests held when it came."""
    token_work_s: float = field(default=0.0, init=False)
    """What each token adds to `work_s`."""
    replica: "Replica | None" = field(default=None, init=False)
    started: float = field(default=0.0, init=False)
    cached_tokens: float = field(default=0.0, init=False)
    """In the router's picture of the caches: on the best replica while it waits, and then on its own."""
    ended_choices: int = field(default=0, init=False)
    """Those of its choices that the engine no longer counts. They hold no slot and no KV."""
    shows_first_token: bool = field(default=True, init=False)
    """Whether its first token will reach the router when its prefill ends."""
    reading: Reading | None = field(default=None, init=False)
    seen_from_start: bool = field(default=True, init=False)
    """False once it has changed leader, or its replica has come back: its times then teach nothing."""

    @property
    def open_choices(self) -> int:
        return self.choices - self.ended_choices

    @property
    def context_tokens(self) -> float:
        """What its choices read in a step, halfway through."""
        return ((self.longest_tokens or self.prompt_tokens) + self.expected / 2) * self.open_choices

    def context_after(self, tokens: float) -> float:
        return ((self.longest_tokens or self.prompt_tokens) + tokens) * self.choices

    @property
    def window_tokens(self) -> float:
        """The context window that it may need."""
        if self.needs_largest_context:
            return math.inf
        estimate = (self.longest_tokens or self.prompt_tokens) + (self.max_tokens or self.p90)
        return max(estimate, self.too_small_context + 1)

    @property
    def kv_tokens(self) -> int:
        """Several prompts that generate nothing, as for embeddings, hold KV one after another."""
        if self.longest_tokens and self.max_tokens == 1:
            return self.longest_tokens
        prompt_tokens = self.prompt_tokens
        if self.longest_tokens and self.ended_choices:
            prompt_tokens = min(prompt_tokens, self.longest_tokens * self.open_choices)
        return prompt_tokens + min(self.predicted, MOST_EXPECTED_TOKENS) * self.open_choices

    @property
    def places(self) -> Hashable:
        """Equal for tickets that may run on the same replicas."""
        return self.pools, self.least_context, self.avoid, self.target.adapter

    def may_run_on(self, replica: "Replica") -> bool:
        if self.least_context and (replica.context_tokens or math.inf) < self.least_context:
            return False
        return replica.pool in self.pools and self.target in replica.serves and replica.url not in self.avoid

    def pairs(self, cached_tokens: float) -> float:
        new_tokens = self.prompt_tokens - cached_tokens
        return (
            new_tokens * self.longest_tokens / 2
            if self.longest_tokens
            else pairs_in(new_tokens, cached_tokens)
        )

    def prefill_s(self, timing: Timing, cached_tokens: float) -> float:
        """What its prompt adds to an engine's steps."""
        return timing.prompt * (self.prompt_tokens - cached_tokens) + timing.pair * self.pairs(cached_tokens)
