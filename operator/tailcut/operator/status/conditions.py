"""Kubernetes' conditions, from what holds and why."""

from collections.abc import Mapping

from tailcut.core.kube.resources import Json

Verdict = tuple[bool, str, str]
"""Whether a condition holds, its reason and its message."""


def holds(status: Json, kind: str) -> bool:
    return any(each["type"] == kind and each["status"] == "True" for each in status.get("conditions", ()))


def _with_kstatus(verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
    """Flux, Helm and kpt read two conditions that are there only while they hold."""
    is_running, reason, message = verdicts["Progressing"]
    kind = "Reconciling" if is_running else "Stalled" if reason == "Failed" else None
    return {**verdicts, kind: (True, reason, message)} if kind else dict(verdicts)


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
        for kind, (holds, reason, message) in _with_kstatus(verdicts).items()
    ]
