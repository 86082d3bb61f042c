"""An event loop on a clock that jumps ahead whenever there is nothing to do.

Real sockets and the real router run on it, so a test about timing neither waits nor depends on the machine's
load.
"""

import asyncio
import contextlib
import selectors
import time
from unittest import mock

from stack import Stack

from tailcut.router.relay import reply


class _Selector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        # Loopback delivers at once, so with nothing ready, only a timer or a thread can come next.
        if (ready := super().select(0)) or timeout == 0:
            self.now += 1e-6
            return ready
        if ready := super().select(None if timeout is None else 0.001 * (timeout > 0.02)):
            return ready
        self.now += timeout
        return []


def in_virtual_time(scenario, log):
    selector = _Selector()

    async def main():
        async with contextlib.AsyncExitStack() as exits:
            stack = Stack(exits)
            stack.log = log
            await scenario(stack)

    def clock():
        return selector.now

    with (
        mock.patch.multiple(time, monotonic=clock, time=lambda: 1.8e9 + selector.now),
        mock.patch.object(reply, "monotonic", clock),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        runner.run(main())
