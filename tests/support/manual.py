"""The manual's fenced blocks, and a way to run a page's commands as a reader would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_LEAST_SHARE_OF_SHOWN_WORDS = 0.8
"""Figures differ from run to run, and with them a few words."""


class Block(NamedTuple):
    is_excused: bool
    language: str
    text: str


def blocks(page):
    return [
        Block(bool(excuse), language, text) for excuse, language, text in _FENCED.findall(page.read_text())
    ]


def script_of(page):
    return "".join(each.text for each in blocks(page) if each.language == "sh" and not each.is_excused)


def needs_a_cluster(page):
    return bool(re.search(r"^(kubectl|helm) ", script_of(page), re.MULTILINE))


def run(page, folder, replacing=(), **variables):
    """Every command must succeed, and print what the page's `text` blocks show."""
    for name in ("examples", "charts"):
        (folder / name).symlink_to(ROOT / name)
    script = script_of(page)
    for old, new in replacing:
        script = script.replace(old, new)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "COLUMNS": "110"} | variables
    with (folder / "said").open("w") as said:
        shell = subprocess.Popen(
            ["bash", "-eu", "-o", "pipefail", "-c", script],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
    try:
        status = shell.wait(280)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        print(output := (folder / "said").read_text())
    assert status == 0
    for shown in (each.text for each in blocks(page) if each.language == "text" and not each.is_excused):
        words = set(re.findall(r"\b[A-Za-z]{4,}\b", shown))
        missing = {word for word in words if word not in output}
        assert 1 - len(missing) / len(words) >= _LEAST_SHARE_OF_SHOWN_WORDS, missing
