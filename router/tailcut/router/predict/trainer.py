"""Trains in a process of its own, at the lowest priority, so that the relay never waits for it."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tailcut.core.errors import InputError
from tailcut.router.predict import folder
from tailcut.router.predict.example import Example, Packed

_SLICE = 50
_LOWEST_PRIORITY = 19


async def packed(examples: Sequence[Example]) -> list[msgspec.Raw]:
    """A slice at a time, with streams served in between."""
    done: list[msgspec.Raw] = []
    for start in range(0, len(examples), _SLICE):
        done += [msgspec.Raw(msgspec.msgpack.encode(Packed.of(e))) for e in examples[start : start + _SLICE]]
        await asyncio.sleep(0.001)
    return done


async def trained(examples: Sequence[Example], base: Path) -> dict[str, bytes]:
    """The files of a predictor folder."""
    given, pipe = msgspec.msgpack.encode(await packed(examples)), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, base, stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        with contextlib.suppress(OSError):  # from here, so that its imports give way too
            os.setpriority(os.PRIO_PROCESS, process.pid, _LOWEST_PRIORITY)
        files, errors = await process.communicate(given)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise InputError(
            f"training ended with {process.returncode}: {errors[-300:].decode(errors='replace')}"
        )
    return msgspec.msgpack.decode(files, type=dict[str, bytes])


def _main() -> None:
    # Out of Ctrl-C's reach. Not by a new session: Linux gives each session an equal share, whatever its nice.
    os.setpgid(0, 0)
    from tailcut.router.predict.train import train

    examples = [each.example() for each in msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Packed])]
    model = train(examples, folder.load(Path(sys.argv[1])))
    sys.stdout.buffer.write(msgspec.msgpack.encode(folder.files_of(model)))


if __name__ == "__main__":
    _main()
