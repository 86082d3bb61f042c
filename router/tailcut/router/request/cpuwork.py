"""Requests that only a worker's CPU answers, such as token counts. They need no slot, so they pass the
queue."""

import asyncio
import random
import time

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.router.admit.body import Asked
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.reply import Relay
from tailcut.router.request.phrasing import Phrasing
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record

_MOST_AT_ONCE = 16
"""They take the time of the process that streams a worker's answers."""
_TIMEOUT_S = 10.0


class CpuWork:
    """One try at any worker. Whatever that does not settle is left to the queue, with its retries."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._running = 0

    async def answer(
        self, ticket: Ticket, asked: Asked, record: Record, body: list[bytes], headers: bytes
    ) -> bytes | None:
        serving = self._workers.serving(ticket.target)
        if not serving or self._running >= _MOST_AT_ONCE:
            return None
        # A token count comes with the worker's context window, which must be the one that the router lists.
        largest = self._workers.largest_context(ticket.target)
        fitting = [each for each in serving if each.offer and each.offer.context_tokens == largest]
        worker = random.choice(fitting or serving)
        relay = Relay(None, lambda: None, lambda _: None, is_generated=False)
        url, now = worker.address.url, time.monotonic()
        record.sent(url, worker.address.pool, self._workers.age_s(url, now), now)
        phrasing = Phrasing(self._workers, url, ticket, asked, record)
        self._running += 1
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await worker.origin.request(record.route.path, relay, phrasing.request(body), headers)
            relay.check_end()
            answer = relay.result()
        except (TransportError, TimeoutError):
            return None
        except RequestError as error:
            if error.ending is Ending.INVALID:
                raise
            return None
        finally:
            self._running -= 1
        record.take_reply(relay)
        return phrasing.unstreamed(answer)
