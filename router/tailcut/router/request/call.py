"""One call to one worker, under the watchdog. Cancelling it closes the connection, and so the answer."""

import asyncio

from tailcut.core.endings import RequestError
from tailcut.core.http.client import Origin, TransportError
from tailcut.router.fleet.watchdog import Watch, Watchdog
from tailcut.router.relay.reply import Relay
from tailcut.router.schedule.lease import Lease
from tailcut.router.telemetry.record import Record


async def call_worker(
    origin: Origin,
    watchdog: Watchdog,
    lease: Lease,
    relay: Relay,
    record: Record,
    body: list[bytes],
    headers: bytes,
) -> bytes:
    """Returns an unstreamed answer. Whatever happens, `record` gets what is known of the reply."""
    patience = asyncio.timeout(None)

    def give_up() -> None:
        if not patience.expired():
            patience.reschedule(0)

    watch = Watch(relay, lease.ticket, give_up)
    watchdog.watch(lease.url, watch)
    try:
        try:
            async with patience:
                await origin.request(record.route.path, relay, body, headers)
        except TimeoutError:
            raise TransportError("it has hung") from None
        return relay.result()
    except (TransportError, RequestError):
        if not relay.has_every_finish:
            raise
        relay.write_ending()
        return b""
    finally:
        watchdog.forget(lease.url, watch)
        relay.transport = None  # it may be another request's by now
        record.take_reply(relay)
