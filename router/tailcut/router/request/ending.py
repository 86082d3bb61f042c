"""Gives every request one named ending, however it stops."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tailcut.core.endings import Ending, RequestError
from tailcut.core.spec.router import Routing
from tailcut.router.request.client import Client
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.telemetry.record import Record

_NEAR_THE_DEADLINE_S = 0.05
"""A gRPC client cancels its call at the deadline, a moment before the router's own timer fires."""


class TurnedBackError(RequestError):
    """A request should wait no longer where it is. Unless its answer has begun, it is routed anew."""

    def __init__(self) -> None:
        super().__init__(Ending.WORKER_FAILED, "the last worker of this answer's weights has gone")


def error_for(refusal: Refusal, routing: Routing, *, flex: bool) -> RequestError:
    if refusal is Refusal.TURNED_BACK:
        return TurnedBackError()
    limits, queue = (routing.flex, "flex queue") if flex else (routing, "queue")
    lack = "there was no spare time" if flex else "no worker was free"
    ending, message, retry_after_s = {
        Refusal.FULL: (Ending.QUEUE_FULL, f"the {queue} is full ({limits.max_queue} waiting)", 1),
        Refusal.LATE: (Ending.SHED, f"the {queue} is too long for this request to meet its deadline", 1),
        Refusal.GAVE_WAY: (Ending.SHED, "the service is overloaded, and tighter objectives go first", 5),
        Refusal.TIMED_OUT: (Ending.UNAVAILABLE, f"{lack} within {limits.queue_timeout}", 5),
        Refusal.LEAVING: (Ending.UNAVAILABLE, "this router is shutting down", 1),
        Refusal.OUTAGE: (Ending.UNAVAILABLE, "no worker is serving", 5),
        Refusal.UNKNOWN: (Ending.UNAVAILABLE, "the router that runs the queue refused this request", 1),
    }[refusal]
    return RequestError(ending, message, retry_after_s=retry_after_s)


@contextlib.asynccontextmanager
async def named_ending(record: Record, client: Client, routing: Routing) -> AsyncIterator[None]:
    """Stops the block at the deadline or when the client stalls, and records how the block ended."""
    timeout_s = client.timeout_s
    try:
        async with asyncio.timeout(timeout_s) as limit:

            def stalled() -> None:
                if not limit.expired():
                    record.ending = Ending.CLIENT_STALLED
                    limit.reschedule(0)

            client.backpressure.over_limit = stalled
            yield
        record.ending = Ending.COMPLETED
    except TimeoutError:
        if record.ending is Ending.CLIENT_STALLED:
            raise RequestError(
                record.ending, f"the client has not read for {routing.client_timeout} in all"
            ) from None
        record.ending = Ending.DEADLINE
        raise RequestError(record.ending, f"the deadline of {timeout_s:.3g} s has passed") from None
    except RequestError as error:
        record.ending = error.ending
        raise
    except asyncio.CancelledError:
        if record.is_whole:  # clients hang up as soon as they have read [DONE]
            record.ending = Ending.COMPLETED
        elif timeout_s and time.monotonic() - record.received_at > timeout_s - _NEAR_THE_DEADLINE_S:
            record.ending = Ending.DEADLINE
        else:
            record.ending = Ending.CANCELLED
        raise
    finally:
        client.backpressure.close()
        record.send_s = client.backpressure.held_s
        record.ended_at = time.monotonic()
