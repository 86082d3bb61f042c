"""Whether a request that a worker has failed is tried again. Retries must never amplify an incident.

`decide` is pure: it is given the failures so far and three facts, and changes nothing. A new kind of
failure is a member of `Failure`, a case in `Failure.of`, and a place in one of the groups below that class.
"""

import random
from collections.abc import Sequence
from enum import Enum, auto

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import ConnectError, NoDescriptorError, TransportError

MAX_STRIKES = 2
"""Workers that may break under one request: it may be what breaks them."""
MAX_DECLINES = 6
"""Workers that may turn it away unread, as one that has gone or is leaving does."""
_EARNED_BY_A_REQUEST = 0.1
_FIRST_BACKOFF_S = 0.02


class Failure(Enum):
    """How a call to a worker went wrong."""

    UNREACHABLE = auto()
    BUSY = auto()
    LEAVING = auto()
    ERROR = auto()
    """It answered with an error of its own."""
    BROKEN = auto()
    """Its connection broke, its reply made no sense, or it hung."""
    BAD_REQUEST = auto()
    """Any worker would answer the same, or this router can open no more connections to any."""

    @classmethod
    def of(cls, error: TransportError | RequestError) -> "Failure":
        if isinstance(error, RequestError):
            return _BY_ENDING.get(error.ending, cls.BAD_REQUEST)
        if isinstance(error, NoDescriptorError):
            return cls.BAD_REQUEST
        return cls.UNREACHABLE if isinstance(error, ConnectError) else cls.BROKEN


_BY_ENDING = {
    Ending.QUEUE_FULL: Failure.BUSY,
    Ending.UNAVAILABLE: Failure.LEAVING,
    Ending.WORKER_FAILED: Failure.ERROR,
}
_STRIKES = (Failure.ERROR, Failure.BROKEN)
"""They count against the request. The others are declines."""
_ANSWERED = (Failure.BUSY, Failure.LEAVING, Failure.ERROR)
"""The worker is there, and said no. They share a budget."""
DECLINES = (Failure.BUSY, Failure.LEAVING)
"""A healthy worker gives these too."""
WORKERS_DOING = (*DECLINES, *_STRIKES)
"""They may count against the worker: see `fleet/failures.py`."""


class Verdict(Enum):
    """What follows a failure."""

    RETRY = auto()
    GIVE_UP = auto()
    CANNOT_CONTINUE = auto()
    """The client has a part of an answer that no other worker could finish."""
    HARMFUL = auto()
    """It has broken several workers, so the client is told not to send it again."""


def decide(
    failures: Sequence[Failure], *, can_restart: bool, has_other_worker: bool, in_budget: bool
) -> Verdict:
    """`failures` are all of one request's, the latest last."""
    strikes = sum(failure in _STRIKES for failure in failures)
    if failures[-1] is Failure.BAD_REQUEST:
        return Verdict.GIVE_UP
    if not can_restart:
        return Verdict.CANNOT_CONTINUE
    # A worker that has gone may be replaced in time. One that has answered would answer the same again.
    if failures[-1] in _ANSWERED and not has_other_worker:
        return Verdict.GIVE_UP
    if strikes >= MAX_STRIKES:
        return Verdict.HARMFUL
    if len(failures) - strikes >= MAX_DECLINES or not in_budget:
        return Verdict.GIVE_UP
    return Verdict.RETRY


def backoff_s(failures: int) -> float:
    return random.uniform(0.5, 1) * _FIRST_BACKOFF_S * (1 << (failures - 1))


class Budget:
    """For errors and for broken connections each: a burst of retries, then one for every ten requests.

    A worker that could not be reached was sent nothing, so that retry is free. So is one away from a worker
    that alone is failing.
    """

    def __init__(self, slots_per_replica: int) -> None:
        # Every answer on a dead worker needs a retry, and only takes its own place.
        self._burst = {Failure.ERROR: 10.0, Failure.BROKEN: max(100.0, 4.0 * slots_per_replica)}
        self._left = dict(self._burst)

    @staticmethod
    def _account(failure: Failure) -> Failure:
        return Failure.ERROR if failure in _ANSWERED else failure

    def earn(self) -> None:
        for account, burst in self._burst.items():
            self._left[account] = min(burst, self._left[account] + _EARNED_BY_A_REQUEST)

    def allows(self, failure: Failure) -> bool:
        return self._left.get(self._account(failure), 1) >= 1

    def spend(self, failure: Failure) -> None:
        if (account := self._account(failure)) in self._left:
            self._left[account] -= 1
