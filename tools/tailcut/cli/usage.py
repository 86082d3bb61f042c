"""The command `tailcut usage`: its period, and its table, CSV and JSON."""

import asyncio
import contextlib
import csv
import json
import re
import sys
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from tailcut.cli.options import AsJson, positive
from tailcut.cli.output import warn
from tailcut.core.errors import InputError
from tailcut.tools.readers.report import printable

if TYPE_CHECKING:
    from tailcut.tools.usage.totals import Row, Totals

app = Typer()

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_MOST_DAYS = 3660
_A_TIME = "A time ago, such as 1d or 90m, or a date or time, such as 2026-12-01. Without a zone, it is UTC."
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_stays_text = re.compile(rf"(?!(true|false|{_MONTH}[-./\d]+)$)[a-z_]", re.IGNORECASE).match
"""A spreadsheet may take anything else for a formula, a number or a date."""


def _moment(flag: str, text: str, now: float) -> float:
    if ago := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text.strip().lower()):
        at = now - float(ago[1]) * _UNIT_S[ago[2]]
    else:
        try:
            given = datetime.fromisoformat(text.strip().upper())
        except ValueError:
            raise InputError(
                f"{flag} takes a time ago such as 1d, or a date such as 2026-12-01, not {text!r}"
            ) from None
        at = (given if given.tzinfo else given.replace(tzinfo=UTC)).timestamp()
    if at < now - _MOST_DAYS * 86_400:
        raise InputError(f"{flag} is over the limit of {_MOST_DAYS} days ago")
    return min(at, now)


def _as_text(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def _for_a_spreadsheet(value: object) -> object:
    if isinstance(value, str):
        return printable(value if not value or _stays_text(value) else f"'{value}")
    return f"{value:.6f}" if isinstance(value, float) else value


def _show(rows: list["Row"], period: str) -> None:
    has_cost = any(row.cost is not None for row in rows)
    lines = [["tenant", "model", "requests", "prompt", "cached", "output", "on time", "GPU-hours", "cost"]]
    for row in rows:
        counts = row.requests, row.prompt_tokens, row.cached_tokens, row.output_tokens
        lines.append(
            [
                printable(row.tenant or "(no key)"),
                printable(row.model or "(none)"),
                *(f"{count:,}" for count in counts),
                "" if row.on_time is None else f"{row.on_time:.1%}",
                f"{row.gpu_hours:,.3f}",
                "" if row.cost is None else f"{row.cost:,.2f}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][: None if has_cost else -1]
    print(f"{period}. Cached tokens are a part of the prompt's.\n")
    for line in lines:
        cells = (f"{line[at]:{'<' if at < 2 else '>'}{width}}" for at, width in enumerate(widths))
        print("  ".join(cells).rstrip())


async def _read(url: str, token: str, match: str, start: float, end: float, price: float | None) -> "Totals":
    from tailcut.core.http.client import Origin
    from tailcut.tools.usage.prometheus import Prometheus
    from tailcut.tools.usage.totals import totals

    with contextlib.closing(Origin(url, token)) as origin:
        return await totals(Prometheus(origin), match, start, end, price)


@app.command()
def usage(
    prometheus: Annotated[str, Option(metavar="URL", help="The Prometheus that scrapes the routers.")],
    since: Annotated[str, Option(help=_A_TIME)] = "1d",
    until: Annotated[str, Option(help="The end of the period, in the same way.")] = "0s",
    match: Annotated[str, Option(help='PromQL label matchers, such as namespace="search",tier="flex".')] = "",
    gpu_price: Annotated[
        float | None, Option(callback=positive, help="For an hour. Default: the services' gpuPricePerHour.")
    ] = None,
    token: Annotated[str, Option(envvar="TAILCUT_PROMETHEUS_TOKEN", help="Sent as a bearer token.")] = "",
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the requests, tokens, GPU time and cost of each tenant and model."""
    from tailcut.tools.usage.totals import Row

    now = round(time.time(), 3)
    start, end = _moment("--since", since, now), _moment("--until", until, now)
    if start >= end:
        raise InputError(f"the period is empty: it would run from {_as_text(start)} to {_as_text(end)}")
    if as_csv and as_json:
        raise InputError("give --csv or --json, not both")
    rows, unwatched = asyncio.run(_read(prometheus, token.strip(), match.strip("{} "), start, end, gpu_price))
    if unwatched:
        warn(
            f"{unwatched} of the routers ran before this period, but Prometheus first saw them within it. "
            "What they served until then is left out."
        )
    if as_json:
        period = {"since": _as_text(start), "until": _as_text(end)}
        print(json.dumps(period | {"usage": [row._asdict() for row in rows]}))
    elif as_csv:
        csv.writer(sys.stdout).writerows([Row._fields, *(map(_for_a_spreadsheet, row) for row in rows)])
    else:
        _show(rows, f"From {_as_text(start)} to {_as_text(end)}")
