"""Until when the reply to the second leg of a hand-off may begin to arrive.

A consumer that pulls its KV after the lease has ended answers from whatever those blocks hold by then, and
reports no error. The router cannot see the lease. It keeps a deadline that is surely inside it, and moves
that on only when the consumer's token counters move, since a consumer that works also renews its leases.
"""

from tailcut.core import handoff

_MARGIN_S = 2.0
"""For a renewal that is late, and for counters that lag behind the engine."""
_TRUSTED_AT_FIRST_S = handoff.LEASE_S - handoff.RENEWS_EVERY_S
"""Less than the lease, so that a consumer which is given up hears of it while the KV is still kept."""
_TRUSTED_AFTER_WORK_S = handoff.RENEWED_LEASE_S - handoff.RENEWS_EVERY_S - _MARGIN_S
"""A consumer that worked at second 100 renewed at second 95 or later, so the KV is kept until second 115."""


class KvLease:
    """What one router knows of a producer's promise to keep one prompt's KV."""

    def __init__(self, began_at: float) -> None:
        self._trusted_until = began_at + _TRUSTED_AT_FIRST_S
        self.awaits_no_transfer = False
        """Whether the consumer has reported so. A lease is not renewed while its transfer has stalled."""

    def may_be_over(self, now: float) -> bool:
        return now > self._trusted_until

    def note_work(self, worked_after: float, now: float) -> None:
        """A lease that may be over stays so: a renewal that comes too late brings no KV back."""
        if self.awaits_no_transfer and not self.may_be_over(now):
            self._trusted_until = max(self._trusted_until, worked_after + _TRUSTED_AFTER_WORK_S)
