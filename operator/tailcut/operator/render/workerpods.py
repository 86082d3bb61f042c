"""The pod templates of workers, as pure functions of the spec."""

import copy
import math

from tailcut.core import handoff
from tailcut.core.kube.resources import ENGINE_HASH, REPLICA_LABEL, Json
from tailcut.core.ports import WORKER_PORT
from tailcut.core.spec import launch
from tailcut.core.spec.engine import Engine, PodSettings
from tailcut.core.spec.hostcache import bytes_in_each_pod
from tailcut.core.spec.nodes import ALONE, Node
from tailcut.core.spec.pool import Pool
from tailcut.core.spec.section import bytes_in
from tailcut.core.spec.service import GROUP, Spec
from tailcut.core.spec.weights import Weights
from tailcut.operator.render.installation import Installation
from tailcut.operator.render.pods import (
    PRE_STOP_S,
    from_pod,
    literal,
    merge,
    pod_template,
    probe,
    security,
    variables,
    with_secret,
)

TRIES_STEP = f"{GROUP}/tries-usual-step"
"""This annotation marks a pod whose step size is ours, and may turn out too small for its model."""
AWAITS_FOLLOWERS = {"name": f"{GROUP}/followers"}
"""This gate keeps a leader from being scheduled until the operator has made its followers."""
REPLICA, RANK, LEADER = "\0replica", "\0rank", "\0leader"
"""What a follower's template has in place of these values. No text of a user's can have a NUL in it."""

