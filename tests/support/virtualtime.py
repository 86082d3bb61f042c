"""Runs a test's scenario on a virtual clock."""

import contextlib

from benchmarks.support import virtualclock
from stack import Stack


def in_virtual_time(scenario, log=None):
    async def main():
        async with contextlib.AsyncExitStack() as exits:
            stack = Stack(exits)
            stack.log = log
            return await scenario(stack)

    return virtualclock.run(main)
