"""A service's status, as a pure function of what was observed and decided."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tailcut.core.kube.resources import Json
from tailcut.core.scaling.autoscaler import Decision
from tailcut.core.scaling.pools import Count
from tailcut.core.spec.service import Spec
from tailcut.core.spec.status import Status
from tailcut.core.stats import in_words, quantile_s
from tailcut.operator.cluster.podstates import Problem
from tailcut.operator.cluster.signals import Signals
from tailcut.operator.rollout.revisions import WILL_WAIT, Revisions
from tailcut.operator.rollout.steps import Group
from tailcut.operator.status.conditions import Verdict, conditions

_MEASURED = ("demand", "headroom", "margin", "gpuTime", "queueWaitP95", "predictor", "upToTokens", "tenants")
_MEASURED_OF_REVISIONS = ("requests", "errors", "firstTokenP95", "totalP95", "meanOutputTokens")
_MAY_PASS = ("GPUShortage", "Unschedulable", "PodsRefused")
"""Troubles that do not fail a start, since a node may be on its way or a quota be raised."""
_MOST_TENANTS = 50
"""A status must stay small. The metrics have every tenant."""


@dataclass
class Observed:
    """What a reconciler has seen and decided."""

    counts: Mapping[str, Count] = field(default_factory=dict)
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    has_budget_to_wake: bool = True
    """Whether its endpoints' budgets would give it a first replica."""
    routers_ready: int = 0
    are_routers_rolling: bool = False
    stuck: Problem | None = None
    ended: Problem | None = None
    """Why a node last ended a pod that is still listed."""
    invalid: str | None = None
    """Why the latest spec was refused."""
    refused: Problem | None = None
    """Why a child could not be written."""
    no_signal: str | None = "no router has been read yet"
    gpu_time: Mapping[str, float] | None = None
    keys: dict[str, Verdict] = field(default_factory=dict)
    """The conditions about API keys, where it has any."""


def _ready(revisions: Revisions, seen: Observed) -> Verdict:
    """Whether a request would be served. A smaller model cannot answer them all, so it does not count."""
    has_traffic = [group for group in seen.groups if group.side != "new" or revisions.lineup.share]
    serving = sum(group.serving for group in has_traffic if group.has_own_model)
    trouble = seen.refused or seen.stuck
    if not seen.routers_ready:
        return False, *(trouble or ("Starting", "waiting for a router"))
    if serving:
        return True, "Serving", f"{sum(group.serving for group in has_traffic)} replicas serve"
    spec = revisions.spec
    sleeps = not any(pool.min_replicas for pool in spec.pools if spec.model_of(pool) == spec.model)
    if sleeps and not trouble:
        gpus = min(spec.gpus_of(pool) for pool in spec.pools if spec.model_of(pool) == spec.model)
        if gpus > (spec.scaling.gpu_budget or gpus):
            return False, "Limited", f"a replica needs {gpus} GPUs, which is more than gpuBudget"
        if gpus and not seen.has_budget_to_wake:
            return (
                False,
                "Limited",
                "other services' minimums and first replicas fill the endpoint's gpuBudget",
            )
        return True, "Idle", "a request wakes a pool"
    return False, *(trouble or ("Starting", "requests wait for a replica"))


def _rolling(revisions: Revisions, seen: Observed, signals: Signals) -> Verdict:
    stable, wanted, share = revisions.stable, revisions.wanted, revisions.lineup.share
    serving = sum(group.serving for group in seen.groups if group.side == "new")
    facts = [f"revision {wanted.name} has {serving} new replicas and {share:.0%} of the traffic"]
    if not signals.reports:
        facts.append(f"it waits for the routers: {seen.no_signal}")
    elif revisions.state == "held":
        facts.append("set rollout.canaryPercent to 100 to promote it, or restore the spec to roll back")
    elif revisions.state == "will wait":
        facts.append(WILL_WAIT)
    elif revisions.state == "no room":
        facts.append("it waits for a GPU, since the stable revision has none to give up")
    if leaving := sum(group.leaving for group in seen.groups):
        facts.append(f"{leaving} replicas are leaving, and keep their GPUs until their answers end")
    if ending := [name for name in stable.names if name not in wanted.names]:
        facts.append(f"{', '.join(ending)} will end with the rollout, unless it is in servedNames")
    is_held = revisions.state == "held"
    return not is_held, "Held" if is_held else "Running", "; ".join(facts)


