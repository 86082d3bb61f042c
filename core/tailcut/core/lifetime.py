"""What every long-running process shares: its event loop, its logs and its stop signal."""

import asyncio
import contextlib
import json
import logging
import resource
import signal
from collections.abc import AsyncIterator, Coroutine
from datetime import UTC, datetime
from typing import Any, TypeVar

import uvloop

_T = TypeVar("_T")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(line | {"message": super().format(record)}, ensure_ascii=False)


def run(main: Coroutine[Any, Any, _T], *, json_logs: bool = False) -> _T:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonLines() if json_logs else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tailcut").setLevel(logging.INFO)
    # A relayed stream takes two descriptors, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))

    async def interruptible() -> _T:
        task = asyncio.current_task()
        assert task is not None
        # Until `stop_signal` takes over. As a container's first process, we get no default handler.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await main

    return uvloop.run(interruptible())


def stop_signal() -> asyncio.Event:
    """Set by SIGTERM or SIGINT. A second SIGINT cancels the calling task, for those who will not wait."""
    stop, loop, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: task.cancel() if stop.is_set() else stop.set())
    return stop


@contextlib.asynccontextmanager
async def background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `work` beside the block. If any of it fails, the block fails with the same error."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
