"""bench."""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from tailcut.cli.options import (
    ApiKey,
    AsJson,
    BlockTokens,
    Column,
    DayFirst,
    Plot,
    Seed,
    Service,
    TimeUnit,
    hints_of,
    positive,
)
from tailcut.cli.output import progress, show_runs, usable
from tailcut.core import lifetime
from tailcut.core.errors import InputError
from tailcut.tools.readers.columns import Hints

app = Typer()


@app.command()
def bench(
    urls: Annotated[
        list[str],
        Argument(
            metavar="URL...",
            help="An OpenAI server, or a router's grpc://HOST:PORT. Several get the same load in turn.",
        ),
    ],
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Rows with messages or prompt. Default: made-up ones.")
    ] = None,
    rate: Annotated[
        float | None, Option(callback=positive, help="Mean requests a second. Default: 5, or a trace's own.")
    ] = None,
    requests: Annotated[int, Option(min=1, max=1_000_000, help="How many to send.")] = 300,
    arrivals: Annotated[
        Literal["steady", "bursts"], Option(help="Poisson; with bursts, doubled for 2 s in every 12.")
    ] = "steady",
    trace: Annotated[Path | None, Option(metavar="FILE", help="Take the arrival times from a trace.")] = None,
    model: Annotated[
        str | None, Option(help="Default: the first that the server lists; over gRPC, its only one.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Sent with each request. Default: none.")] = None,
    timeout: Annotated[float, Option(callback=positive, help="Seconds until a request has failed.")] = 600,
    separate_caches: Annotated[
        bool,
        Option(help="With several URLs, give each run its own cache_salt, so that none gains from another."),
    ] = True,
    api_key: ApiKey = None,
    column: Column = None,
    time_unit: TimeUnit = None,
    block_tokens: BlockTokens = None,
    day_first: DayFirst = None,
    service: Service = None,
    seed: Seed = 0,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Send open-loop load, and report latency by length of answer. A failure ranks as slowest, and
    exits with 1."""
    import dataclasses

    import numpy as np

    from tailcut.tools.readers.prompts import Row
    from tailcut.tools.readers.traffic import read_arrivals, read_rows
    from tailcut.tools.traffic import load, report, senders
    from tailcut.tools.traffic.arrivals import poisson, replayed
    from tailcut.tools.traffic.prompts import drawn, made_up

    report.check_plot(plot)
    hints = hints_of(column, time_unit, block_tokens, day_first, service)
    of_time = {role: name for role, name in hints.columns.items() if role in ("time", "date", "blocks")}
    of_text = Hints({role: name for role, name in hints.columns.items() if role not in of_time})
    rows = (
        usable(*read_rows(prompts, of_text, labelled=False))
        if prompts
        else made_up(min(requests, 5000), seed)
    )
    if max_tokens:
        rows = [dataclasses.replace(row, request=row.request | {"max_tokens": max_tokens}) for row in rows]
    rows = [rows[index] for index in drawn(len(rows), requests, seed)]
    if trace:
        times = replayed(
            np.array(usable(*read_arrivals(trace, dataclasses.replace(hints, columns=of_time)))),
            requests,
            rate,
        )
    else:
        times = poisson(requests, rate or 5, seed, bursts=arrivals == "bursts")

    def salted(row: Row, salt: str) -> Row:
        own = row.request.get("cache_salt", "")
        return dataclasses.replace(row, request=row.request | {"cache_salt": f"{salt}{own}"})

    async def measure(url: str) -> report.Outcomes:
        # Or a later run would find its prompts in the caches that an earlier one has filled.
        salt = os.urandom(8).hex() if len(urls) > 1 and separate_caches else ""
        sent = [salted(row, salt) for row in rows] if salt else rows
        async with senders.connected(url, model, api_key) as send:
            with progress() as bar:
                task = bar.add_task("answers", total=requests)
                return await load.drive(send, sent, times, timeout, lambda: bar.advance(task))

    runs = {url.rpartition("@")[2]: lifetime.run(measure(url)) for url in dict.fromkeys(urls)}
    show_runs(runs, "Measured", plot, as_json)
    if failed := sum(int(np.isinf(run.total).sum()) for run in runs.values()):
        raise InputError(f"{failed} of {requests * len(runs)} requests failed")
