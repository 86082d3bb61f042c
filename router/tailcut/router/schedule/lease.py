"""A request's hold on a replica. It alone tells the scheduler and the ledger what becomes of a request.

    WAITING ─granted─▶ PREFILLING ─prefilled─▶ DECODING ─recalled─▶ RECALLED
       └─refused─▶ REFUSED                                  any state ─end─▶ ENDED

The scheduler causes `granted`, `refused` and `recalled`; the request causes the others. Whoever opens a lease
must end it, whatever happens: that frees the slot. A retry is a new lease. Flex work may also be recalled
before its first token.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.router.schedule.ticket import Answer, Ticket


class State(Enum):
    """Where a lease stands."""

    WAITING = auto()
    REFUSED = auto()
    PREFILLING = auto()
    DECODING = auto()
    RECALLED = auto()
    """Its answer should give its slot up, and go on elsewhere."""
    ENDED = auto()


class Lessor(Protocol):
    """What grants leases: this router's dispatcher, or a link to the dispatcher of the router that leads."""

    def submit(self, lease: "Lease", /) -> None: ...
    def prefilled(self, lease: "Lease", /) -> None: ...
    def finish(self, lease: "Lease", answer: Answer | None, /) -> None: ...


class Lease:
    """One stay in the queue, and then on one replica."""

    def __init__(
        self,
        ticket: Ticket,
        lessor: Lessor,
        ledger: Ledger,
        now: Callable[[], float],
        changed: Callable[["Lease"], None],
    ) -> None:
        """`changed` is called when the scheduler has changed the state, which it may do inside `open`."""
        self.ticket = ticket
        self._as_opened = ticket
        """The ledger knows a stay by this, even after a change of leader has replaced `ticket`."""
        self.state = State.WAITING
        self.granted_at = 0.0
        self.url = ""
        self.pool = ""
        self.refusal = Refusal.UNKNOWN
        self._lessor = lessor
        self._ledger = ledger
        self._now = now
        self._changed: Callable[[Lease], None] | None = changed

    def open(self) -> None:
        self._ledger.queued(self._as_opened, self._now())
        self._lessor.submit(self)

    def granted(self, url: str, pool: str) -> None:
        if self.state is State.WAITING:
            self.url = url
            self.pool = pool
            self.granted_at = self._now()
            self._ledger.started(self._as_opened, self.granted_at)
            self._become(State.PREFILLING)

    def refused(self, refusal: Refusal) -> None:
        if self.state is State.WAITING:
            self.refusal = refusal
            self._become(State.REFUSED)

    def recalled(self) -> None:
        if self.state is State.DECODING or (self.state is State.PREFILLING and self.ticket.flex):
            self._become(State.RECALLED)

    def _become(self, state: State) -> None:
        self.state = state
        if self._changed:
            self._changed(self)

    def prefilled(self) -> None:
        if self.state is State.PREFILLING:
            self.state = State.DECODING
            self._ledger.prefilled(self._as_opened, self._now())
            self._lessor.prefilled(self)

    def complete(
        self, answer: Answer, first_token_at: float | None, engine_wait_s: float | None = None
    ) -> None:
        """Ends with a whole answer. After a retry, its tokens and first token cover earlier leases too."""
        self._ledger.completed(self._as_opened, self._now(), first_token_at, answer.tokens, engine_wait_s)
        self._close(answer if answer.tokens and not self.ticket.requeued else None)

    def end(self) -> None:
        """Ends in any other way. It does nothing to a lease that has ended."""
        if self.state is not State.ENDED:
            self._close(None)

    def _close(self, answer: Answer | None) -> None:
        self.state = State.ENDED
        self._changed = None  # it refers back to this object
        self._ledger.stopped(self._as_opened, self._now())
        self._lessor.finish(self, answer)
