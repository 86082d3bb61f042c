"""A timeout on a server that does not count this process's own stalls.

Thousands of requests at once can hold the event loop for seconds. A plain timeout would then fire before the
loop had looked at the socket, and every healthy worker would seem to be down.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_SLICES = 12
"""Each needs a turn of the loop, so a stall of any length uses up only one."""


@contextlib.asynccontextmanager
async def timeout_without_stalls(seconds: float) -> AsyncIterator[None]:
    """Raises TimeoutError, as `asyncio.timeout` does."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def count_down(slices_left: int) -> None:
        nonlocal timer
        if slices_left:
            timer = loop.call_later(seconds / _SLICES, count_down, slices_left - 1)
        else:
            timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _SLICES, count_down, _SLICES - 1)
        try:
            yield
        finally:
            timer.cancel()
