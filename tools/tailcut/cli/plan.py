"""plan."""

import json
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from tailcut.cli.options import (
    AsJson,
    BlockTokens,
    Column,
    DayFirst,
    Predictions,
    PredictorFolder,
    Seed,
    Service,
    TimeUnit,
    hints_of,
    positive,
)
from tailcut.cli.output import progress, usable
from tailcut.core.errors import InputError
from tailcut.core.stats import in_words

app = Typer()

_MOST_PROCESSES = 3


def _table(rows: Mapping[str, dict[str, Any]]) -> list[str]:
    heads = f"{'replicas':>9}{'cost an hour':>14}{'objective p95':>18}{'short p99':>11}{'p50':>9}{'p99':>9}"
    lines = [" " * 26 + heads]
    for label, row in rows.items():
        p95, short, p50, p99 = (
            in_words(row[key]) for key in ("objective_p95_s", "short_p99_s", "p50_s", "p99_s")
        )
        p95 += " (met)" if row["meets_objective"] else " (missed)"
        size = f"{row['replicas']:>9}{row['cost_per_hour']:>14.2f}"
        lines.append(f"{label:26}{size}{p95:>18}{short:>11}{p50:>9}{p99:>9}")
    return lines


def _comments(*paragraphs: str) -> str:
    return "".join(f"# {line}\n" for paragraph in paragraphs for line in textwrap.wrap(paragraph, 108))


@app.command()
def plan(
    trace: Annotated[Path, Argument(help="A request log, a trace, or a prompt file with output_tokens.")],
    model: Annotated[str, Option(help="Its name should give its size, as in Qwen/Qwen3-8B.")],
    gpu: Annotated[
        list[str], Option(metavar="TYPE=PRICE", help="h100, h200 or b200, and its price an hour. Repeat it.")
    ],
    objective: Annotated[str, Option(help="A queue-wait p95, or a preset such as chat.")] = "250ms",
    time_per_token: Annotated[str, Option(help="Slowest that tokens may usually come.")] = "50ms",
    rate: Annotated[
        float | None, Option(callback=positive, help="Requests a second. Default: the trace's own.")
    ] = None,
    predictions: Predictions = None,
    predictor: PredictorFolder = None,
    column: Column = None,
    time_unit: TimeUnit = None,
    block_tokens: BlockTokens = None,
    day_first: DayFirst = None,
    service: Service = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Find what to deploy for some traffic. It prints an InferenceService, with the reasons as comments.

    If no fleet meets the objective, it prints why, and exits with 1.
    """
    from concurrent.futures import ProcessPoolExecutor

    import yaml

    from tailcut.tools.plan import advice, search
    from tailcut.tools.plan.gpus import gpu_of, measured_in, with_timing
    from tailcut.tools.plan.trial import Traffic
    from tailcut.tools.simulator import hardware, setup, sources
    from tailcut.tools.traffic import report

    gpus = [gpu_of(text, model) for text in gpu]
    aim = {
        "queueWaitP95" if objective[:1].isdigit() else "preset": objective.lower(),
        "timePerOutputToken": time_per_token,
    }
    source = sources.opened(
        trace,
        predictions,
        predictor,
        seed=seed,
        hints=hints_of(column, time_unit, block_tokens, day_first, service),
    )
    stream = usable(source.stream(None, seed), source.report)
    if source.times is None and not rate:
        raise InputError(f"{trace} has no arrival times: give --rate")
    times = source.arrivals(len(stream), rate, seed)
    setup.check_span(times)
    if measured := measured_in(trace, service):
        gpus = with_timing(gpus, measured)
    planner = search.Planner(model, aim, gpus, Traffic(stream, times))
    with ProcessPoolExecutor(min(_MOST_PROCESSES, os.cpu_count() or 1)) as processes, progress() as bar:
        task = bar.add_task("Simulating", total=search.STAGES)
        found = planner.search(processes, lambda: bar.advance(task))

    manifest = advice.service(found)
    checked = "all" if found.checked == len(stream) else "the busiest"
    searched = (
        f"Searched on the busiest {found.searched:,} requests, and checked on each quarter of "
        f"{checked} {found.checked:,}."
    )
    said = {
        "method": f"Simulated: {hardware.described(found.ours.spec)}; {source.predictions}. {searched}",
        "verdict": advice.verdict(found),
        "trust": advice.trust(found, gpus[0].profile if measured else None),
    }
    fleets = {
        "shared": found.shared,
        "rival": found.rival,
        "fixed": found.ours,
        "autoscaled": found.autoscaled,
    }
    figures = {name: advice.figures(fleet) for name, fleet in fleets.items()}
    if as_json:
        more = {"pools_help": advice.pools_help(found), "gpu": found.gpu.profile, "service": manifest}
        print(json.dumps(report.for_json(said | figures | more)))
    elif manifest:
        rival = f"best rival, {found.rival.spec.router.policy}"
        labels = "one shared pool", rival, "this", "this, with lower minimums"
        table = "".join(f"# {line}\n" for line in _table(dict(zip(labels, figures.values(), strict=True))))
        nodes = f"Add a pod.nodeSelector for your {found.gpu.profile.partition('-')[0].upper()} nodes."
        advised = _comments(said["verdict"], advice.on_autoscaling(found), said["trust"], nodes)
        print(_comments(said["method"]), table, advised, sep="#\n", end="")
        print(yaml.safe_dump(manifest, sort_keys=False), end="")
    else:
        print(_comments(said["method"], said["trust"]), end="")
    if not manifest:
        raise InputError(said["verdict"])
