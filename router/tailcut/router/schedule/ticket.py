"""What the scheduler is told of a request, before it runs and afterwards."""

import math
from typing import NamedTuple

import msgspec

from tailcut.core.goal import Goal
from tailcut.core.prompt import Prefix, pairs_in
from tailcut.core.target import Target


class Ticket(msgspec.Struct, frozen=True, eq=False, kw_only=True, omit_defaults=True):
    """The facts of one request. A retry gets a changed copy.

    A ticket also crosses the wire to the router that runs the queue, so a new fact needs only a field here.
    Give it a default, and never rename it: `peers/messages.py` has the rules.
    """

    arrival: float = 0.0
    """When it reached the router, by the clock of the router that holds the ticket."""
    weights: str
    adapter: str = ""
    """The LoRA that it asks for, if any. With `weights`, it makes the request's `target`."""
    home: str
    """The pool whose range holds its predicted length."""
    predicted: int
    """The median that the predictor expects of the answer's length, in tokens."""
    p90: int
    """The length that nine in ten such answers stay within."""
    prompt_tokens: int
    """Over all its prompts."""
    longest_tokens: int = 0
    """The size of its longest prompt, if it has several."""
    choices: int = 1
    """How many answers it asks for. It takes a slot for each."""
    max_tokens: int = 0
    """The client's cap on each answer, or 0 if there is none."""
    prefix: Prefix = []
    """Keys for ever longer beginnings of its prompt, by which a cached part is found."""
    priority: int = 0
    """Lower goes first."""
    goal: Goal | None = None
    """Its objective, where that is not the service's."""
    tenant: str = ""
    session: int = 0
    """A digest of its tenant and of its client's name for the session, or 0. It is only a hint."""
    ends_session: bool = False
    zone: str = ""
    """The zone of the router that will relay its answer."""
    deadline_s: float = 0.0
    """How long its client will wait from its arrival, or 0 if there is no deadline."""
    streamed: bool = True
    flex: bool = False
    """It runs only on spare time."""
    continuable: bool = False
    """Another replica could go on from a part of its answer."""
    may_hand_off: bool = False
    """One replica could compute its prompt, and another take that KV and give the answer."""

    # What narrows the replicas that may take it.
    avoid: tuple[str, ...] = ()
    """The URLs of replicas that have failed it."""
    needs_largest_context: bool = False
    """A smaller context window would cut its prompt or its answer, and that could not be undone."""
    too_small_context: int = 0
    """The largest context window that has proved too small for it."""
    needs_plain_decoding: bool = False
    """It has sampling settings that an engine with speculative decoding refuses."""
    may_go_back: bool = False
    """The router chose a smaller model for it, so the service's own would do too."""
    is_pinned: bool = False
    """Its client chose the revision."""

    # What has happened to it so far.
    requeued: bool = False
    """It has been in the queue before, so a full queue does not refuse it."""
    has_begun: bool = False
    """Its client already has a part of the answer."""
    lost_s: float = 0.0
    """For how long it has run in vain, because it was recalled with nothing to go on from."""

    @property
    def target(self) -> Target:
        return Target(self.weights, self.adapter)

    @property
    def window_tokens(self) -> float:
        """The size of context window that it may need."""
        if self.needs_largest_context:
            return math.inf
        estimate = (self.longest_tokens or self.prompt_tokens) + (self.max_tokens or self.p90)
        return max(estimate, self.too_small_context + 1)

    def context_after(self, tokens: float) -> float:
        """How many tokens its choices read in one step, once each has generated `tokens`."""
        return ((self.longest_tokens or self.prompt_tokens) + tokens) * self.choices

    def pairs(self, cached_tokens: float) -> float:
        """How many pairs of a new prompt token and an earlier one its prefill must attend to."""
        new_tokens = self.prompt_tokens - cached_tokens
        if self.longest_tokens:
            return new_tokens * self.longest_tokens / 2
        return pairs_in(new_tokens, cached_tokens)


class FirstLeg(NamedTuple):
    """What the scheduler is told when the first leg of a hand-off has ended."""

    cached_share: float | None = None
    """The share of its prompt that the engine had cached, where the engine says."""
    has_kv: bool = True
    """It is false if the engine has kept no KV for another, as when it has no connector."""


class Answer(NamedTuple):
    """What the scheduler learns from a whole answer."""

    tokens: int
    """Over all its choices."""
    cached_share: float | None = None
    """The share of its prompt that the engine had cached, where the engine says."""
    reads: int = 0
    """The number of pieces in which its stream reached the router. It is 0 where that is not known."""
    transfer_s: float | None = None
    """After a hand-off: how long it waited for its KV, where the engine says."""
