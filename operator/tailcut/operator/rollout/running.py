"""What a spec's engines were really started with, which their Deployments tell."""

import itertools
import json
from collections.abc import Mapping

from tailcut.core.kube.resources import ENGINE_HASH, POOL_LABEL, Json, annotation, label
from tailcut.core.spec.engine import EngineSettings
from tailcut.core.spec.lineup import RevisionRoute, revision_name
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.service import Spec
from tailcut.operator.cluster.podstates import ready_replicas
from tailcut.operator.render.manifests import TEMPLATE

_SIZE_FLAGS = {"slots": "--max-num-seqs", "batch_tokens": "--max-num-batched-tokens"}


def _command(deployment: Json | None) -> list[str]:
    template = json.loads(annotation(deployment, TEMPLATE) or "{}") if deployment else {}
    engines = [each for each in template.get("spec", {}).get("containers", ()) if each["name"] == "engine"]
    return [word.replace("$$", "$") for engine in engines for word in engine.get("command", ())]


def as_running(spec: Spec, existing: Mapping[str, Json]) -> Spec:
    """The spec, with the slots and step size of the vLLM in each pool's Deployment.

    An upgrade restarts no engine, so a pool keeps an earlier release's defaults until its own spec changes.
    """
    running = spec.model_copy(deep=True)
    for pool in running.pools if spec.engine.type == "vllm" else ():
        after = dict(itertools.pairwise(_command(existing.get(pool.name))))
        sizes = {
            field: int(after[flag]) for field, flag in _SIZE_FLAGS.items() if after.get(flag, "").isdecimal()
        }
        if "slots" in sizes:
            sizes["slots"] *= spec.ranks_of(pool)
        pool.engine = (pool.engine or EngineSettings.model_validate({})).model_copy(update=sizes)
    return running


def _model(deployment: Json | None) -> str | None:
    match _command(deployment):
        case ["vllm", "serve", model, *_] | ["tailcut", "worker", _, model, *_]:
            return model
    return None


def adopted(spec: Spec, deployments: Mapping[str, Json]) -> RevisionRoute | None:
    """The revision that runs where there is no lineup to say, as after an upgrade from the first release."""
    by_pool = {label(each, POOL_LABEL): each for each in sorted(deployments.values(), key=ready_replicas)}
    by_pool = {pool.name: by_pool[pool.name] for pool in spec.pools if pool.name in by_pool}
    if not by_pool:
        return None
    running = as_running(spec, by_pool)
    running.model = _model(by_pool.get(spec.pools[-1].name)) or spec.model
    for pool in running.pools:
        pool.model = _model(by_pool.get(pool.name)) or pool.model
    return RevisionRoute(
        name=revision_name({pool: annotation(each, ENGINE_HASH) for pool, each in by_pool.items()}),
        config=RouterConfig.of(running),
        names=[running.model],
        groups={pool: each["metadata"]["name"] for pool, each in by_pool.items()},
    )
