"""batch."""

import asyncio
import contextlib
import json
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from tailcut.cli.options import ApiKey, AsJson
from tailcut.cli.output import progress
from tailcut.core import lifetime
from tailcut.core.errors import InputError
from tailcut.core.ports import HTTP_PORT
from tailcut.tools.readers.report import printable

if TYPE_CHECKING:
    from tailcut.tools.batch.job import Tally

app = Typer()

_LOG_EVERY_S = 10


def _progress_line(tally: "Tally", kept: int, rows: int, elapsed_s: float) -> str:
    done = tally.answered + tally.failed
    line = f"{kept + done:,} of {rows:,} rows, {tally.failed:,} failed"
    if tally.answered:
        line += f", about {timedelta(seconds=round(elapsed_s * (rows - kept - done) / done))} left"
    return line + (f"; held up by {printable(tally.hold_up)}" if tally.hold_up else "")


async def _show_progress(tally: "Tally", kept: int, rows: int) -> None:
    """A bar on a terminal, and otherwise a line now and then."""
    from rich.markup import escape

    started = time.monotonic()
    with progress() as bar:
        task = bar.add_task("", total=rows, completed=kept)
        while True:
            if bar.disable:
                print(_progress_line(tally, kept, rows, time.monotonic() - started), file=sys.stderr)
            state = escape(printable(tally.hold_up[:60])) or f"{tally.failed:,} failed"
            bar.update(task, completed=kept + tally.answered + tally.failed, description=state)
            await asyncio.sleep(_LOG_EVERY_S if bar.disable else 0.25)


@app.command()
def batch(
    file: Annotated[Path, Argument(help="An OpenAI batch input file: custom_id, url and body on each line.")],
    out: Annotated[Path, Option(metavar="FILE", help="The results. If it exists, the run resumes.")],
    url: Annotated[
        str, Option(envvar="TAILCUT_URL", help="The service's HTTP address.")
    ] = f"http://127.0.0.1:{HTTP_PORT}",
    concurrency: Annotated[int, Option(min=1, max=16_384, help="Rows that are sent at once.")] = 512,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Run a batch file as flex work, on spare GPU time. It exits with 1 if any row failed."""
    from tailcut.core.http.client import Origin
    from tailcut.tools.batch import results
    from tailcut.tools.batch.index import Index
    from tailcut.tools.batch.job import Job

    if out.exists() and file.exists() and out.samefile(file):
        raise InputError(f"--out is the input file, {file}: give another")
    origin = Origin(url, api_key or "")
    job = Job(origin)

    async def run() -> tuple[int, int]:
        print(f"Reading {printable(str(file))}", file=sys.stderr)
        with contextlib.closing(Index(file)) as index, contextlib.closing(origin):
            await job.check_service()
            with results.opened(out, index.mark_done) as output:
                async with lifetime.background(_show_progress(job.tally, output.kept, index.rows)):
                    await job.run(index.left(), output, concurrency)
            return index.rows, output.kept

    rows, kept = lifetime.run(run())
    tally = job.tally
    answered = kept + tally.answered
    for error in sorted(tally.first_errors, key=lambda error: error.line):
        print(f"tailcut: {printable(error.message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"rows": rows, "answered": answered, "resumed": kept, "failed": tally.failed}))
    else:
        earlier = f" ({kept:,} by an earlier run)" if kept else ""
        again = " Running this again retries those." if tally.failed else ""
        print(f"{answered:,} of {rows:,} rows answered{earlier}, {tally.failed:,} failed.{again}")
    if tally.failed:
        raise Exit(1)
