"""The scheduler's private notes on one stay of a request, in the queue and then on a replica."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from tailcut.core.target import Target
from tailcut.router.schedule.ticket import Ticket

MOST_EXPECTED_TOKENS = 32_768
"""No answer is priced or given KV beyond this length, so that a client's wild hint cannot claim a replica."""


class Leg(Enum):
    """The part of a request that a replica is given."""

    WHOLE = auto()
    FIRST = auto()
    """Only its prompt, whose KV another replica is to take."""
    SECOND = auto()
    """Only its answer."""


@dataclass(slots=True, eq=False)
class Booking:
    """It is made when a ticket is submitted, and forgotten when its lease ends."""

    ticket: Ticket

    # Its price, which is set when it arrives.
    expected: float = 0.0
    """The mean length expected of each choice, in tokens."""
    weight: float = 0.0
    """How much a second of delay hurts it."""
    work_s: float = 0.0
    """The GPU time that it takes from others."""
    token_work_s: float = 0.0
    """What each token of its answer adds to `work_s`."""
    kv_tokens: int = field(init=False)
    """The KV that it should come to hold."""
    cached_tokens: float = 0.0
    """How much of its prompt should be cached: on the best replica while it waits, and then on its own."""
    shared_tokens: int = 0
    """How much of its prompt's KV other requests were holding when it arrived."""
    offered_s: dict[str, float] = field(default_factory=dict)
    """The GPU time for which it was counted in demand, by the pool that was charged."""
    hoped_cached_tokens: float = 0.0
    """The cache hit that `offered_s` assumed."""

    session_on: str = ""
    """For a later turn of a session: the name of the replica that served the turn before."""
    history_tokens: int = 0
    """How much of its prompt that turn had. It is 0 where only the session's name links the two."""

    # Where it may run, which changes with the fleet.
    target: Target = field(init=False)
    pools: tuple[str, ...] = ()
    least_context: float = 0
    """The smallest context window that it may run in. It is 0 where every replica's would do."""
    avoid: tuple[str, ...] = field(init=False)
    """The replicas that its ticket avoids, unless that would leave it none."""

    # While it waits.
    urgency: int = 0
    """The class of its objective. Lower goes first (`queue/urgency.py`)."""
    spare_s: float = 0.0
    """How much longer its objective lets it wait than the tightest one that is in use. It is 0 for one that
    is treated as of the tightest."""
    tightest_s: float = 0.0
    """How soon that tightest objective wants a first token. It is 0 where no looser one is in use."""
    due: float = 0.0
    """The time by which the queue orders it. A larger request is due later."""
    times_out_at: float = 0.0
    lane_since: float = 0.0
    """When the oldest request of its lane arrived, which may be itself."""
    held_until: float = -math.inf

    # Once it runs.
    started: float = 0.0
    has_moved: bool = False
    """It is a later turn, and did not start on its session's replica."""
    evicted: tuple[int, int, int] = 0, 0, 0
    """Of its prompt, when it started: the tokens on the GPUs, those that had at least been there, and how
    many tokens had been evicted since the last of those."""
    leg: Leg = Leg.WHOLE
    ended_choices: int = 0
    """How many of its choices the engine no longer counts. They hold no slot and no KV."""
    shows_first_token: bool = True
    """Whether its first token will reach the router when its prefill ends."""
    seen_from_start: bool = True
    """It is false after a change of leader or a replica's return. Its times then teach nothing."""

    def __post_init__(self) -> None:
        self.target = self.ticket.target
        self.avoid = self.ticket.avoid
        self.kv_tokens = self._needed_kv_tokens()

    @property
    def band(self) -> tuple[int, int]:
        """The queue serves a lower band before any request of a higher one."""
        return self.ticket.priority, self.urgency

    @property
    def open_choices(self) -> int:
        return self.ticket.choices - self.ended_choices

    @property
    def tokens_here(self) -> float:
        """The part of its expected length that its present replica generates."""
        return 1.0 if self.leg is Leg.FIRST else self.expected

    @property
    def context_tokens(self) -> float:
        """How many tokens its choices read in one step, halfway through their answers."""
        ticket = self.ticket
        each = (ticket.longest_tokens or ticket.prompt_tokens) + self.expected / 2
        return each * (ticket.choices - self.ended_choices)

    def set_ended_choices(self, ended: int) -> None:
        self.ended_choices = ended
        self.kv_tokens = self._needed_kv_tokens()

    def _needed_kv_tokens(self) -> int:
        """Texts that get no answer, as for embeddings, hold their KV one after another."""
        ticket = self.ticket
        prompt_tokens, open_choices = ticket.prompt_tokens, ticket.choices - self.ended_choices
        if ticket.longest_tokens and ticket.max_tokens == 1:
            return ticket.longest_tokens
        if ticket.longest_tokens and self.ended_choices:
            prompt_tokens = min(prompt_tokens, ticket.longest_tokens * open_choices)
        return prompt_tokens + min(ticket.predicted, MOST_EXPECTED_TOKENS) * open_choices

    @property
    def places(self) -> Hashable:
        """A value that is equal for requests which may run on the same replicas."""
        return self.pools, self.least_context, self.avoid, self.target.adapter
