"""The `tailcut` command, run as a user runs it."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
TAILCUT = [sys.executable, "-m", "tailcut.cli"]
ANY_PORTS = ["--http-port", "0", "--grpc-port", "0"]


def tailcut(*arguments, command=TAILCUT, timeout=150, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


@contextlib.contextmanager
def serving(*arguments, command=TAILCUT, **options):
    """The process, once it has said that it is ready, with `ports` in the order in which it names them."""
    words = [*command, *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Ready"), line
            process.ports = [int(port) for port in re.findall(r"(?:1:|port )(\d+)", line)]
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
