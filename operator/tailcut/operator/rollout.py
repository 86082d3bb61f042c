"""Which template each pool's Deployment has now. Pools change one at a time, while the others lend."""

import itertools
import json
from collections.abc import Mapping

from tailcut.core.kube.resources import Json
from tailcut.core.spec.engine import EngineSettings
from tailcut.core.spec.service import GROUP, Spec
from tailcut.operator.manifests import ENGINE_HASH, TEMPLATE, Child

READY_BEFORE = f"{GROUP}/ready-before-rollout"
_SIZE_FLAGS = {"slots": "--max-num-seqs", "batch_tokens": "--max-num-batched-tokens"}


def _note(deployment: Json, key: str) -> str | None:
    notes: dict[str, str] = deployment["metadata"].get("annotations", {})
    return notes.get(key)


def ready_replicas(deployment: Json | None) -> int:
    return int((deployment or {}).get("status", {}).get("readyReplicas", 0))


def is_rolling(deployment: Json) -> bool:
    """Until the old pods are gone and as many serve as before. A pod that never had a GPU is not awaited."""
    if (before := _note(deployment, READY_BEFORE)) is None:
        return False
    status = deployment.get("status", {})
    return bool(
        status.get("observedGeneration", 0) < deployment["metadata"]["generation"]
        or status.get("updatedReplicas", 0) < status.get("replicas", 0)
        or status.get("availableReplicas", 0) < min(int(before), deployment["spec"]["replicas"])
    )


def as_running(spec: Spec, existing: Mapping[str, Json]) -> Spec:
    """The spec, with the slots and step size that each pool's vLLM was really started with.

    An upgrade restarts no engine, so a pool keeps an earlier release's defaults until its own spec changes
    and its turn to roll has come.
    """
    running = spec.model_copy(deep=True)
    for pool in running.pools if spec.engine.type == "vllm" else ():
        if pool.name in existing and (template := _note(existing[pool.name], TEMPLATE)):
            [engine] = [c for c in json.loads(template)["spec"]["containers"] if c["name"] == "engine"]
            after = dict(itertools.pairwise(engine.get("command", ())))
            sizes = {
                field: int(after[flag])
                for field, flag in _SIZE_FLAGS.items()
                if getattr(spec.engine_of(pool), field) is None and after.get(flag, "").isdecimal()
            }
            pool.engine = (pool.engine or EngineSettings.model_validate({})).model_copy(update=sizes)
    return running


def staged(
    wanted: Mapping[str, Child], existing: Mapping[str, Json], replicas: Mapping[str, int]
) -> dict[str, Child]:
    """By pool. One keeps its last template until its spec has changed and its turn has come."""
    stale = [
        p for p, have in existing.items() if _note(have, ENGINE_HASH) != _note(wanted[p].body, ENGINE_HASH)
    ]
    rolling = [pool for pool, have in existing.items() if is_rolling(have)]
    serving = [pool for pool in stale if ready_replicas(existing[pool])]
    # A pool that is stuck in a rollout may take the fix, and one that serves nothing has nothing to lose.
    turn = {pool for pool in stale if pool in rolling or pool not in serving} | set(
        () if rolling else serving[-1:]
    )
    result = {}
    for pool, child in wanted.items():
        notes: dict[str, str | None] = dict(child.body["metadata"]["annotations"])
        if have := existing.get(pool):
            before = _note(have, READY_BEFORE) if pool in rolling else None
            if pool in turn:
                before = before or (str(ready_replicas(have)) if pool in serving else None)
            elif _note(have, TEMPLATE):
                notes = {key: _note(have, key) for key in (ENGINE_HASH, TEMPLATE)}
            notes[READY_BEFORE] = before
        spec = child.body["spec"] | {"template": json.loads(str(notes[TEMPLATE])), "replicas": replicas[pool]}
        metadata = child.body["metadata"] | {"annotations": {k: v for k, v in notes.items() if v is not None}}
        result[pool] = Child(child.resource, child.body | {"metadata": metadata, "spec": spec})
    return result
