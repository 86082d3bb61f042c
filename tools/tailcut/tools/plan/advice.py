"""A plan in words, and as an InferenceService."""

import re
from typing import Any

from tailcut.core.spec.service import API_VERSION, KIND
from tailcut.core.stats import in_words
from tailcut.tools.plan.search import Plan, helps, pools_between
from tailcut.tools.plan.trial import Fleet
from tailcut.tools.simulator import hardware
from tailcut.workers.sim.profile import profile_of


def figures(fleet: Fleet) -> dict[str, Any]:
    return {
        "policy": fleet.spec.router.policy,
        "replicas": fleet.replicas,
        "cost_per_hour": round(fleet.cost_per_hour, 2),
        "objective_p95_s": fleet.p95_s,
        "worst_quarter_p95_s": round(fleet.worst_p95_s, 5),
        "meets_objective": bool(fleet.meets),
        "short_p99_s": fleet.tails[0],
        "p50_s": fleet.summary["all"]["total"]["p50"],
        "p99_s": fleet.tails[1],
    }


def pools_help(plan: Plan) -> bool:
    return len(plan.ours.counts) > 1 and helps(plan.ours, plan.shared)


def _why_none_meets(fleet: Fleet) -> str:
    measure, objective_s = fleet.spec.objective.goal()
    if failed := fleet.summary["failed"]:
        problem = f"{failed:,} requests are refused or never answered"
    elif fleet.worst_p95_s > objective_s:
        wait = in_words(fleet.summary["all"]["queue_wait"]["p95"])
        problem = (
            f"the {measure.replace('_', '-')} p95 reaches {in_words(fleet.worst_p95_s)}, over "
            f"{in_words(objective_s)}, with a queue-wait p95 of {wait}"
        )
    else:
        pace = fleet.spec.objective.time_per_output_token
        problem = f"a token takes {fleet.token_s * 1000:.1f} ms, over {pace}"
    return (
        f"No fleet meets the objective, so there is no spec. With {fleet.replicas} replicas {problem}, and "
        "more replicas do not mend that. It takes a faster GPU, a smaller model or a looser objective."
    )


def _saving(ours: Fleet, rival: Fleet) -> str:
    name = f"the best rival policy, {rival.spec.router.policy}"
    if not rival.meets:
        return f"No rival policy met the objective, with up to {rival.replicas} replicas or more."
    if ours.replicas == rival.replicas:
        gain = "but has the shorter tail" if helps(ours, rival) else "and its tail is not clearly shorter"
        return f"Tailcut saves no GPU against {name}, {gain}."
    saved = rival.cost_per_hour - ours.cost_per_hour
    share = f"{abs(saved) / rival.cost_per_hour:.0%}"
    compared = f"saves {share} against" if saved > 0 else f"costs {share} more than"
    sizes = f"{ours.replicas} replicas against {rival.replicas}"
    return f"Tailcut {compared} {name}: {sizes}, or {abs(saved):.2f} an hour."


def verdict(plan: Plan) -> str:
    if not plan.ours.meets:
        return _why_none_meets(plan.ours)
    if pools_help(plan):
        pools = "Pools help this traffic."
    elif len(plan.ours.counts) > 1:  # they did at the peak, but not over all of the traffic
        pools = "Pools will not help this traffic much."
    else:
        pools = "Pools will not help this traffic, so this has one."
    return f"This meets the objective. {_saving(plan.ours, plan.rival)} {pools}"


def on_autoscaling(plan: Plan) -> str:
    """The printed minimums carry the peak. This says what lower ones would do."""
    fixed, scaled = plan.ours, plan.autoscaled
    if scaled.cost_per_hour >= 0.97 * fixed.cost_per_hour:
        return "minReplicas carries the peak. Lower minimums would save nothing on this traffic."
    minimums = ", ".join(str(pool.min_replicas) for pool in scaled.spec.pools)
    return (
        f"minReplicas carries the peak. With minReplicas {minimums} the autoscaler would save "
        f"{1 - scaled.cost_per_hour / fixed.cost_per_hour:.0%}, and "
        f"{'still meet' if scaled.meets else 'miss'} the objective."
    )


def trust(plan: Plan, measured_on: str | None) -> str:
    """`measured_on` is the profile of the GPU that a request log was taken to be from."""
    if measured_on is None:
        said = hardware.trust_in(plan.gpu.profile, plan.ours.spec.model)
        return f"{said} A request log from your own engines gives a plan their measured timing."
    carried = "" if measured_on == plan.gpu.profile else f", and carried over to {plan.gpu.profile}"
    return (
        f"The timing was measured in this log, which is taken to be from {measured_on}, the first --gpu"
        f"{carried}. Trust it for batches no fuller than the log's. The size of the KV cache is an estimate."
    )


def service(plan: Plan) -> dict[str, Any] | None:
    """What runs the plan on real GPUs, and under `tailcut simulate`. None unless it meets the objective."""
    fleet, model = plan.ours, plan.ours.spec.model
    if not fleet.meets:
        return None
    profile, spec = profile_of(fleet.spec.engine), fleet.spec.model_dump(by_alias=True, exclude_none=True)
    engine: dict[str, Any] = {"type": "vllm", "gpus": profile.gpus, "batchTokens": profile.batch_tokens}
    if plan.gpu.profile.endswith("fp8") and "fp8" not in model.lower():
        engine["quantization"] = "fp8"
    written = {
        "model": model,
        "engine": engine | {"sim": spec["engine"]["sim"]},
        "objective": spec["objective"],
        "scaling": {"gpuPricePerHour": plan.gpu.price},
        "pools": pools_between(fleet, fleet.counts),
    }
    name = re.sub(r"[^a-z0-9]+", "-", model.lower().rpartition("/")[2])[:40].strip("-") or "model"
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": written}
