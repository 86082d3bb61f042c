"""The output file, in OpenAI's batch format. Each result is appended as one line, as soon as it is known.

A run that resumes must drop the rows that failed, and a last line that was cut short, so that those are sent
again. It overwrites them with spaces, which JSON ignores before the next result. So no answer is ever moved,
and no room is needed for a copy.
"""

import codecs
import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from tailcut.core.errors import InputError
from tailcut.tools.batch.rows import ID_PREFIX, CustomId

_MAX_LINE_BYTES = 1 << 30
_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
_ends_as_a_failure = re.compile(rb'"line":\d+\}\}$').search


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


class _Line(NamedTuple):
    number: int
    start: int
    end: int
    """Both are offsets in the file."""
    result: Result | None
    """None for a line that a killed run had only half written, or half erased."""


def _lines(file: BinaryIO, path: Path) -> Iterator[_Line]:
    """Raises at a line that no run can have written."""
    end = 0
    for number in itertools.count(1):
        start = file.seek(end)
        if not (line := file.readline(_MAX_LINE_BYTES)):
            return
        end += len(line)
        if not (text := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")):
            continue
        try:
            result = msgspec.json.decode(text, type=Result)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            result = None
            is_half_erased = line.startswith(b" ") and _ends_as_a_failure(text)
            if not (is_half_erased or _LINE_START.startswith(text[: len(_LINE_START)])):
                problem = "is no batch output in plain UTF-8: give another --out"
                raise InputError(f"line {number} of {path} {problem}") from None
            if not is_half_erased and file.read(4096).strip(b" \t\r\n\0"):
                raise InputError(f"line {number} of {path} is damaged: remove that line") from None
        yield _Line(number, start, end, result)


def _claim_answers(file: BinaryIO, path: Path, claim: Callable[[object, str], bool]) -> int:
    """Returns how many there are."""
    count = 0
    for number, _, _, result in _lines(file, path):
        if result and result.error is None:
            if not claim(result.custom_id, result.id):
                raise InputError(
                    f"line {number} of {path} answers custom_id {str(result.custom_id)[:80]!r}, which the "
                    "input lacks or has changed, or which is answered twice: remove it, or give another --out"
                )
            count += 1
    return count


def _erase_all_but_answers(file: BinaryIO, path: Path) -> None:
    """Leaves the file ready for the next line."""
    answers_end = 0
    for _, start, end, result in _lines(file, path):
        if result and result.error is None:
            answers_end = end
        else:
            file.seek(start)
            file.write(b" " * (end - start))
    file.truncate(answers_end)
    file.seek(max(0, answers_end - 1))
    if file.read(1) not in (b"", b"\n"):
        file.write(b"\n")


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
    try:
        path.touch()
        with path.open("r+b") as file:
            _lock(file, path)
            kept = _claim_answers(file, path, claim)
            _erase_all_but_answers(file, path)
            yield Results(file, kept)
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
