"""An attempt's calls to its workers, one at a time, each under the watchdog."""

import asyncio
import time
from collections.abc import Callable

from tailcut.core.endings import RequestError
from tailcut.core.http.client import Receiver, TransportError
from tailcut.core.ranks import RANK_HEADER
from tailcut.router.fleet.kvlease import KvLease
from tailcut.router.fleet.watchdog import Watch, Watchdog
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.reply import Relay
from tailcut.router.schedule.lease import Lease


class _WithinKvLease:
    """Lets a second leg's answer begin only while its KV is surely kept.

    The watchdog alone cannot ensure that. A router that has stood still may read the answer before the
    watchdog's next turn.
    """

    def __init__(self, relay: Relay, kv_lease: KvLease) -> None:
        self._relay = relay
        self._kv_lease = kv_lease

    def begin(
        self, status: int, headers: dict[bytes, bytes], transport: asyncio.Transport
    ) -> Callable[[bytes], None]:
        feed = self._relay.begin(status, headers, transport)

        def feed_if_in_time(data: bytes) -> None:
            if not self._relay.is_flowing and self._kv_lease.may_be_over(time.monotonic()):
                raise TransportError("it answered when its KV may already have been freed")
            feed(data)

        return feed_if_in_time


class Calls:
    """Cancelling a call closes its connection, which ends the answer in the engine."""

    def __init__(self, workers: Workers, watchdog: Watchdog, path: bytes, headers: bytes) -> None:
        self._workers = workers
        self._watchdog = watchdog
        self._path = path
        self._headers = headers
        self._patience: asyncio.Timeout | None = None
        """Set while a call runs."""
        self.latest_s = 0.0
        """How long the latest call took."""

    async def make(
        self, lease: Lease, body: list[bytes], relay: Relay, kv_lease: KvLease | None = None
    ) -> None:
        """Raises unless the reply looks like a whole answer. Only its closing events may be missing."""
        url, watch = lease.url, Watch(relay, lease.ticket, self.give_up, time.monotonic(), kv_lease)
        self._watchdog.watch(url, watch)
        try:
            await self._read_reply(lease, body, relay, kv_lease)
            self._watchdog.answered(url)
        finally:
            self._patience = None
            self.latest_s = time.monotonic() - watch.sent_at
            self._watchdog.forget(url, watch)
            relay.transport = None  # it may be another request's by now

    async def _read_reply(
        self, lease: Lease, body: list[bytes], relay: Relay, kv_lease: KvLease | None
    ) -> None:
        receiver: Receiver = _WithinKvLease(relay, kv_lease) if kv_lease else relay
        origin, headers = self._workers.origin(lease.url), self._headers
        if lease.rank is not None:
            headers += b"%b: %d\r\n" % (RANK_HEADER, lease.rank)
        try:
            try:
                async with asyncio.timeout(None) as self._patience:
                    # A second leg's pull frees its KV. Sent again, it would read freed blocks.
                    await origin.request(self._path, receiver, body, headers, may_resend=kv_lease is None)
            except TimeoutError:
                raise TransportError("it has hung") from None
            relay.check_end()
        except (TransportError, RequestError):
            if not relay.has_every_finish:
                raise

    def give_up(self) -> None:
        """Makes the call that is running raise, if there is one."""
        if self._patience and not self._patience.expired():
            self._patience.reschedule(0)
