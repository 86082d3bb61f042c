"""An event loop on a clock that jumps ahead whenever there is nothing to do.

Real sockets and the real router run on it, so a run about timing neither waits nor depends on the machine's
load.
"""

import asyncio
import selectors
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from unittest import mock

from tailcut.router.relay import reply

_T = TypeVar("_T")


class _Selector(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # Loopback delivers at once, so with nothing ready, only a timer or a thread can come next.
        if (ready := super().select(0)) or timeout == 0:
            self.now += 1e-6
            return ready
        if ready := super().select(None if timeout is None else 0.001 * (timeout > 0.02)):
            return ready
        self.now += timeout or 0
        return []


def run(main: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    selector = _Selector()

    def clock() -> float:
        return selector.now

    with (
        mock.patch.multiple(time, monotonic=clock, time=lambda: 1.8e9 + selector.now),
        mock.patch.object(reply, "monotonic", clock),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(main())
