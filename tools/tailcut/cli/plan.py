"""plan."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from tailcut.cli.options import AsJson, Predictions, PredictorFolder, Seed, positive
from tailcut.cli.output import progress, usable
from tailcut.core.errors import InputError
from tailcut.core.stats import in_words

if TYPE_CHECKING:
    from tailcut.tools.plan import Fleet

app = Typer()


def _figures(fleet: "Fleet") -> dict[str, Any]:
    return {
        "replicas": sum(fleet.counts),
        "cost_per_hour": round(fleet.cost_per_hour, 2),
        "objective_p95_s": fleet.p95_s,
        "meets_objective": bool(fleet.meets),
        "short_p99_s": fleet.tails[0],
        "p50_s": fleet.summary["all"]["total"]["p50"],
        "p99_s": fleet.tails[1],
    }


def _verdict(shared: "Fleet", ours: "Fleet", helps: bool) -> str:
    missed = "" if ours.meets else "No fleet that was tried meets the objective, and this is the nearest. "
    if len(ours.counts) == 1:
        queue = (
            "Tailcut's ordered queue still does." if helps else "Any load balancer would do about as well."
        )
        return f"{missed}Pools will not help this traffic, so this has one. {queue}"
    if not helps:  # they did at the peak, but not over all of the traffic
        return f"{missed}Pools will not help this traffic much: one shared pool does about as well."
    return (
        f"{missed}Pools help: {sum(ours.counts)} replicas against "
        f"{sum(shared.counts)}, and the latencies above."
    )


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
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Find what to deploy for some traffic. It prints an InferenceService, with the reasons as comments."""
    import yaml

    from tailcut.tools import plan as planning
    from tailcut.tools.simulator import setup, sources
    from tailcut.tools.traffic import report
    from tailcut.tools.traffic.arrivals import poisson, replayed

    gpus = [planning.gpu_of(text, model) for text in gpu]
    aim = {
        "queueWaitP95" if objective[:1].isdigit() else "preset": objective.lower(),
        "timePerOutputToken": time_per_token,
    }
    source = sources.opened(trace, predictions, predictor, seed=seed)
    stream = usable(source.stream(None, seed), source.bad)
    if source.times is None and not rate:
        raise InputError(f"{trace} has no arrival times: give --rate")
    times = (
        poisson(len(stream), rate or 1, seed, bursts=True)
        if source.times is None
        else replayed(source.times, len(stream), rate)
    )
    setup.check_span(times)
    with progress() as bar:
        task = bar.add_task("Simulating", total=planning.Planner.steps(gpus))
        planner = planning.Planner(model, aim, planning.Traffic(stream, times), lambda: bar.advance(task))
        shared, ours, scaled = planner.search(gpus)
    name = re.sub(r"[^a-z0-9]+", "-", model.lower().rpartition("/")[2])[:40].strip("-") or "model"
    service, helps = planning.manifest(name, scaled), planning.helps(ours, shared)
    rows = {
        "one shared pool": _figures(shared),
        "this, at a fixed size": _figures(ours),
        "this, autoscaled": _figures(scaled),
    }
    method = (
        f"Simulated: {len(planner.all.requests):,} of {len(stream):,} requests on "
        f"{ours.gpu.profile}; {source.predictions}."
    )
    verdict = _verdict(shared, ours, helps)
    if as_json:
        figures = dict(zip(("shared", "fixed", "autoscaled"), rows.values(), strict=True))
        said = {
            "method": method,
            "verdict": verdict,
            "pools_help": helps and len(ours.counts) > 1,
            "gpu": ours.gpu.profile,
        }
        print(json.dumps(report.for_json(said | figures | {"service": service})))
        return
    lines = [
        method,
        "",
        f"{'':22}{'cost an hour':>13}{'objective p95':>20}{'short p99':>11}{'p50':>9}{'p99':>9}",
    ]
    for label, row in rows.items():
        p95, short, p50, p99 = (
            in_words(row[key]) for key in ("objective_p95_s", "short_p99_s", "p50_s", "p99_s")
        )
        p95 += " (met)" if row["meets_objective"] else " (missed)"
        lines.append(f"{label:22}{row['cost_per_hour']:>13.2f}{p95:>20}{short:>11}{p50:>9}{p99:>9}")
    lines += [
        "",
        verdict,
        f"Add a pod.nodeSelector for your {ours.gpu.profile.partition('-')[0].upper()} nodes.",
    ]
    print(*(f"# {line}".rstrip() for line in lines), sep="\n")
    print(yaml.safe_dump(service, sort_keys=False), end="")
