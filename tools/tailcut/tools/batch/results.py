"""The output file, in OpenAI's batch format. Each result is appended as one line, as soon as it is known.

To resume, the answers of an earlier run are copied to a new file, which then takes its place. That leaves out
a last line that was cut short, and the rows that failed, so those are sent again.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.files.text import read_lines
from tailcut.tools.batch.rows import ID_PREFIX, CustomId

_MAX_LINE_CHARACTERS = 256 << 20
_LINE_START = f'{{"id":"{ID_PREFIX}'


class Response(msgspec.Struct):
    """The service's reply."""

    status_code: int
    request_id: str
    body: Any


class Error(msgspec.Struct):
    """Why a row has no answer."""

    code: str
    message: str
    line: int


class Result(msgspec.Struct):
    """One line."""

    id: str
    custom_id: CustomId | None
    response: Response | None
    error: Error | None


def _earlier_answers(path: Path, claim: Callable[[object, str], bool]) -> Iterator[str]:
    cut_line = None
    for number, line in read_lines(path, _MAX_LINE_CHARACTERS):
        if cut_line or line is None:
            raise InputError(f"line {cut_line or number} of {path} is damaged: remove that line")
        try:
            result = msgspec.json.decode(line, type=Result)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if not _LINE_START.startswith(line.rstrip("\0")[: len(_LINE_START)]):
                raise InputError(f"line {number} of {path} is no batch output: give another --out") from None
            cut_line = number
            continue
        if result.error is None:
            if not claim(result.custom_id, result.id):
                raise InputError(
                    f"line {number} of {path} answers custom_id {str(result.custom_id)[:80]!r}, which the "
                    "input lacks or has changed, or which is answered twice: remove it, or give another --out"
                )
            yield line


class Results:
    """An open output file."""

    def __init__(self, file: BinaryIO, kept: int) -> None:
        self._file = file
        self.kept = kept
        """Answers from earlier runs."""

    def add(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another tailcut batch is writing {path}") from None


@contextlib.contextmanager
def opened(path: Path, claim: Callable[[object, str], bool]) -> Iterator[Results]:
    """`claim` takes the custom_id and id of each earlier answer, and says whether it is this batch's."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is read to resume, so it must be a plain file")
    if path.suffix == ".gz":
        raise InputError(f"{path} would be written as plain text: give a name without .gz")
    real = path.resolve()
    copy = real.with_name(f".{real.name}.resuming")
    try:
        with real.open("ab") as old:
            _lock(old, path)
            with copy.open("wb") as new:
                _lock(new, path)
                kept = 0
                try:
                    shutil.copymode(real, copy)
                    for line in _earlier_answers(path, claim):
                        new.write(line.encode() + b"\n")
                        kept += 1
                    new.flush()
                    os.fsync(new.fileno())
                    copy.replace(real)
                finally:
                    copy.unlink(missing_ok=True)
                yield Results(new, kept)
                os.fsync(new.fileno())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
