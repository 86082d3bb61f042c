"""simulate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from tailcut.cli.options import (
    POLICIES,
    AsJson,
    BlockTokens,
    Column,
    DayFirst,
    ModelConfig,
    Plot,
    Predictions,
    PredictorFolder,
    Seed,
    Service,
    TimeUnit,
    TimingSource,
    Turns,
    duration_s,
    hints_of,
    positive,
)
from tailcut.cli.output import progress, show_runs, usable, warn
from tailcut.core.errors import InputError

if TYPE_CHECKING:
    from tailcut.core.spec.service import Spec

app = Typer()

_DEFAULT_MODEL = "meta-llama/Llama-3.1-8B"


def _spec_in(file: Path | None, model: str | None, slots: int | None, sim: dict[str, Any]) -> "Spec":
    """The file's, with what the options change. A profile replaces whatever the file says of its timing."""
    from tailcut.core.files.spec import load_spec, parse_spec, with_changes

    spec = load_spec(file) if file else parse_spec({"model": _DEFAULT_MODEL})
    if sim["profile"]:
        for engine in (spec.engine, *(pool.engine for pool in spec.pools)):
            if engine and engine.sim and (engine.sim.timing or engine.sim.gpu):
                engine.sim = None
    return with_changes(spec, {"model": model, "engine": {"slots": slots, "sim": sim}})


