"""Finds out whether an answer that looks whole was aborted.

On /v1/responses, Cohere's chat and the audio routes, vLLM ends an aborted answer just as it ends a whole one.
It aborts when it is stopped with no time to drain, or is put to sleep. So the worker is looked at when such
an answer ends. Its count of aborts settles the matter. If it has none, the answer counts as aborted when the
worker is going away, since an error that was not needed is better than a cut that nobody sees.
"""

import asyncio
import contextlib
import time

from tailcut.core.http.client import ConnectError, NoDescriptorError, TransportError
from tailcut.router.fleet.workers import Worker, generate

_BETWEEN_READINGS_S = 0.05
"""Answers that end together share one reading, since each takes an engine's server a few milliseconds."""
_PROBE_TIMEOUT_S = 2.0


class AbortCheck:
    """For one call. Make it before the call is sent."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._aborts_before = worker.metrics.aborts
        self._sent_at = time.monotonic()

    async def was_aborted(self) -> bool:
        worker = self._worker
        try:
            await self._measure_anew()
            if worker.metrics.is_asleep:
                return True
            if worker.metrics.aborts is None or self._aborts_before is None:
                return await self._is_going_away()
        except ConnectError as error:
            return not isinstance(error, NoDescriptorError)
        if worker.metrics.aborts == self._aborts_before or worker.last_offer is None:
            return False
        # An engine that still generates has aborted only some other answer.
        return bool(await generate(worker, worker.last_offer, 1, 1, _PROBE_TIMEOUT_S))

    async def _measure_anew(self) -> None:
        worker, ended_at = self._worker, time.monotonic()
        async with worker.measuring:
            if worker.measured_at < ended_at:
                await asyncio.sleep(max(0.0, worker.measured_at + _BETWEEN_READINGS_S - time.monotonic()))
                await worker.measure()

    async def _is_going_away(self) -> bool:
        if self._worker.offer is None or self._worker.said_leaving_at > self._sent_at:
            return True
        with contextlib.suppress(TransportError):
            return (await self._worker.origin.fetch(b"/health", timeout_s=_PROBE_TIMEOUT_S)).status != 200
        return False