def _progressing(revisions: Revisions, seen: Observed, signals: Signals) -> Verdict:
    """Progressing is true while a start or a rollout runs. Its reason is Running, Held, Done or Failed."""
    progress = revisions.progress
    if seen.invalid:
        return False, "Failed", f"InvalidSpec: {seen.invalid}"
    if progress.failure or seen.refused:
        return False, "Failed", progress.failure or ": ".join(seen.refused or ())
    if revisions.is_rolling:
        return _rolling(revisions, seen, signals)
    if not (revisions.is_done and seen.routers_ready) or seen.are_routers_rolling:
        if seen.stuck and seen.stuck[0] not in _MAY_PASS:
            return False, "Failed", ": ".join(seen.stuck)
        return True, "Running", "waiting for the routers, and for each pool's replicas"
    own = sum(group.replicas for group in seen.groups if group.has_own_model)
    is_alone = own == 1 and not revisions.spec.existing_pods
    warning = "; with one replica, requests will wait during a rollout unless a GPU is spare" * is_alone
    return False, "Done", f"revision {revisions.stable.name} is stable{warning}"


def _healthy(seen: Observed) -> Verdict:
    if seen.stuck:
        return False, *seen.stuck
    replaced = f"; one was replaced after {': '.join(seen.ended)}" if seen.ended else ""
    return True, "Healthy", f"no pod is stuck{replaced}"


def _scaling(spec: Spec, seen: Observed) -> Verdict:
    if seen.no_signal:
        return False, "SignalMissing", f"replicas hold: {seen.no_signal}"
    if limits := [f"{name} is held by {d.limited_by}" for name, d in seen.decisions.items() if d.limited_by]:
        return True, "Limited", "; ".join(limits)
    if spec.scaling.mode == "recommend":
        return True, "RecommendOnly", "decisions are reported and not applied"
    return True, "Active", "replicas follow demand"


def _reachable(seen: Observed) -> Verdict:
    if reasons := sorted({d.unreachable for d in seen.decisions.values() if d.unreachable}):
        return False, "Unreachable", f"no number of replicas would meet the objective: {'; '.join(reasons)}"
    return True, "Reachable", "nothing shows that more replicas would not help"


def _words(seconds: float | None) -> str | None:
    return None if seconds is None else in_words(seconds).replace(" ", "")


def _revisions(revisions: Revisions, seen: Observed, signals: Signals) -> Iterator[Json]:
    share = revisions.lineup.share
    roles = ("stable", 1 - share), ("canary", share)
    for revision, (role, traffic) in zip(revisions.lineup.revisions, roles, strict=False):
        outcomes = signals.outcomes(revision.name)
        yield {
            "name": revision.name,
            "role": role,
            "model": revision.config.target.weights,
            "readyReplicas": sum(
                group.serving for group in seen.groups if group.name in revision.groups.values()
            ),
            "trafficPercent": round(100 * traffic),
            "requests": outcomes.answers + outcomes.errors,
            "errors": outcomes.errors,
            "firstTokenP95": _words(quantile_s(outcomes.first_token, 0.95)),
            "totalP95": _words(quantile_s(outcomes.total, 0.95)),
            "meanOutputTokens": round(outcomes.output_tokens / outcomes.answers)
            if outcomes.answers
            else None,
        }


def _adapters(revisions: Revisions, signals: Signals) -> Iterator[Json]:
    for name in revisions.wanted.adapters or ():
        seen = [signals.adapter(name, revision.name) for revision in revisions.lineup.revisions]
        problem = next((problem for _, problem in seen if problem), None)
        yield {"name": name, "readyReplicas": sum(count for count, _ in seen), "problem": problem}


def _tenants(signals: Signals) -> list[Json]:
    shares = signals.shares_on_time()
    worst = sorted(shares, key=shares.__getitem__)[:_MOST_TENANTS]
    return [{"name": name, "onTime": round(shares[name], 3)} for name in sorted(worst)]


def _adapters_loaded(adapters: list[Json], seen: Observed) -> Verdict:
    if failed := [f"{each['name']}: {each['problem']}" for each in adapters if each["problem"]]:
        return False, "LoadFailed", "; ".join(failed)
    serving = sum(group.serving for group in seen.groups if group.has_own_model)
    if loading := [each["name"] for each in adapters if each["readyReplicas"] < min(1, serving)]:
        return False, "Loading", f"no replica has {', '.join(loading)} yet"
    return True, "Loaded", "no adapter has failed to load"


