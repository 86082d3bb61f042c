"""Pod templates of workers and routers, as pure functions of the spec."""

from dataclasses import dataclass
from typing import Any

from tailcut.core.launch import worker_command
from tailcut.core.ports import ADMIN_PORT, GRPC_PORT, HTTP_PORT, ROUTER_DRAIN_S, WORKER_PORT
from tailcut.core.resources import COMPONENT_LABEL, SERVICE_LABEL, Json
from tailcut.core.routing import RouterConfig
from tailcut.core.spec import PodSettings, Pool, Spec

PRE_STOP_S = 5
"""Time for every router, and every node's proxy, to learn that a pod is leaving."""
_USER = 65532
_LOAD_WITHIN_S = 3600


@dataclass(frozen=True)
class Images:
    tailcut: str
    torch: str
    vllm: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()


def merge(base: Any, patch: Any) -> Any:
    """As kubectl patches: maps merge, null deletes, named list items merge, and the rest is replaced."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: merge(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and patch:
        key = "mountPath" if isinstance(patch[0], dict) and "mountPath" in patch[0] else "name"
        if all(isinstance(item, dict) and isinstance(item.get(key), str) for item in base + patch):
            return list(
                merge({item[key]: item for item in base}, {item[key]: item for item in patch}).values()
            )
    return patch


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and variables."""
    return text.replace("$", "$$")


def _env(values: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": _literal(value)} for name, value in sorted(values.items())]


def _probe(port: str, period_s: int, failures: int) -> Json:
    check = {"httpGet": {"path": "/health", "port": port}}
    return check | {"periodSeconds": period_s, "timeoutSeconds": 5, "failureThreshold": failures}


def _template(
    labels: dict[str, str], container: Json, pod: Json, settings: PodSettings, images: Images
) -> Json:
    common = {
        "imagePullPolicy": images.pull_policy,
        "lifecycle": {"preStop": {"sleep": {"seconds": PRE_STOP_S}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "resources": {"requests": {}},
    }
    requests = {"cpu": settings.cpu, "memory": settings.memory}
    container = merge(
        merge(common, container), {"resources": {"requests": {k: v for k, v in requests.items() if v}}}
    )
    secrets = dict.fromkeys([*images.pull_secrets, *(settings.image_pull_secrets or ())])
    base = {
        "containers": [container],
        # Or a Service named vllm would set VLLM_PORT, which stops vLLM.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": settings.node_selector,
        "tolerations": settings.tolerations,
        "affinity": settings.affinity,
        "imagePullSecrets": [{"name": name} for name in secrets] or None,
    }
    template = merge({"metadata": {"labels": labels}, "spec": merge(base, pod)}, settings.template or {})
    return dict(merge(template, {"metadata": {"labels": labels}}))


def worker_template(spec: Spec, pool: Pool, labels: dict[str, str], images: Images) -> Json:
    engine, settings, gpus = spec.engine_of(pool), spec.pod_of(pool), spec.gpus_of(pool)
    env = _env(
        {"HOME": "/tmp", "HF_HOME": "/cache/huggingface", "VLLM_NO_USAGE_STATS": "1"} | (engine.env or {})
    )
    if settings.token_secret:
        token = {"secretKeyRef": {"name": settings.token_secret, "key": "token"}}
        env = [
            *(item for item in env if item["name"] != "HF_TOKEN"),
            {"name": "HF_TOKEN", "valueFrom": token},
        ]
    claim = settings.cache_claim
    volumes: dict[str, Json] = {
        "/tmp": {"name": "tmp", "emptyDir": {}},
        "/cache": {"name": "cache"}
        | ({"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}),
        "/dev/shm": {
            "name": "shm",
            "emptyDir": {"medium": "Memory", "sizeLimit": settings.shm_size or "2Gi"},
        },
    }
    container: Json = {
        "name": "engine",
        "image": engine.image
        or {"vllm": images.vllm, "torch": images.torch, "sim": images.tailcut}[engine.type],
        "command": [_literal(word) for word in worker_command(spec, pool, "0.0.0.0", WORKER_PORT)],
        "env": env,
        "ports": [{"name": "http", "containerPort": WORKER_PORT}],
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
        "startupProbe": _probe("http", 2, _LOAD_WITHIN_S // 2),
        "readinessProbe": _probe("http", 2, 3),
        "livenessProbe": _probe("http", 10, 6),
        "resources": {"limits": {"nvidia.com/gpu": str(gpus)}} if gpus else {},
    }
    pod: Json = {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": PRE_STOP_S + round(spec.drain_s_of(pool)) + 10,
        "volumes": list(volumes.values()),
        "securityContext": {"fsGroup": _USER, "fsGroupChangePolicy": "OnRootMismatch"},
    }
    if gpus:
        tolerated = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
        pod["tolerations"] = [tolerated, *(settings.tolerations or ())]
    if engine.type == "vllm":  # its stock image runs as root, and compiles kernels into its own folders
        container["securityContext"] = {"readOnlyRootFilesystem": None}
        pod["securityContext"] |= {"runAsNonRoot": None, "runAsUser": None}
    return _template(labels, container, pod, settings, images)


def router_template(spec: Spec, account: str, labels: dict[str, str], images: Images) -> Json:
    own = {"TAILCUT_NAMESPACE": "metadata.namespace", "TAILCUT_POD_IP": "status.podIP"}
    config = RouterConfig.of(spec).model_dump_json(by_alias=True)
    ports = {"http": HTTP_PORT, "grpc": GRPC_PORT, "admin": ADMIN_PORT}
    container = {
        "name": "router",
        "image": images.tailcut,
        "command": ["tailcut", "router-pod"],
        "env": _env({"TAILCUT_CONFIG": config, "TAILCUT_SERVICE": labels[SERVICE_LABEL]})
        + [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in own.items()],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "startupProbe": _probe("admin", 1, 300),
        "readinessProbe": _probe("http", 2, 3),
        "livenessProbe": _probe("admin", 10, 6),
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    }
    spread = {
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {key: labels[key] for key in (SERVICE_LABEL, COMPONENT_LABEL)}},
    }
    pod = {
        "serviceAccountName": account,
        "terminationGracePeriodSeconds": PRE_STOP_S + ROUTER_DRAIN_S + 10,
        "topologySpreadConstraints": [
            spread | {"topologyKey": key} for key in ("topology.kubernetes.io/zone", "kubernetes.io/hostname")
        ],
    }
    return _template(labels, container, pod, spec.router.pod or PodSettings(), images)
