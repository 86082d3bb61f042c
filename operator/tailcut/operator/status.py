"""A service's status, as a pure function of what was observed and decided."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tailcut.core.kube.resources import Json
from tailcut.core.scaling.autoscaler import Count, Decision
from tailcut.core.spec.service import Spec
from tailcut.core.spec.status import Status
from tailcut.core.stats import PredictorStats, in_words

Verdict = tuple[bool, str, str]
"""Whether a condition holds, its reason and its message."""

_PULL = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_MEASURED = ("demand", "headroom", "margin", "gpuTime", "queueWaitP95", "predictor", "upToTokens")


@dataclass
class Observed:
    """What a reconciler has seen and decided."""

    counts: Mapping[str, Count] = field(default_factory=dict)
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    routers_ready: int = 0
    rolling: bool = False
    stuck: tuple[str, str] | None = None
    failure: tuple[str, str] | None = None
    """Why the children could not be written."""
    no_signal: str | None = "no router has been read yet"
    predictor: PredictorStats | None = None
    gpu_time: Mapping[str, float] | None = None


def pod_is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def _pod_problem(pod: Json) -> tuple[str, str] | None:
    status = pod.get("status", {})
    for condition in status.get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            message = condition.get("message", "").split(" no new claims")[0].split(" preemption:")[0]
            return "GPUShortage" if re.search(r"Insufficient \S+/", message) else "Unschedulable", message
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get(
            "terminated"
        )
        if waiting.get("reason") in _PULL:
            return "ImagePullFailed", f"cannot pull {container['image']}: {waiting.get('message', '')}"
        if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
            return "CannotStart", waiting.get("message", "")
        if ended and container["restartCount"] and not container["ready"]:
            said = ended.get("message", "").strip().rpartition("\n")[2]
            return "Crashing", f"exited with {ended['exitCode']} ({ended.get('reason')}): {said}"
    return None


def _refusal(deployment: Json) -> str | None:
    """Why its pods cannot be made, as when a quota is used up."""
    for condition in deployment.get("status", {}).get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return str(condition.get("message"))
    return None


def unplaced(deployment: Json, pods: Iterable[Json]) -> int:
    """How many of a pool's replicas have nowhere to run."""
    staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    conditions = [c for pod in staying for c in pod.get("status", {}).get("conditions", ())]
    refused = max(0, deployment["spec"]["replicas"] - len(staying)) if _refusal(deployment) else 0
    return refused + sum(condition.get("reason") == "Unschedulable" for condition in conditions)


def stuck(deployments: Iterable[Json], pods: Iterable[Json]) -> tuple[str, str] | None:
    """The reason and the message for the first pod that cannot be made, placed, pulled or kept running."""
    for deployment in deployments:
        if refusal := _refusal(deployment):
            return "PodsRefused", f"{deployment['metadata']['name']}: {refusal}"
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
        if "deletionTimestamp" not in pod["metadata"] and (problem := _pod_problem(pod)):
            return problem[0], f"pod {pod['metadata']['name']}: {problem[1]}"
    return None


def _ready(spec: Spec, seen: Observed, was_ready: bool) -> Verdict:
    if seen.failure:
        return False, *seen.failure
    ready = sum(count.ready for count in seen.counts.values())
    below_minimum = [p.name for p in spec.pools if seen.counts[p.name].ready < p.min_replicas]
    if not seen.routers_ready:
        return False, *(seen.stuck or ("Starting", "waiting for a router"))
    # At first every pool's minimum is awaited. After that, pools lend, and one replica is enough.
    if (ready and was_ready) or not (below_minimum or (seen.stuck and not ready)):
        rolling = "; a rollout is under way" * seen.rolling
        return (
            (True, "Serving", f"{ready} replicas serve{rolling}")
            if ready
            else (True, "Idle", "a request wakes a pool")
        )
    return False, *(seen.stuck or ("Starting", f"waiting for replicas of {', '.join(below_minimum)}"))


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


def conditions(verdicts: Mapping[str, Verdict], previous: Json, generation: int, now: str) -> list[Json]:
    before = {condition["type"]: condition for condition in previous.get("conditions", ())}
    return [
        {
            "type": kind,
            "status": str(holds),
            "reason": reason,
            "message": message[:1000],
            "observedGeneration": generation,
            "lastTransitionTime": before[kind]["lastTransitionTime"]
            if before.get(kind, {}).get("status") == str(holds)
            else now,
        }
        for kind, (holds, reason, message) in verdicts.items()
    ]


def _words(seconds: float | None) -> str | None:
    return None if seconds is None else in_words(seconds).replace(" ", "")


def status_of(spec: Spec, seen: Observed, previous: Json, endpoint: str, generation: int, now: str) -> Json:
    was_ready = any(c["type"] == "Ready" and c["status"] == "True" for c in previous.get("conditions", ()))
    verdicts: dict[str, Verdict] = {
        "Ready": _ready(spec, seen, was_ready),
        "WorkersHealthy": (False, *seen.stuck) if seen.stuck else (True, "Healthy", "no pod is stuck"),
        "ScalingActive": _scaling(spec, seen),
        "ObjectiveReachable": _reachable(seen),
    }
    if predictor := seen.predictor:
        in_use = True, "InUse", f"the {predictor.model} model is in use"
        verdicts["PredictorHealthy"] = (False, "BadFiles", predictor.problem) if predictor.problem else in_use
    gpus = sum(seen.counts[pool.name].replicas * spec.gpus_of(pool) for pool in spec.pools)
    price = spec.scaling.gpu_price_per_hour
    waits = [d.queue_wait_p95_s for d in seen.decisions.values() if d.queue_wait_p95_s is not None]
    status = {
        "observedGeneration": generation,
        "conditions": conditions(verdicts, previous, generation, now),
        "endpoint": endpoint,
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
        "costPerHour": None if price is None else f"{gpus * price:.2f}",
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
    """What is left changes only when something has happened."""
    pools = [{k: v for k, v in pool.items() if k not in _MEASURED} for pool in status.get("pools", ())]
    return {key: value for key, value in status.items() if key not in _MEASURED} | {"pools": pools}
