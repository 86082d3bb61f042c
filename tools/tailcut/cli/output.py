"""How commands show progress, skipped rows and results."""

import dataclasses
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tailcut.core.errors import InputError
from tailcut.tools.readers.report import Report

if TYPE_CHECKING:
    from rich.progress import Progress

    from tailcut.tools.traffic.report import Outcomes
    from tailcut.tools.traffic.verdict import Verdict

_T = TypeVar("_T")
_WIDTH_OF_A_LOG = 120


def usable(rows: list[_T], report: Report) -> list[_T]:
    """Says what was read."""
    if report.facts:
        print(f"tailcut: read {report.path}: {report.summary}", file=sys.stderr)
    if report:
        print(f"tailcut: skipped in {report}", file=sys.stderr)
    return rows


def warn(text: str) -> None:
    print(f"tailcut: {text}", file=sys.stderr)


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def progress() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def show_runs(
    runs: Mapping[str, "Outcomes"],
    method: str,
    plot: Path | None,
    as_json: bool,
    verdicts: Mapping[str, "Verdict"] | None = None,
) -> None:
    """`verdicts` are of the later runs against the first."""
    from rich.console import Console

    from tailcut.tools.readers.report import printable
    from tailcut.tools.traffic import report, verdict

    summaries = {name: report.summarise(run) for name, run in runs.items()}
    if as_json:
        judged = (
            {"verdicts": {name: dataclasses.asdict(each) for name, each in verdicts.items()}}
            if verdicts
            else {}
        )
        print(json.dumps({"method": method, "runs": report.for_json(summaries)} | judged))
    else:
        console = Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_LOG)
        print(f"{method}. Classes are thirds by unloaded time.\n")
        for name, summary in summaries.items():
            console.print(report.table(name, summary))
            for error, count in summary.get("errors", {}).items():
                message = summary["error_messages"].get(error, error)
                print(printable(f"{count} failed: {error}" + f", such as: {message}" * (message != error)))
        for name, each in (verdicts or {}).items():
            console.print(verdict.table(each, next(iter(runs)), name))
            print("\n" + printable(verdict.in_a_sentence(each, next(iter(runs)), name)))
        if len(summaries) > 1 and not verdicts:
            console.print(report.comparison(summaries))
    if plot:
        report.plot(runs, method.partition(":")[0], plot)
