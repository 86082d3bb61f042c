"""The pod template of routers, as a pure function of the spec."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tailcut.core.kube.resources import COMPONENT_LABEL, SERVICE_LABEL, Json
from tailcut.core.ports import (
    ADMIN_PORT,
    GENERATED_KEY_VARIABLE,
    GRPC_PORT,
    HTTP_PORT,
    LAST_SCRAPE_S,
    PEER_PORT,
    ROUTER_DRAIN_S,
    WORKER_KEY_VARIABLE,
)
from tailcut.core.spec.engine import PodSettings
from tailcut.core.spec.lineup import Member, digest
from tailcut.core.spec.router import RouterPods, Routing
from tailcut.core.spec.service import PredictorSettings, Spec
from tailcut.operator.render.installation import Installation
from tailcut.operator.render.names import WORKER_KEY_SECRET
from tailcut.operator.render.pods import (
    PRE_STOP_S,
    from_pod,
    pod_template,
    probe,
    security,
    variables,
    with_secret,
)

_ROUTER_RESOURCES = {"requests": {"cpu": "250m", "memory": "256Mi"}, "limits": {"cpu": "2", "memory": "2Gi"}}
"""A router may hold 1 GiB of bodies, and trains its predictor beside its one busy core. On a busy node it
gets only the CPU that it requests, which is enough for about 5,000 streamed tokens a second."""


@dataclass
class Mounts:
    """What a router is given beyond its keys and certificate. A volume is mounted at its name under
    /tailcut."""

    flags: list[str] = field(default_factory=list)
    volumes: list[Json] = field(default_factory=list)
    env: list[Json] = field(default_factory=list)

    def mount(self, name: str, source: Json, inside: str = "") -> str:
        """Mounts a volume, and returns the path of `inside` within it."""
        self.volumes.append({"name": name} | source)
        return f"/tailcut/{name}/{inside}"

    def predictor(self, name: str, predictor: PredictorSettings, *, is_written: bool) -> str:
        if predictor.config_map:  # optional: a missing model is a condition, and no outage
            return self.mount(name, {"configMap": {"name": predictor.config_map, "optional": True}})
        if predictor.claim:
            source = {"claimName": predictor.claim, "readOnly": not is_written}
            return self.mount(name, {"persistentVolumeClaim": source}, predictor.path or "")
        return ""

    def keys(self, secret: str) -> str:
        """Mounts API keys that are not named in the routers' own spec."""
        name = f"keys-{digest(secret)[:8]}"
        self.volumes = [each for each in self.volumes if each["name"] != name]
        return self.mount(name, {"secret": {"secretName": secret, "optional": True}}, "keys.yaml")

    def member(self, service: str, spec: Spec, key_secrets: Sequence[str]) -> Member:
        """Mounts what an endpoint's routers need for one service. Only its keys or its predictor change their
        pods."""
        key, predictor = spec.engine.api_key_secret, spec.predictor
        variable = f"TAILCUT_WORKER_KEY_{digest(key)[:8].upper()}" if key else ""
        self.env = with_secret(self.env, variable, key, "key", optional=True)
        volume = f"predictor-{digest([predictor.config_map, predictor.claim])[:8]}"
        self.volumes = [each for each in self.volumes if each["name"] != volume]
        return Member(
            service=service,
            key_variable=variable,
            keys=list(map(self.keys, key_secrets)),
            predictor=self.predictor(volume, predictor, is_written=False),
        )


def service_mounts(spec: Spec, key_secrets: Sequence[str] = ()) -> Mounts:
    predictor = spec.predictor
    mounts = Mounts(env=with_secret([], WORKER_KEY_VARIABLE, spec.engine.api_key_secret, "key"))
    if not spec.router.api_keys_secret:
        mounts.flags += [f"--api-keys={mounts.keys(secret)}" for secret in key_secrets]
    is_one_claim = bool(predictor.claim and predictor.claim == predictor.state_claim)
    if path := mounts.predictor("predictor", predictor, is_written=is_one_claim):
        mounts.flags.append(f"--predictor={path}")
    if is_one_claim:  # a pod cannot mount a claim twice
        mounts.flags.append("--state=/tailcut/predictor/")
    elif predictor.state_claim:
        path = mounts.mount("state", {"persistentVolumeClaim": {"claimName": predictor.state_claim}})
        mounts.flags.append(f"--state={path}")
    return mounts


def router_template(
    router: RouterPods,
    routing: Routing,
    given: Mounts,
    account: str,
    labels: dict[str, str],
    installation: Installation,
) -> Json:
    own = {"TAILCUT_NAMESPACE": "metadata.namespace", "TAILCUT_POD_IP": "status.podIP"}
    ports = {"http": HTTP_PORT, "grpc": GRPC_PORT, "admin": ADMIN_PORT, "peer": PEER_PORT}
    logging = ["--request-log=-"] * router.request_log + ["--log-features"] * router.log_features
    mounts = Mounts(given.flags + logging, list(given.volumes))
    for name, secret, inside in (
        ("api-keys", router.api_keys_secret, "keys.yaml"),
        ("tls", router.tls_secret, ""),
    ):
        if secret:
            mounts.flags.append(f"--{name}={mounts.mount(name, {'secret': {'secretName': secret}}, inside)}")
    flags, volumes = mounts.flags, mounts.volumes
    settings = routing.model_dump_json(by_alias=True, include=set(Routing.model_fields))
    env = variables(
        (router.env or {}) | {"TAILCUT_ROUTING": settings, "TAILCUT_SERVICE": labels[SERVICE_LABEL]}
    )
    env = [each for each in env if each["name"] not in {secret["name"] for secret in given.env}] + given.env
    # Every router is given it, since workers go on demanding it for a while after the keys are taken away.
    env = with_secret(env, GENERATED_KEY_VARIABLE, WORKER_KEY_SECRET, "key", optional=True)
    container = {
        "name": "router",
        "image": installation.image,
        "command": ["tailcut", "router-pod", *flags],
        "volumeMounts": [{"name": v["name"], "mountPath": f"/tailcut/{v['name']}"} for v in volumes] or None,
        "env": env + [from_pod(name, path) for name, path in own.items()],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "startupProbe": probe("admin", 1, 300),
        "readinessProbe": probe("admin", 2, 3, "/ready"),
        "livenessProbe": probe("admin", 10, 6),
        "resources": _ROUTER_RESOURCES,
    }
    spread = {
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {key: labels[key] for key in (SERVICE_LABEL, COMPONENT_LABEL)}},
    }
    given_pod = router.pod or PodSettings.model_validate({})
    pod = {
        "serviceAccountName": given_pod.service_account_name or account,
        "automountServiceAccountToken": True,
        "volumes": volumes or None,
        "securityContext": security(given_pod.run_as_user, installation, may_be_root=False),
        "terminationGracePeriodSeconds": PRE_STOP_S + ROUTER_DRAIN_S + LAST_SCRAPE_S + 10,
        "topologySpreadConstraints": [
            spread | {"topologyKey": key} for key in ("topology.kubernetes.io/zone", "kubernetes.io/hostname")
        ],
    }
    return pod_template(labels, container, pod, given_pod, installation)
