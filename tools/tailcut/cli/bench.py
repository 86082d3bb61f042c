"""bench."""

import contextlib
import functools
from dataclasses import replace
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
    Turns,
    hints_of,
    positive,
)
from tailcut.cli.output import progress, show_runs, usable, warn
from tailcut.core import lifetime
from tailcut.core.errors import InputError
from tailcut.tools.readers.columns import Hints

app = Typer()

_ROLES_IN_A_TRACE = "time", "date", "blocks", "session", "delay"


@app.command()
def bench(
    urls: Annotated[
        list[str],
        Argument(
            metavar="URL...",
            help="An OpenAI server, or a router's grpc://HOST:PORT. Several are compared with the first.",
        ),
    ],
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Rows with messages or prompt. Default: made-up ones.")
    ] = None,
    rate: Annotated[
        float | None, Option(callback=positive, help="Mean requests a second. Default: 5, or a trace's own.")
    ] = None,
    find_rate: Annotated[
        bool,
        Option("--find-rate", help="Raise the rate until the first URL begins to queue, and measure there."),
    ] = False,
    requests: Annotated[
        int | None,
        Option(min=1, max=1_000_000, help="For each URL. Default: 300; with several, 1,000 or 40 s of them."),
    ] = None,
    warm_up: Annotated[
        int | None,
        Option(
            min=0, help="Unmeasured requests to send first. Default: with several URLs, a quarter, up to 200."
        ),
    ] = None,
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
    turns: Turns = None,
    seed: Seed = 0,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Send open-loop load, and report latency by length of answer. With several URLs, say whether each is
    better than the first. A failure ranks as slowest, and exits with 1."""
    import numpy as np

    from tailcut.tools.readers.traffic import read_arrivals, read_rows
    from tailcut.tools.traffic import report, senders
    from tailcut.tools.traffic.arrivals import Floats
    from tailcut.tools.traffic.pace import USUAL_RATE, Pace
    from tailcut.tools.traffic.prompts import made_up
    from tailcut.tools.traffic.trial import Trial

    report.check_plot(plot)
    hints = hints_of(column, time_unit, block_tokens, day_first, service, turns)
    of_time = {role: name for role, name in hints.columns.items() if role in _ROLES_IN_A_TRACE}
    of_text = {role: name for role, name in hints.columns.items() if role not in of_time}
    if prompts:
        rows = usable(*read_rows(prompts, Hints(of_text, service=service), labelled=False))
    else:
        rows = made_up(5000, seed)
    if max_tokens:
        rows = [replace(row, request=row.request | {"max_tokens": max_tokens}) for row in rows]
    traced = np.array(usable(*read_arrivals(trace, replace(hints, columns=of_time)))) if trace else None
    named = {url.rpartition("@")[2]: url for url in urls}
    compares = len(named) > 1
    pace = Pace(rate, requests, warm_up, traced, bursts=arrivals == "bursts", is_compared=compares, seed=seed)
    trial = Trial(rows, timeout, seed, has_own_caches=separate_caches and (compares or find_rate))

    async def measure() -> tuple[dict[str, report.Outcomes], Floats]:
        async with contextlib.AsyncExitStack() as stack:
            sends = {
                name: await stack.enter_async_context(senders.connected(url, model, api_key))
                for name, url in named.items()
            }
            if find_rate:
                baseline = next(iter(sends.values()))
                pace.rate = await trial.rate_that_queues(baseline, rate or USUAL_RATE, warn)
                warn(f"measuring at {pace.rate:.3g} requests a second")
            to_warm_up, times = pace.arrivals()
            bar = stack.enter_context(progress())
            task = bar.add_task("answers", total=len(sends) * (len(to_warm_up) + len(times)))
            trial.ended = functools.partial(bar.advance, task)
            await trial.warm_up(sends, to_warm_up)
            return await trial.measure(sends, times), times

    runs, times = lifetime.run(measure())
    if compares and len(times) > len(rows):
        warn(f"the {len(rows):,} prompts were repeated, which helps a router that learns their lengths")
    show_runs(runs, "Measured", plot, as_json, trial.verdicts(runs, times))
    if failed := sum(int(np.isinf(run.total).sum()) for run in runs.values()):
        raise InputError(f"{failed} of {len(times) * len(runs)} requests failed")
