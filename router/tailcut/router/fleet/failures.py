"""Tells a worker that fails from requests that do. One that fails at once is always the emptiest, and would
draw all traffic. But a dead image link fails on any worker, and a full one turns requests away.

So a failure alone proves nothing. A worker is ejected on either of two kinds of evidence:

- After a few failures in a row, it fails the router's own one-token request too.
- It fails, one after another, requests that other workers then answer.

One that only declines, and is seen to work meanwhile, is full and stays. So does the last worker.
"""

import asyncio
import random

from tailcut.router.fleet.watchdog import Watchdog
from tailcut.router.fleet.workers import Trouble, Worker, Workers

_ASK_AFTER = 3
_AT_FAULT_AFTER = 5
_PROBE_TIMEOUT_S = 10.0
_BETWEEN_PROBES_S = 1.0


class Failures:
    """Takes what became of this router's requests."""

    def __init__(self, workers: Workers, watchdog: Watchdog) -> None:
        self._workers = workers
        self._watchdog = watchdog
        self._probes: dict[str, asyncio.Task[None]] = {}

    def answered(self, url: str) -> None:
        if worker := self._workers.known.get(url):
            worker.failed_requests = worker.faults = 0

    def failed(self, url: str) -> None:
        if worker := self._workers.known.get(url):
            worker.failed_requests += 1
            if not worker.failed_requests % _ASK_AFTER:
                self.suspect(url)

    def was_at_fault(self, url: str, *, declined: bool) -> None:
        """Another worker has answered a request that this one failed."""
        worker = self._workers.known.get(url)
        if worker and worker.failed_requests and not (declined and self._watchdog.is_working(url)):
            worker.faults += 1
            if worker.faults >= _AT_FAULT_AFTER and self._can_spare(worker):
                self._workers.eject(url, "it fails requests that other workers answer", rest=True)

    def stands_out(self, url: str) -> bool:
        """Whether it fails request after request, while another does not."""
        known = self._workers.known
        is_failing = url in known and known[url].failed_requests >= _ASK_AFTER
        return is_failing and any(worker.offer and not worker.failed_requests for worker in known.values())

    def suspect(self, url: str) -> None:
        """Tries the worker. Another router's word is no more than a reason to: it may be the one cut off."""
        if url not in self._probes and (worker := self._workers.known.get(url)) and worker.offer:
            self._probes[url] = asyncio.create_task(self._probe(worker))
            self._probes[url].add_done_callback(lambda _: self._probes.pop(url))

    async def _probe(self, worker: Worker) -> None:
        url = worker.address.url
        trouble = await self._workers.trouble_at(url, _PROBE_TIMEOUT_S)
        if trouble and await self._is_its_own(worker, trouble) and self._can_spare(worker):
            worker.must_chat = worker.must_chat or trouble.is_refusal
            self._workers.eject(url, f"it fails the router's own request too: {trouble.cause}")
        else:
            await asyncio.sleep(_BETWEEN_PROBES_S)

    async def _is_its_own(self, worker: Worker, trouble: Trouble) -> bool:
        if not trouble.is_refusal:
            return not (trouble.may_be_full and self._watchdog.is_working(worker.address.url))
        serving = self._workers.serving(worker.offer.target) if worker.offer else []
        alike = [other.address.url for other in serving if other is not worker]
        return bool(alike) and not await self._workers.trouble_at(random.choice(alike), _PROBE_TIMEOUT_S)

    def _can_spare(self, worker: Worker) -> bool:
        return bool(worker.offer) and self._workers.any_serving(but=[worker.address.url])

    def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