_VLLM_USER = 2000
"""The stock image has this user, but starts as root."""
_USUAL_VARIABLES = {
    "HOME": "/tmp",
    "USER": "engine",  # so that torch does not look for a name that the image may not have for this user
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HOME": "/cache/huggingface",
    "VLLM_CACHE_ROOT": "/cache/vllm",
    "TRITON_CACHE_DIR": "/cache/triton",
    "FLASHINFER_WORKSPACE_BASE": "/cache/flashinfer",
}
_SIM_RESOURCES = {"requests": {"cpu": "20m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
_S3_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
_OPTIONAL_S3_KEYS = "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL"
_CREDENTIALS = "/credentials"
_OUTLAST_THE_LEADER = f"""
import socket, sys, time
misses = 0
while misses < 2:
    time.sleep(1)
    try:
        socket.create_connection((sys.argv[1], {WORKER_PORT}), 2).close()
        misses = 0
    except ConnectionRefusedError:
        misses = 0
    except OSError:
        misses += 1
"""
"""An evicted follower runs on while its leader's pod is there, so that the replica's answers can end."""


def _command(spec: Spec, pool: Pool, installation: Installation, node: Node) -> list[str]:
    engine = spec.engine_of(pool)
    host = installation.own_family_host if engine.command else installation.any_host
    command = [literal(word) for word in launch.worker_command(spec, pool, host, WORKER_PORT, node)]
    if engine.command and engine.api_key_secret and (flag := launch.key_flag(command)):
        command += [flag, "$(VLLM_API_KEY)"]
    return [word.replace(LEADER, "$(POD_IP)") for word in command] if node.is_leader else command


def _variables(spec: Spec, pool: Pool) -> list[Json]:
    engine, settings, bucket_kind = spec.engine_of(pool), spec.pod_of(pool), spec.weights_of(pool).bucket_kind
    values = _USUAL_VARIABLES | launch.worker_env(spec, pool)
    if bucket_kind == "gs" and settings.credentials_secret:
        values = {"GOOGLE_APPLICATION_CREDENTIALS": f"{_CREDENTIALS}/key.json"} | values
    env = with_secret(variables(values), "HF_TOKEN", settings.token_secret, "token")
    env = with_secret(env, "VLLM_API_KEY", engine.api_key_secret, "key")
    for name in (*_S3_KEYS, *_OPTIONAL_S3_KEYS) if bucket_kind == "s3" else ():
        if name not in values:
            env = with_secret(
                env, name, settings.credentials_secret, name, optional=name in _OPTIONAL_S3_KEYS
            )
    addresses = [handoff.HOST_VARIABLE] if pool.role else []
    addresses += ["POD_IP", "VLLM_HOST_IP"] if spec.nodes_of(pool) > 1 else []
    return env + [from_pod(name, "status.podIP") for name in addresses if name not in values]


def _with_host_cache(template: Json, engine: Engine) -> Json:
    """The cache is a file in /dev/shm, which counts as the pod's memory. A sim engine only pretends.

    It is added to the finished template, since a user may set that memory in several ways.
    """
    if engine.type == "sim" or not (cache_bytes := bytes_in_each_pod(engine)):
        return template

    def grow(quantities: Json, name: str) -> None:
        if name in quantities:
            quantities[name] = f"{math.ceil((bytes_in(str(quantities[name])) + cache_bytes) / 2**20)}Mi"

    template = copy.deepcopy(template)
    pod = template["spec"]
    resources = next(each for each in pod["containers"] if each["name"] == "engine").setdefault(
        "resources", {}
    )
    if "memory" not in resources.get("limits", {}):
        resources.setdefault("requests", {}).setdefault("memory", "0")
    for quantities in resources.get("requests", {}), resources.get("limits", {}):
        grow(quantities, "memory")
    for volume in pod["volumes"]:
        if volume["name"] == "shm":
            grow(volume.get("emptyDir", {}), "sizeLimit")
    return template


def _storage(settings: PodSettings, weights: Weights) -> tuple[list[Json], list[Json]]:
    """The volumes, and their mounts."""
    cache = settings.cache_claim
    volumes: list[Json] = [
        {"name": "tmp", "emptyDir": {}},
        {"name": "cache"} | ({"persistentVolumeClaim": {"claimName": cache}} if cache else {"emptyDir": {}}),
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": settings.shm_size or "2Gi"}},
    ]
    paths = {"tmp": "/tmp", "cache": "/cache", "shm": "/dev/shm"}
    mounts: list[Json] = [{"name": name, "mountPath": path} for name, path in paths.items()]
    if weights.claim:
        name = "cache" if weights.claim == cache else "weights"  # a pod cannot name a claim twice
        mounts.append({"name": name, "mountPath": weights.mount_path, "readOnly": True})
        if name == "weights":
            volumes.append(
                {"name": name, "persistentVolumeClaim": {"claimName": weights.claim, "readOnly": True}}
            )
    if weights.bucket_kind == "gs" and settings.credentials_secret:
        # With a missing Secret the engine then fails and says why. Otherwise the pod would wait in silence.
        secret = {"secretName": settings.credentials_secret, "optional": True}
        volumes.append(
            {"name": "credentials", "secret": secret | {"items": [{"key": "key.json", "path": "key.json"}]}}
        )
        mounts.append({"name": "credentials", "mountPath": _CREDENTIALS, "readOnly": True})
    return volumes, mounts


def _gpus(spec: Spec, pool: Pool) -> tuple[Json, Json]:
    """What one pod's GPUs add to its container's resources, and to the pod."""
    engine, count = spec.engine_of(pool), spec.gpus_of(pool) // spec.nodes_of(pool)
    if not count:
        return {}, {}
    tolerated = {"key": engine.gpu_name, "operator": "Exists", "effect": "NoSchedule"}
    pod: Json = {"tolerations": [tolerated, *(spec.pod_of(pool).tolerations or ())]}
    if engine.gpu_claim_template:
        pod["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": engine.gpu_claim_template}]
        return {"claims": [{"name": "gpus"}]}, pod
    return {"limits": {engine.gpu_name: str(count)}}, pod


def _as_leader(spec: Spec, pool: Pool) -> tuple[Json, Json]:
    """What the pod that serves the API adds to its container, and to the pod."""
    container = {
        "ports": [{"name": "http", "containerPort": WORKER_PORT}],
        "startupProbe": probe("http", 2, launch.time_to_load_s(spec) // 2),
        "readinessProbe": probe("http", 2, 3),
        "livenessProbe": probe("http", 10, 6),
    }
    return container, {"schedulingGates": [AWAITS_FOLLOWERS]} if spec.nodes_of(pool) > 1 else {}


def _as_follower(settings: PodSettings, labels: dict[str, str]) -> tuple[Json, Json]:
    """As `_as_leader`. A follower has no port to probe."""
    hook = {"sleep": None, "exec": {"command": ["python3", "-c", _OUTLAST_THE_LEADER, LEADER]}}
    container = {"lifecycle": {"preStop": hook}}
    if not settings.topology_key:
        return container, {}
    leader = {"matchLabels": {REPLICA_LABEL: REPLICA, ENGINE_HASH: labels[ENGINE_HASH]}}
    kind = "requiredDuringSchedulingIgnoredDuringExecution"
    given = (settings.affinity or {}).get("podAffinity", {}).get(kind, [])
    near = [*given, {"labelSelector": leader, "topologyKey": settings.topology_key}]
    return container, {"affinity": {"podAffinity": {kind: near}}}


def _template(spec: Spec, pool: Pool, labels: dict[str, str], installation: Installation, node: Node) -> Json:
    engine = spec.engine_of(pool)
    settings = spec.pod_of(pool)
    images = {"vllm": installation.vllm_image, "torch": installation.torch_image, "sim": installation.image}
    volumes, mounts = _storage(settings, spec.weights_of(pool))
    gpu_resources, for_gpus = _gpus(spec, pool)
    in_container, in_pod = _as_leader(spec, pool) if node.is_leader else _as_follower(settings, labels)
    container: Json = {
        "name": "engine",
        "image": engine.image or images[engine.type],
        "command": _command(spec, pool, installation, node),
        "env": _variables(spec, pool),
        "volumeMounts": mounts,
        "resources": merge(_SIM_RESOURCES if engine.type == "sim" else {}, gpu_resources),
    }
    if engine.type in ("vllm", "custom"):  # they compile kernels in their own folders
        container["securityContext"] = {"readOnlyRootFilesystem": None}
    user = _VLLM_USER if settings.run_as_user is None and engine.type == "vllm" else settings.run_as_user
    pod: Json = {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": PRE_STOP_S + round(spec.drain_s_of(pool)) + 10,
        "volumes": volumes,
        "securityContext": security(user, installation, may_be_root=engine.type == "custom"),
    }
    template = pod_template(labels, container | in_container, pod | for_gpus | in_pod, settings, installation)
    template = _with_host_cache(template, engine)
    marks = {TRIES_STEP: "true"} if launch.tries_usual_step(spec, pool) else {}
    return dict(merge(template, {"metadata": {"annotations": marks}})) if marks else template


def worker_template(spec: Spec, pool: Pool, labels: dict[str, str], installation: Installation) -> Json:
    """Of a replica's only pod, or of its leader."""
    nodes = spec.nodes_of(pool)
    return _template(spec, pool, labels, installation, Node(nodes, "0", LEADER) if nodes > 1 else ALONE)


def follower_template(spec: Spec, pool: Pool, labels: dict[str, str], installation: Installation) -> Json:
    """`labels` are the leader's. Without the engine's hash among its own, no Service routes to a follower."""
    template = _template(spec, pool, labels, installation, Node(spec.nodes_of(pool), RANK, LEADER))
    moved = {"labels": {ENGINE_HASH: None}, "annotations": {ENGINE_HASH: labels[ENGINE_HASH]}}
    # A user's template may have given them, for the leader.
    unprobed = {"name": "engine"} | dict.fromkeys(
        ["ports", "startupProbe", "readinessProbe", "livenessProbe"]
    )
    return dict(merge(template, {"metadata": moved, "spec": {"containers": [unprobed]}}))


def without_step(template: Json) -> Json:
    """The same pod, with the step size left to vLLM."""
    engine = next(each for each in template["spec"]["containers"] if each["name"] == "engine")
    changed = {"name": "engine", "command": launch.without_step(engine["command"])}
    return dict(
        merge(template, {"metadata": {"annotations": {TRIES_STEP: None}}, "spec": {"containers": [changed]}})
    )
