"""The one place that opens users' files. They are Unicode, and may be gzip."""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from tailcut.core.errors import InputError

MAX_BYTES = 2 << 30
NOT_UTF8 = "it is not UTF-8: save the file as UTF-8"
is_spoiled = re.compile("[\udc80-\udcff]").search
"""Whether some text had a byte that is no character. Such a byte spoils only its own line."""


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            yield io.TextIOWrapper(source, json.detect_encoding(source.peek(4)), errors="surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_lines(path: Path, max_characters: int) -> Iterator[tuple[int, str | None]]:
    """Each line that is not blank, with its number, in flat memory. One that is too long is None."""
    with _opened(path) as text:
        for number in itertools.count(1):
            if not (line := text.readline(max_characters + 1)):
                return
            if len(line) > max_characters and not line.endswith("\n"):
                while (line := text.readline(1 << 20)) and not line.endswith("\n"):
                    pass
                yield number, None
            elif line := line.strip().lstrip("\ufeff"):
                yield number, line


def every_line(path: Path, max_bytes: int = MAX_BYTES) -> Iterator[str]:
    """With \\n line endings."""
    left = max_bytes
    with _opened(path) as text:
        is_over = path.stat().st_size > max_bytes
        while not is_over and (line := text.readline(left + 1)):
            if "\0" in line:
                raise InputError(f"{path} is not a text file: export it as CSV or JSON Lines, in UTF-8")
            left -= len(line)
            if not (is_over := left < 0):
                yield line
    if is_over:
        raise InputError(f"{path} is over the limit of {max_bytes >> 20} MiB")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """For a file that means nothing in part."""
    text = "".join(every_line(path, max_bytes))
    if spoiled := is_spoiled(text):
        raise InputError(f"{path}: line {text.count(chr(10), 0, spoiled.start()) + 1}: {NOT_UTF8}")
    return text
