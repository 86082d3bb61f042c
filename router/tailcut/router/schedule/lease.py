"""A request's hold on a replica. It alone tells the scheduler and the ledger what becomes of a request.

    WAITING ─granted─▶ PREFILLING ─prefilled─▶ DECODING ─recalled─▶ RECALLED
       ├─refused─▶ REFUSED ▲
       │                   └─────────granted or stay─────┐
       └─granted a first leg─▶ FIRST_LEG ─hand_off─▶ BETWEEN_LEGS          any state ─end─▶ ENDED

The scheduler causes `granted`, `refused` and `recalled`; the request causes the others. Whoever opens a lease
must end it, whatever happens: that frees the slot. A retry is a new lease. Flex work may be recalled at any
time, and a second leg while its transfer has stalled.

Both legs of a hand-off are one lease, so the request waits once, ends once, and is charged once.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from tailcut.core.ranks import worker_and_rank
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.stats.ledger import Ledger
from tailcut.router.schedule.ticket import Answer, FirstLeg, Ticket


class State(Enum):
    """Where a lease stands."""

    WAITING = auto()
    REFUSED = auto()
    FIRST_LEG = auto()
    """Its replica computes only the prompt, and keeps the KV for another."""
    BETWEEN_LEGS = auto()
    PREFILLING = auto()
    """It has no first token yet. A second leg spends this time on the transfer."""
    DECODING = auto()
    RECALLED = auto()
    """Its answer should give its slot up, and go on elsewhere."""
    ENDED = auto()


class Lessor(Protocol):
    """What grants leases: this router's dispatcher, or a link to the dispatcher of the router that leads."""

    def submit(self, lease: "Lease", /) -> None: ...
    def hand_off(self, lease: "Lease", first_leg: FirstLeg, /) -> None: ...
    def prefilled(self, lease: "Lease", /) -> None: ...
    def finish(self, lease: "Lease", answer: Answer | None, /) -> None: ...


class Lease:
    """One stay in the queue, and then on one replica, or on two in turn."""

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
        self.replica = ""
        self.url = ""
        self.rank: int | None = None
        """These two are its replica's worker, and which of that worker's ranks it is."""
        self.pool = ""
        self.first_leg_url = ""
        """The replica of its first leg, once that has ended."""
        self.refusal = Refusal.UNKNOWN
        self._lessor = lessor
        self._ledger = ledger
        self._now = now
        self._changed: Callable[[Lease], None] | None = changed

    def open(self) -> None:
        self._ledger.queued(self._as_opened, self._now())
        self._lessor.submit(self)

    def granted(self, replica: str, pool: str, is_first_leg: bool = False) -> None:
        if self.state not in (State.WAITING, State.BETWEEN_LEGS):
            return
        self.replica = replica
        self.url, self.rank = worker_and_rank(replica)
        self.pool = pool
        self.granted_at = self._now()
        if self.state is State.WAITING:
            self._ledger.started(self._as_opened, self.granted_at)
        self._become(State.FIRST_LEG if is_first_leg else State.PREFILLING)

    def hand_off(self, first_leg: FirstLeg, engine_wait_s: float | None) -> None:
        """Ends the first leg, and asks for the second. That is granted at once, and never queues."""
        self.state = State.BETWEEN_LEGS
        self.first_leg_url = self.url
        self._ledger.handed_off(self._as_opened, self._now(), engine_wait_s)
        self._lessor.hand_off(self, first_leg)

    def stay(self) -> None:
        """Takes the first leg's replica for the second too, when the router that leads has not answered."""
        self.granted(self.replica, self.pool)

    def refused(self, refusal: Refusal) -> None:
        if self.state is State.WAITING:
            self.refusal = refusal
            self._become(State.REFUSED)

    def recalled(self) -> None:
        is_receiving = self.state is State.PREFILLING and self.first_leg_url
        if is_receiving or (self.ticket.flex and self.state in (State.PREFILLING, State.DECODING)):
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
