"""Takes each request's record to the metrics, its trace and the request log."""

import asyncio
import time
from collections.abc import Callable

from tailcut.core.timeline import Timeline
from tailcut.router.telemetry.metrics import Metrics
from tailcut.router.telemetry.overview import Overview
from tailcut.router.telemetry.record import Record
from tailcut.router.telemetry.requestlog import RequestLog
from tailcut.router.telemetry.scrapers import Scrapers
from tailcut.router.telemetry.traces import Traces
from tailcut.router.telemetry.usage import Usage


class Recorder:
    """Every request that begins here must end here."""

    def __init__(self, overviews: Callable[[], list[Overview]], usage: Usage, log: RequestLog) -> None:
        self.log = log
        self.usage = usage
        self.scrapers = Scrapers()
        self.metrics = Metrics(overviews)
        self._traces = Traces()
        self.in_progress = 0
        self.last_began_at = self.last_ended_at = 0.0

    def began(self, record: Record) -> bytes:
        """Returns the header lines that continue its trace in the worker."""
        self.in_progress += 1
        self.last_began_at = time.monotonic()
        return self._traces.began(record)

    def ended(self, record: Record, *, is_private: bool) -> Timeline:
        """`is_private` keeps its tenant and its client's address off the admin port."""
        self.in_progress -= 1
        self.last_ended_at = time.monotonic()
        timeline = record.timeline()
        self.metrics.ended(timeline)
        self._traces.ended(record, timeline)
        self.log.write(timeline, record.prediction, is_private=is_private)
        return timeline

    async def close(self) -> None:
        self.log.close()
        await asyncio.to_thread(self.metrics.close)
        await asyncio.to_thread(self.usage.close)
        await asyncio.to_thread(self._traces.close)
