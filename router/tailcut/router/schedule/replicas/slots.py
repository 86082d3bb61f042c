"""Finds how many requests an engine runs at once, where nobody has said. No engine's API gives that number.

An engine that is out of slots has a queue, though it has KV to spare and no prefill to do, and it runs the
same number of requests in every report. A queue for any other reason comes with numbers that vary.

The router then keeps to that number, and so no longer sees the engine's queue. To notice a mistake, it sends
one request more: at first always, and then ever more seldom. If the engine runs that one too, the number is
given up.
"""

from tailcut.router.schedule.replicas.checks import Report

_SAME_REPORTS = 3
_MOST_REPORTS_BETWEEN_TRIES = 15
_SPARE_KV = 0.9
"""With more of its KV in use, an engine's queue may be for KV."""
_MOST_SLOTS = 4096


class SlotFinder:
    """Finds how many requests one replica's engine runs at once."""

    def __init__(self, assumed: int) -> None:
        self._assumed = assumed
        self._running = 0
        self._same_reports = 0
        """How many reports have had a queue behind `_running` requests."""
        self._reports_since_one = 0

    @property
    def _is_found(self) -> bool:
        return self._same_reports >= _SAME_REPORTS

    @property
    def slots(self) -> int:
        return self._running if self._is_found else self._assumed

    @property
    def is_trying_one_more(self) -> bool:
        pause = min(_MOST_REPORTS_BETWEEN_TRIES, (self._same_reports - _SAME_REPORTS) // 4)
        return self._is_found and self._reports_since_one >= pause

    def take_report(self, report: Report, *, is_prefilling: bool, router_has_a_queue: bool) -> None:
        if report.sequences is None:
            return
        running = report.sequences - report.waiting - report.deferred
        has_spare_kv = (report.kv_used or 0) < _SPARE_KV
        self._reports_since_one += 1
        if running > self._running or (running < self._running and not self._is_found):
            self._running, self._same_reports = running, 0
        if report.waiting and has_spare_kv and not is_prefilling and running == self._running > 0:
            self._same_reports += 1
            self._reports_since_one = 0
        elif running >= self._assumed and router_has_a_queue and has_spare_kv and not report.waiting:
            self._assumed = min(_MOST_SLOTS, 2 * self._assumed)