@app.command()
def simulate(
    workloads: Annotated[
        list[Path] | None,
        Argument(
            metavar="[WORKLOAD]...",
            help="Prompts, a request log, a trace or sessions. Several are mixed. Default: made-up prompts.",
        ),
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", help="An InferenceService, at its minReplicas.")
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, max=5000, help="Shared among the pools by their work. Default: 6.")
    ] = None,
    slots: Annotated[
        int | None, Option(min=1, max=4096, help="Of each replica. Default: the service's, 256.")
    ] = None,
    gpu: Annotated[
        str | None, Option(help="Such as h100, a100 or l40s, for every pool. Default: the file's, or h100.")
    ] = None,
    model: Annotated[str | None, Option(help="A hub id or a path. Default: the file's.")] = None,
    config: ModelConfig = None,
    timing: TimingSource = "auto",
    profile: Annotated[
        str | None, Option(help="A fixed GPU and model, instead. Default with no model: h100-8b.")
    ] = None,
    tokens_per_second: Annotated[float | None, Option(help="A fixed speed, instead of a profile's.")] = None,
    kv_tokens: Annotated[int | None, Option(help="Size of the KV cache. Default: the profile's.")] = None,
    batching: Annotated[Literal["continuous", "dynamic", "static"], Option()] = "continuous",
    chunked_prefill: Annotated[bool, Option(help="For continuous batching.")] = True,
    window: Annotated[str, Option(help="How long a dynamic batch waits to fill.")] = "50ms",
    by_length: Annotated[
        bool, Option("--by-length", help="Group static or dynamic batches by predicted length.")
    ] = False,
    policy: Annotated[
        list[str] | None, Option(help=f"{POLICIES} Repeat it to compare. Default: tailcut and least-loaded.")
    ] = None,
    predictions: Predictions = None,
    predictor: PredictorFolder = None,
    requests: Annotated[
        int | None, Option(min=1, max=10_000_000, help="Default: 10,000, or all of a trace.")
    ] = None,
    rate: Annotated[float | None, Option(callback=positive, help="Mean requests a second.")] = None,
    load: Annotated[
        float | None,
        Option(callback=positive, help="The rate, as a share of capacity. Default: 0.9, or a trace's own."),
    ] = None,
    arrivals: Annotated[
        Literal["steady", "bursts"] | None,
        Option(help="Poisson; with bursts, doubled for 2 s in every 12. Default: bursts, or a trace's own."),
    ] = None,
    cap: Annotated[int | None, Option(min=1, help="Cut answers here, without telling the router.")] = None,
    autoscale: Annotated[bool, Option("--autoscale", help="Run the autoscaler too.")] = False,
    startup: Annotated[str, Option(help="How long a new replica takes, with --autoscale.")] = "3m",
    spot_loss: Annotated[
        float | None,
        Option(min=0, max=1, help="With --autoscale: the share of each spot pool that is taken every hour."),
    ] = None,
    spot_away: Annotated[str, Option(help="How long there are no new spot nodes after that.")] = "20m",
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
    """Run the real scheduler and autoscaler against modelled GPUs."""
    import numpy as np

    from tailcut.core.files.spec import with_changes
    from tailcut.tools.hardware import gpus
    from tailcut.tools.hardware.specs import Hardware
    from tailcut.tools.simulator import attainment, setup, sources, workload
    from tailcut.tools.simulator.engines import Batching
    from tailcut.tools.simulator.fleet import Scaling, SpotLoss
    from tailcut.tools.simulator.run import Simulation
    from tailcut.tools.traffic import report
    from tailcut.workers.sim.profile import DEFAULT

    report.check_plot(plot)
    if rate and load:
        raise InputError("give --rate or --load, not both")
    if by_length and batching == "continuous":
        raise InputError("--by-length needs --batching static or dynamic")
    engines, startup_s = (
        Batching(batching, chunked_prefill, duration_s(window), by_length),
        duration_s(startup),
    )
    if profile and (gpu or model or config):
        raise InputError("a --profile is of a fixed GPU and model: give it, or --gpu and --model")
    if not (file or gpu or model or config):
        profile = profile or DEFAULT
    sim = {"profile": profile, "tokensPerSecond": tokens_per_second, "kvTokens": kv_tokens}
    spec = _spec_in(file, model or (config and not file and str(config)) or None, slots, sim)
    loss = SpotLoss(spot_loss, duration_s(spot_away)) if spot_loss else None
    if loss and not (autoscale and batching == "continuous" and any(pool.spot for pool in spec.pools)):
        raise InputError("--spot-loss needs --autoscale, continuous batching, and a pool with spot: true")
    paths: list[Path | None] = [*workloads] if workloads else [None]
    hints = hints_of(column, time_unit, block_tokens, day_first, service, turns)
    each_source = [sources.opened(path, predictions, predictor, cap, seed, hints) for path in paths]
    for source in each_source:
        usable([], source.report)
    source = sources.mixed(each_source, seed) if len(each_source) > 1 else each_source[0]
    stream = source.stream(requests, seed)
    hardware = Hardware(workload.usual_tokens(stream), gpus.named(gpu) if gpu else None, config, timing)
    spec = hardware.apply(spec)
    for warning in dict.fromkeys(hardware.warnings):
        warn(warning)
    policies = policy or [spec.router.policy, "least-loaded"]
    specs = {name: with_changes(spec, {"router": {"policy": name}}) for name in policies}
    counts = [pool.min_replicas for pool in spec.pools]
    if replicas or not file:
        counts = setup.shared_out(replicas or 6, setup.work_by_pool(spec, source.requests))
    if not any(counts) and not (autoscale and (rate or source.times is not None)):
        raise InputError("every pool has minReplicas 0: give --replicas, or --autoscale with --rate")
    if not rate and (load or arrivals or source.times is None):
        rate = (load or 0.9) * setup.full_rate(spec, counts, source.requests)
    times = source.arrivals(len(stream), rate, seed, arrivals)
    setup.check_span(times)
    runs = {}
    with progress() as bar:
        for name, each in specs.items():
            task = bar.add_task(name, total=len(stream))
            scaling = Scaling.of(each, startup_s, loss) if autoscale else None
            runs[name] = run = Simulation(each, counts, engines, scaling).run(
                stream,
                times,
                lambda done, task=task: bar.update(task, completed=done),  # type: ignore[misc]
            )
            held = np.mean(attainment.minutes_within(each.objective, run))
            run.more["minutes_within_objective"] = round(float(held), 4)
    pools = ", ".join(f"{count} {pool.name}" for pool, count in zip(spec.pools, counts, strict=True))
    mean_rate = (len(times) - 1) / max(times[-1] - times[0], 1e-9)
    method = (
        f"Simulated: {hardware.in_words}; replicas {pools}{' at first' * autoscale}; "
        f"{batching} batching; {mean_rate:.1f} requests a second; {source.predictions}"
    )
    show_runs(runs, method, plot, as_json)
