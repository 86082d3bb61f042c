"""Finds how many requests an engine runs at once, where nobody has said. No engine's API gives that number.

An engine that is out of slots has a queue, though it has KV to spare, and always runs the same number of
requests: the most that it has ever run. A queue for any other reason comes with numbers that vary.

The router then keeps to that number, and so no longer sees the engine's queue. To notice a mistake, it sends
one request more from time to time. If the engine runs that one too, the number is given up.
"""

from tailcut.router.schedule.replicas.checks import Report

_SAME_REPORTS = 2
_TRY_ONE_MORE_AFTER_REPORTS = 15
_SPARE_KV = 0.9
"""With more of its KV in use, an engine's queue may be for KV."""
_MOST_SLOTS = 4096


class SlotFinder:
    """One replica's."""

    def __init__(self, assumed: int) -> None:
        self._assumed = assumed
        self._found: int | None = None
        self._most_running = 0
        self._same_reports = 0
        self._reports_since_confirmed = 0

    @property
    def slots(self) -> int:
        return self._found or self._assumed

    @property
    def is_trying_one_more(self) -> bool:
        return bool(self._found) and self._reports_since_confirmed > _TRY_ONE_MORE_AFTER_REPORTS

    def take_report(self, report: Report, *, router_has_a_queue: bool) -> None:
        if report.sequences is None:
            return
        running = report.sequences - report.waiting - report.deferred
        if running > self._most_running:
            self._most_running, self._same_reports, self._found = running, 0, None
        self._reports_since_confirmed += 1
        has_spare_kv = (report.kv_used or 0) < _SPARE_KV
        if report.waiting and has_spare_kv and running == self._most_running > 0:
            self._same_reports += 1
            if self._same_reports >= _SAME_REPORTS:
                self._found, self._reports_since_confirmed = running, 0
        elif report.waiting and not self._found:
            self._same_reports = 0
        elif running >= self._assumed and router_has_a_queue and has_spare_kv and not self._found:
            self._assumed = min(_MOST_SLOTS, 2 * self._assumed)
