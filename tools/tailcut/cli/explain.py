"""explain."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from tailcut.cli.options import AsJson, Service
from tailcut.cli.output import usable, write_text
from tailcut.core.stats import in_words
from tailcut.tools.readers.report import printable

if TYPE_CHECKING:
    from tailcut.router.explain.diagnosis import Diagnosis

app = Typer()


def _show(diagnosis: "Diagnosis") -> None:
    print(diagnosis.summary)
    if diagnosis.other_endings:
        print(
            "Other endings:",
            ", ".join(f"{n} {json.dumps(e)[1:-1]}" for e, n in diagnosis.other_endings.items()),
        )
    if diagnosis.shape:
        print(f"Distribution: {diagnosis.shape}.\n\n{'stage':14}{'median':>10}{'most delayed 1%':>17}")
    for stage in diagnosis.stages:
        median, slowest = ("unknown" if s is None else in_words(s) for s in (stage.median_s, stage.slowest_s))
        print(f"{stage.name.replace('_', ' '):14}{median:>10}{slowest:>17}")
    if diagnosis.most_delayed:
        print("\nThe most delayed requests:")
    for request in diagnosis.most_delayed:
        times = f"took {in_words(request.total_s)}, and would alone take {in_words(request.unloaded_s)}"
        print(printable(f"{request.id} {times}"))
        for loss in request.losses:
            print(printable(f"{in_words(loss.seconds):>10}  {loss.detail}"))
    if diagnosis.causes:
        print("\nCauses, by how many requests each made late:")
    for number, cause in enumerate(diagnosis.causes, 1):
        print(f"{number}. {cause.id} {cause.in_words}: {printable(cause.evidence)}.\n   {cause.change}")


@app.command()
def explain(
    sources: Annotated[
        list[str], Argument(metavar="LOG_OR_URL...", help="Request logs, or routers' admin ports as URLs.")
    ],
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page with charts.")] = None,
    service: Service = None,
    as_json: AsJson = False,
) -> None:
    """Say where the most delayed requests lose their time, why, and what to change."""
    from tailcut.router.explain.diagnosis import diagnose
    from tailcut.router.explain.page import render
    from tailcut.tools.timelines import read_timelines

    diagnosis, table = diagnose(
        [each for source in sources for each in usable(*read_timelines(source, service))]
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(diagnosis)))
    else:
        _show(diagnosis)
    if html:
        write_text(html, render("diagnosis.html", diagnosis, table, title="Where the tail comes from"))
