"""plan."""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from tailcut.cli.options import (
    AsJson,
    BlockTokens,
    Column,
    DayFirst,
    ModelConfig,
    Predictions,
    PredictorFolder,
    Seed,
    Service,
    TimeUnit,
    TimingSource,
    Turns,
    hints_of,
    positive,
)
from tailcut.cli.output import progress, usable, warn
from tailcut.core.errors import InputError

app = Typer()


def _comments(*paragraphs: str) -> str:
    return "".join(f"# {line}\n" for paragraph in paragraphs for line in textwrap.wrap(paragraph, 108))


@app.command()
def plan(
    trace: Annotated[Path, Argument(help="A request log, a trace, or a prompt file with output_tokens.")],
    model: Annotated[str, Option(help="A hub id such as Qwen/Qwen3-8B, or the path of its folder.")],
    gpu: Annotated[
        list[str],
        Option(metavar="TYPE=PRICE", help="Such as h100, a100 or l40s, and its price an hour. Repeat it."),
    ],
    objective: Annotated[str, Option(help="A queue-wait p95, or a preset such as chat.")] = "250ms",
    time_per_token: Annotated[str, Option(help="The longest mean time between tokens.")] = "50ms",
    total_p99: Annotated[str | None, Option(help="The longest p99 of whole answers, such as 10s.")] = None,
    quantize: Annotated[bool, Option("--quantize", help="Also try the weights in FP8.")] = False,
    link: Annotated[
        float | None,
        Option(
            callback=positive, help="GB/s at which a replica receives KV. Default: by the GPU, and stated."
        ),
    ] = None,
    host_cache: Annotated[
        int | None,
        Option(metavar="GIB", min=1, max=1 << 20, help="Host memory for each GPU, to keep prompts' KV in."),
    ] = None,
    margin: Annotated[
        float | None, Option(min=0, max=3, help="Leave room for steps slower by this share. Default: 0.15.")
    ] = None,
    config: ModelConfig = None,
    timing: TimingSource = "auto",
    logged_gpus: Annotated[
        int | None,
        Option(min=1, help="GPUs of a replica in a request log. Default: the fewest that would do."),
    ] = None,
    engine: Annotated[
        Literal["vllm", "sim"], Option(help="With sim, the spec runs stand-ins that need no GPU.")
    ] = "vllm",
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
    turns: Turns = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Find what to deploy for some traffic. It prints an InferenceService, with the reasons as comments.

    If no fleet meets the objective, it prints why, and exits with 1.
    """
    from dataclasses import replace

    import yaml

    from tailcut.tools.hardware import configs, gpus
    from tailcut.tools.hardware.model import model_of
    from tailcut.tools.plan import advice, measured, planner
    from tailcut.tools.plan.builds import Offer, Wanted, with_host_caches
    from tailcut.tools.plan.shapes import shapes_of
    from tailcut.tools.plan.traffic import Traffic
    from tailcut.tools.plan.trial import Trials
    from tailcut.tools.plan.workers import Workers
    from tailcut.tools.simulator import setup, sources, workload
    from tailcut.tools.traffic import report

    offers = [Offer.of(text) for text in gpu]
    sized = model_of(model if config else configs.in_full(model), configs.load(model, config))
    aim = {
        "queueWaitP95" if objective[:1].isdigit() else "preset": objective.lower(),
        "timePerOutputToken": time_per_token,
    } | ({"totalP99": total_p99} if total_p99 else {})
    hints = hints_of(column, time_unit, block_tokens, day_first, service, turns)
    source = sources.opened(trace, predictions, predictor, seed=seed, hints=hints)
    stream = usable(source.stream(None, seed), source.report)
    if source.times is None and not rate:
        raise InputError(f"{trace} has no arrival times that differ: give --rate")
    times = source.arrivals(len(stream), rate, seed)
    setup.check_span(times)
    traffic = Traffic(stream, times).within(sized.context_tokens)
    if not traffic.requests:
        raise InputError(
            f"every request is longer than the model's context of {sized.context_tokens:,} tokens"
        )
    left_out = ""
    if too_long := len(stream) - len(traffic.requests):
        left_out = (
            f"{too_long:,} requests were left out, as over the context of {sized.context_tokens:,} tokens."
        )
        warn(left_out)
    busiest = traffic.busiest()
    trials, is_cut = Trials(busiest, aim), busiest is not traffic

    usual_tokens = workload.usual_tokens(traffic.requests)
    longest_tokens = max(request.prompt_tokens + request.output_tokens for request in traffic.requests)
    builds = Wanted(sized, usual_tokens, longest_tokens, quantize, timing).builds(offers)
    logged = None
    if logged_timing := measured.measured_in(trace, service):
        logged = measured.logged_on(builds, offers[0].gpu.name, logged_gpus)
        builds = measured.with_timing(builds, logged_timing, logged)
    if margin is not None:
        builds = [replace(build, margin=margin) for build in builds]
    if host_cache:
        builds = with_host_caches(builds, host_cache)
    with progress() as bar:
        task = bar.add_task("Simulating", total=None)
        with Workers(trials, lambda: bar.advance(task)) as workers:
            found = planner.plan(workers, shapes_of(builds, usual_tokens, link))

    chosen = found.ours.candidate.shape.builds[0].layout.gpu
    # Otherwise `simulate` can work the same timing out from the spec alone.
    with_timing = (
        bool(logged or config) or engine == "sim" or timing != "auto" or chosen not in gpus.known().values()
    )
    manifest = advice.service(found, aim, engine, with_timing=with_timing)
    method = (
        f"Simulated: {advice.hardware(found)}; {source.predictions}. {advice.checks(trials, is_cut=is_cut)} "
        f"{left_out}"
    )
    said = {"method": method.strip(), "verdict": advice.verdict(found), "trust": advice.trust(logged)}
    said["cache"] = advice.on_the_cache(found)
    if as_json:
        fleets = {
            "shared": found.shared,
            "rival": found.rival,
            "fixed": found.ours,
            "autoscaled": found.autoscaled,
        }
        figures = {name: advice.figures(fleet) for name, fleet in fleets.items()}
        more = {
            "more_gpus": [report.for_json(advice.figures(fleet)) for fleet in found.larger],
            "pools_help": found.ours.candidate.shape.has_roles,
            "gpu": chosen.name,
            "service": manifest,
        }
        print(json.dumps(report.for_json(said | figures | more)))
    elif manifest:
        table = "".join(f"# {line}\n" for line in advice.table(found))
        advised = [said["verdict"], said["cache"], advice.on_autoscaling(found)]
        advised += [said["trust"], advice.on_deploying(found)]
        print(_comments(method), table, _comments(*advised), sep="#\n", end="")
        print(yaml.safe_dump(manifest, sort_keys=False), end="")
    else:
        print(_comments(method, said["trust"]), end="")
    if not manifest:
        raise InputError(said["verdict"])
