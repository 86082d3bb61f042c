"""A plan in words and figures, and as an InferenceService."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailcut.core.spec.section import GIB, bytes_in
from tailcut.core.spec.service import API_VERSION, KIND, SLOTS
from tailcut.core.stats import in_words
from tailcut.tools.hardware import timing
from tailcut.tools.plan.builds import Build
from tailcut.tools.plan.planner import CLEARLY_QUICKER, Plan
from tailcut.tools.plan.shapes import Candidate
from tailcut.tools.plan.traffic import CACHE_LASTS_S
from tailcut.tools.plan.trial import Fleet, Trials


def figures(fleet: Fleet) -> dict[str, Any]:
    candidate = fleet.candidate
    return {
        "policy": candidate.policy,
        "shape": str(candidate),
        "replicas": sum(candidate.counts),
        "gpus": candidate.gpus,
        "cost_per_hour": round(fleet.cost_per_hour, 2),
        "objective_p95_s": fleet.p95_s,
        "worst_quarter_p95_s": round(fleet.worst_p95_s, 5),
        "meets_objective": bool(fleet.meets),
        "short_p99_s": fleet.short_p99_s,
        "p50_s": fleet.summary["all"]["total"]["p50"],
        "p99_s": fleet.p99_s,
    }


def table(plan: Plan) -> Iterator[str]:
    rows = [
        ("one shared pool", plan.shared),
        (f"best rival, {plan.rival.candidate.policy}", plan.rival),
        ("the best single pool", plan.one_pool),
        ("this", plan.ours),
        *((f"with {fleet.candidate.gpus} GPUs", fleet) for fleet in plan.larger),
    ]
    line = "{:26}{:>16}{:>14}{:>18}{:>11}{:>9}{:>9}".format
    yield line("", "replicas x GPUs", "cost an hour", "objective p95", "short p99", "p50", "p99")
    for label, fleet in rows:
        if fleet:
            p95 = f"{in_words(fleet.p95_s)} ({'met' if fleet.meets else 'missed'})"
            times_s = fleet.short_p99_s, fleet.summary["all"]["total"]["p50"], fleet.p99_s
            yield line(
                label, str(fleet.candidate), f"{fleet.cost_per_hour:.2f}", p95, *map(in_words, times_s)
            )


def hardware(plan: Plan) -> str:
    builds = plan.ours.candidate.shape.builds
    first = builds[0]
    how = timing.in_words(first.source, first.layout) if first.source else "with measured timing"
    model = first.layout.model
    weights_gib = first.layout.weight_bytes * first.gpus / GIB
    weights = (
        f"{model.parameters / 1e9:,.1f}B parameters, {weights_gib:,.0f} GiB, "
        f"where a GPU has {first.layout.gpu.memory_gib:.0f}"
    )
    wide = f", handing off to replicas of {builds[1].gpus}" if builds[1:] else ""
    return f"{first.layout} ({weights}){wide}, {how}"


def checks(trials: Trials, *, is_cut: bool) -> str:
    """`is_cut` says that the file had more requests than are simulated."""
    which = "the busiest" if is_cut else "all"
    judged = "as a whole" if len(trials.parts) == 1 else f"in each of {len(trials.parts)} parts"
    said = f"Checked on {which} {len(trials.traffic.requests):,} requests, {judged}."
    if not trials.shows_all:
        said += " The table is of the hardest part."
    if trials.traffic.has_sessions:
        said += f" A turn after a pause of over {CACHE_LASTS_S} s is taken to find nothing cached."
    return said


def _margin(plan: Plan) -> str:
    return f"{max(build.margin for build in plan.ours.candidate.shape.builds):.0%}"


def _why_none_meets(plan: Plan) -> str:
    fleet = plan.ours
    if failed := fleet.summary["failed"]:
        problem = f"{failed:,} requests are refused or never answered"
    else:
        problem = (
            f"the {fleet.worst.name} reaches {in_words(fleet.worst.seconds)}, "
            f"against {in_words(fleet.worst.bound_s)}"
        )
    return (
        f"No fleet meets the objective, so there is no spec. With {fleet.candidate.counts[0]} replicas of "
        f"the quickest build, and steps that are {_margin(plan)} slower for the timing's error, {problem}. "
        "It takes a faster GPU, a smaller model, a looser objective or a smaller --margin."
    )


def _saving(ours: Fleet, rival: Fleet) -> str:
    name = f"the best rival policy, {rival.candidate.policy}"
    saved = rival.cost_per_hour - ours.cost_per_hour
    if not rival.meets:
        return f"At {rival.candidate.gpus} GPUs, {name}, misses it."
    if not saved:
        is_quicker = ours.p99_s < CLEARLY_QUICKER * rival.p99_s or (
            ours.short_p99_s < 0.8 * rival.short_p99_s and ours.p99_s < 1.1 * rival.p99_s
        )
        gain = "but has the shorter tail" if is_quicker else "and its tail is not clearly shorter"
        return f"Tailcut saves no GPU against {name}, {gain}."
    share = f"{abs(saved) / rival.cost_per_hour:.0%}"
    compared = f"saves {share} against" if saved > 0 else f"costs {share} more than"
    return f"Tailcut {compared} {name}: {ours.candidate.gpus} GPUs against {rival.candidate.gpus}."


def verdict(plan: Plan) -> str:
    if not plan.is_met:
        return _why_none_meets(plan)
    shape = plan.ours.candidate.shape
    pools = "One pool is best: more will not help this traffic at this cost."
    if shape.has_roles:
        link = f"{shape.link_gigabytes_per_second:g} GB/s"
        pools = f"Pools help this traffic, if a decode replica receives KV at {link}."
        if not shape.given_link:
            pools += " That is assumed: give yours with --link."
    met = f"This meets the objective, also with steps that are {_margin(plan)} slower."
    return f"{met} {_saving(plan.ours, plan.rival)} {pools}"


def on_the_cache(plan: Plan) -> str:
    if not plan.cures:
        return ""
    with_memory, wider, more = plan.cures
    if not with_memory:
        return "Prompts repeat in this traffic, but a cache in host memory would save no GPU."
    [build] = with_memory.shape.builds
    gib_per_gpu = bytes_in(build.engine["hostCache"]) / GIB / build.gpus

    def cost(candidate: Candidate | None) -> str:
        return f"{candidate.cost_per_hour:.2f} ({candidate})" if candidate else "over three times this plan"

    return (
        "The cache is what runs out, and host memory is the cheapest cure. With "
        f"{gib_per_gpu:.0f} GiB of it for each GPU, an hour would cost {cost(with_memory)}. "
        f"Wider replicas cost {cost(wider)}, and more of the narrowest {cost(more)}. If your hosts can spare "
        f"the memory, plan again with --host-cache {gib_per_gpu:.0f}."
    )


def on_autoscaling(plan: Plan) -> str:
    """The printed minimums carry the peak. This says what lower ones would do."""
    fixed, scaled = plan.ours, plan.autoscaled
    if scaled.cost_per_hour > 1.03 * fixed.cost_per_hour:
        return (
            "minReplicas carries the peak. The autoscaler starts with more headroom than that, and would "
            f"spend {scaled.cost_per_hour:.2f} an hour on this traffic. To pay less, lower maxReplicas."
        )
    if scaled.cost_per_hour >= 0.97 * fixed.cost_per_hour:
        return (
            "minReplicas carries the peak. To see what lower ones would save in quiet hours, give a day's "
            "traffic to `tailcut simulate --autoscale`."
        )
    return (
        f"minReplicas carries the peak. With minReplicas {', '.join(map(str, scaled.candidate.counts))} the "
        f"autoscaler would save {1 - scaled.cost_per_hour / fixed.cost_per_hour:.0%}, and "
        f"{'still meet' if scaled.meets else 'miss'} the objective."
    )


def on_deploying(plan: Plan) -> str:
    builds = plan.ours.candidate.shape.builds
    layout, context_tokens = builds[0].layout, min(build.context_tokens for build in builds)
    said = f"Add a pod.nodeSelector for your {layout.gpu.name.upper()} nodes."
    if Path(layout.model.name).exists():
        said += " The pods must have the model's folder at this same path."
    if context_tokens < layout.model.context_tokens:
        said += (
            f" This KV could not hold the model's whole context of {layout.model.context_tokens:,} tokens."
        )
    return said


def trust(logged: Build | None) -> str:
    """`logged` is the build that a request log was taken to be from."""
    if logged is None:
        return (
            "The timing is an estimate, not checked on a GPU of yours. Its median was within 10% of three "
            "runs on real GPUs, but of 687 others one in ten was over 20% slower: raise --margin to cover "
            "those. A request log from your own engines gives a plan their measured timing."
        )
    return (
        f"The timing was measured in this log, which is taken to be of {logged.layout}: the first --gpu, and "
        "--logged-gpus. It is carried over to other replicas by their estimates. Trust it for batches no "
        "fuller than the log's. The size of the KV cache is an estimate."
    )


def service(
    plan: Plan, objective: dict[str, str], engine_type: str, *, with_timing: bool
) -> dict[str, Any] | None:
    """None unless it meets the objective. Without its timing it names the GPU, and `simulate` works that out
    again."""
    if not plan.is_met:
        return None
    candidate = plan.ours.candidate
    sims = [
        candidate.simulated(build) if with_timing else {"gpu": build.layout.gpu.name}
        for build in candidate.shape.builds
    ]
    spec = candidate.spec(objective, sims)
    if engine_type == "sim":
        for engine in (spec["engine"], *(pool.get("engine", {}) for pool in spec["pools"])):
            _without_gpus(engine)
        spec["engine"] |= {"type": "sim", "slots": SLOTS}
    name = (
        re.sub(r"[^a-z0-9]+", "-", spec["model"].lower().rstrip("/").rpartition("/")[2])[:40].strip("-")
        or "model"
    )
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}


def _without_gpus(engine: dict[str, Any]) -> None:
    """Makes a real engine's settings those of a sim engine of the same width, which asks for no GPU."""
    for key in ("args", "image", "gpuResource"):
        engine.pop(key, None)
    if "gpus" in engine:
        engine["tensorParallel"] = engine.pop("gpus")
