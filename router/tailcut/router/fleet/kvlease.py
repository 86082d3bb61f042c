"""Until when the second leg of a hand-off may begin its answer.

A consumer that pulls its KV after the lease has ended answers from whatever those blocks hold by then, and
reports no error. The router cannot see the lease. It keeps a deadline that is surely inside it, and moves
that on only while it sees the consumer at work, since a consumer that works also renews its leases.
"""

from tailcut.core import handoff

SEEN_WITHIN_S = 3.0
"""A router that is running sees a worker's progress no later than this."""
_TRUSTED_AT_FIRST_S = handoff.LEASE_S - handoff.RENEWS_EVERY_S
_TRUSTED_AFTER_PROGRESS_S = handoff.RENEWED_LEASE_S - handoff.RENEWS_EVERY_S - SEEN_WITHIN_S


class KvLease:
    """What one router knows of a producer's promise to keep one prompt's KV."""

    def __init__(self, began_at: float) -> None:
        self._trusted_until = began_at + _TRUSTED_AT_FIRST_S
        self.is_past_the_link = False
        """Whether the consumer has reported that it waits for no transfer of this KV. A lease is not renewed
        while its transfer has stalled."""

    def may_be_over(self, now: float) -> bool:
        return now > self._trusted_until

    def note_progress(self, seen_at: float, now: float) -> None:
        """A lease that may be over stays so: a renewal that comes too late brings no KV back."""
        if self.is_past_the_link and not self.may_be_over(now):
            self._trusted_until = max(self._trusted_until, seen_at + _TRUSTED_AFTER_PROGRESS_S)