def of_refused(seen: Observed, signals: Signals, previous: Json, generation: int, now: str) -> Json:
    """The status where no spec has been accepted since the operator started. What runs is left as it is."""
    is_serving = any(replica.serving for report in signals.reports for replica in report.replicas)
    verdicts = {
        "Ready": (True, "Serving", "an earlier spec serves")
        if is_serving
        else (False, "InvalidSpec", str(seen.invalid)),
        "Progressing": (False, "Failed", f"InvalidSpec: {seen.invalid}"),
    }
    return previous | {
        "observedGeneration": generation,
        "conditions": conditions(verdicts, previous, generation, now),
    }


def _cost_per_hour(spec: Spec, seen: Observed) -> str | None:
    """None unless every pool has a price. Replicas that wait for a node cost nothing yet."""
    prices = {pool.name: spec.gpu_price_of(pool) for pool in spec.pools}
    if None in prices.values():
        return None
    placed = ((group.pool, (group.replicas - group.unplaced) * group.gpus) for group in seen.groups)
    return (
        f"{sum(gpus * (prices.get(pool, spec.scaling.gpu_price_per_hour) or 0) for pool, gpus in placed):.2f}"
    )


def status_of(
    revisions: Revisions, seen: Observed, signals: Signals, previous: Json, generation: int, now: str
) -> Json:
    spec, adapters = revisions.spec, list(_adapters(revisions, signals))
    verdicts: dict[str, Verdict] = {
        "Ready": _ready(revisions, seen),
        "Progressing": _progressing(revisions, seen, signals),
        "WorkersHealthy": _healthy(seen),
        "ScalingActive": _scaling(spec, seen),
        "ObjectiveReachable": _reachable(seen),
    } | seen.keys
    if adapters:
        verdicts["AdaptersLoaded"] = _adapters_loaded(adapters, seen)
    if predictor := signals.predictor:
        in_use = True, "InUse", f"the {predictor.model} model is in use"
        verdicts["PredictorHealthy"] = (False, "BadFiles", predictor.problem) if predictor.problem else in_use
    gpus = sum(group.replicas * group.gpus for group in seen.groups)
    waits = [d.queue_wait_p95_s for d in seen.decisions.values() if d.queue_wait_p95_s is not None]
    status = {
        "observedGeneration": generation,
        "conditions": conditions(verdicts, previous, generation, now),
        "revision": revisions.stable.name,
        "revisions": list(_revisions(revisions, seen, signals)),
        "adapters": adapters or None,
        "tenants": _tenants(signals) or None,
        "replicas": " ".join(f"{name}={c.ready}/{c.replicas}" for name, c in seen.counts.items()),
        "queueWaitP95": _words(max(waits, default=None)),
        "gpus": gpus,
        "gpuTime": seen.gpu_time,
        "predictor": predictor
        and {
            "model": predictor.model,
            "tau": predictor.tau,
            "p90Coverage": predictor.p90_coverage,
            "rightPool": predictor.right_pool,
            "drift": predictor.drift,
        },
        "costPerHour": _cost_per_hour(spec, seen),
        "pools": [
            {
                "name": name,
                "upToTokens": predictor.bounds.get(name) if predictor else None,
                "replicas": seen.counts[name].replicas,
                "readyReplicas": seen.counts[name].ready,
                "recommendedReplicas": decision.replicas,
                "demand": None if decision.demand is None else round(decision.demand, 1),
                "headroom": round(decision.headroom, 2),
                "margin": round(decision.margin, 2),
                "queueWaitP95": _words(decision.queue_wait_p95_s),
                "startupSeconds": None if decision.startup_s is None else round(decision.startup_s),
                "reason": seen.reasons.get(name),
            }
            for name, decision in seen.decisions.items()
        ],
    }
    return Status.model_validate(status).model_dump(by_alias=True, exclude_none=True)


def without_measurements(status: Json) -> Json:
    """A status without its changing figures. What is left changes only when something has happened."""
    pools = [{k: v for k, v in pool.items() if k not in _MEASURED} for pool in status.get("pools", ())]
    revisions = [
        {k: v for k, v in each.items() if k not in _MEASURED_OF_REVISIONS}
        for each in status.get("revisions", ())
    ]
    return {k: v for k, v in status.items() if k not in _MEASURED} | {"pools": pools, "revisions": revisions}
