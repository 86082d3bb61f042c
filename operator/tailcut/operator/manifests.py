"""Everything that an InferenceService becomes, as a pure function of it."""

import hashlib
import json
from dataclasses import dataclass

from tailcut.core.kube import resources
from tailcut.core.kube.resources import COMPONENT_LABEL, POOL_LABEL, SERVICE_LABEL, Json, Resource
from tailcut.core.ports import ADMIN_PORT, GRPC_PORT, HTTP_PORT, PEER_PORT, WORKER_PORT
from tailcut.core.spec.service import API_VERSION, GROUP, KIND, Pool, Spec
from tailcut.operator import names
from tailcut.operator.installation import Installation
from tailcut.operator.pods import router_template, worker_template

ENGINE_HASH = f"{GROUP}/engine-hash"
TEMPLATE = f"{GROUP}/template"
_WARM_UP_S = 5


@dataclass(frozen=True)
class Owner:
    """The InferenceService that children belong to."""

    namespace: str
    name: str
    uid: str


@dataclass(frozen=True)
class Child:
    """One object that a service should have."""

    resource: Resource
    body: Json

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def pool(self) -> str | None:
        """Set for a pool's Deployment, whose `replicas` the caller fills in."""
        labels: dict[str, str] = self.body["metadata"]["labels"]
        return labels.get(POOL_LABEL) if self.resource == resources.DEPLOYMENTS else None


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def engine_hash(spec: Spec, pool: Pool) -> str:
    """A pool's engines restart when this changes, so it must outlive an upgrade of the operator.

    A field that has its default is left out, and adding one to the spec therefore changes no hash. The
    exceptions below are in the hashes that running pools already carry.
    """
    engine, pod = (
        part.model_dump(by_alias=True, exclude_none=True, exclude_defaults=True)
        for part in (spec.engine_of(pool), spec.pod_of(pool))
    )
    engine.setdefault("type", "vllm")
    if "speculative" in engine:
        engine["speculative"] = {"method": "ngram", "tokens": 3} | engine["speculative"]
    return digest([spec.model_of(pool), engine, pod])


def _labels(owner: Owner, component: str, pool: str | None = None) -> dict[str, str]:
    labels = {SERVICE_LABEL: names.client_service(owner.name), COMPONENT_LABEL: component}
    return labels | ({POOL_LABEL: pool} if pool else {})


def _child(owner: Owner, resource: Resource, name: str, labels: dict[str, str], **fields: object) -> Child:
    reference = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "name": owner.name,
        "uid": owner.uid,
        "controller": True,
    }
    metadata = {
        "name": name,
        "namespace": owner.namespace,
        "labels": labels | {"app.kubernetes.io/managed-by": "tailcut"},
        "ownerReferences": [reference],
    }
    return Child(
        resource, {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata} | fields
    )


def _service(labels: dict[str, str], ports: dict[str, int], **more: object) -> Json:
    listed = [{"name": name, "port": port, "targetPort": name} for name, port in ports.items()]
    return {"selector": labels, "ports": listed, **more}


def _budget(labels: dict[str, str]) -> Json:
    return {
        "selector": {"matchLabels": labels},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }


def _deployment(labels: dict[str, str], template: Json, *, surge: int, **more: object) -> Json:
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge}}
    spec = {"selector": {"matchLabels": labels}, "template": template, "strategy": strategy}
    return spec | {"revisionHistoryLimit": 2, **more}


def _pool(owner: Owner, spec: Spec, pool: Pool, installation: Installation) -> list[Child]:
    name, labels = names.child(owner.name, pool.name), _labels(owner, "worker", pool.name)
    template = worker_template(spec, pool, labels, installation)
    # No surge: with no spare GPU, a pod that must start before another stops would wait for ever.
    rollout = _deployment(labels, template, surge=0, minReadySeconds=_WARM_UP_S, progressDeadlineSeconds=3600)
    deployment = _child(owner, resources.DEPLOYMENTS, name, labels, spec=rollout)
    deployment.body["metadata"]["annotations"] = {
        ENGINE_HASH: engine_hash(spec, pool),
        TEMPLATE: json.dumps(template, separators=(",", ":")),
    }
    return [
        deployment,
        _child(
            owner,
            resources.SERVICES,
            name,
            labels,
            spec=_service(labels, {"http": WORKER_PORT}, clusterIP="None"),
        ),
        _child(owner, resources.DISRUPTION_BUDGETS, name, labels, spec=_budget(labels)),
    ]


def _router(owner: Owner, spec: Spec, installation: Installation) -> list[Child]:
    name, labels = names.child(owner.name, "router"), _labels(owner, "router")
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": name, "namespace": owner.namespace}
    rollout = _deployment(
        labels, router_template(spec, name, labels, installation), surge=1, replicas=spec.router.replicas
    )
    clients = _service(labels, {"grpc": GRPC_PORT, "http": HTTP_PORT})
    clients["ports"][0]["appProtocol"] = "kubernetes.io/h2c"
    admin = _service(labels, {"admin": ADMIN_PORT}, clusterIP="None", publishNotReadyAddresses=True)
    return [
        _child(owner, resources.SERVICE_ACCOUNTS, name, labels),
        _child(owner, resources.ROLES, name, labels, rules=[rule]),
        _child(owner, resources.ROLE_BINDINGS, name, labels, roleRef=role, subjects=[account]),
        _child(
            owner,
            resources.SERVICES,
            names.client_service(owner.name),
            _labels(owner, "endpoint"),
            spec=clients,
        ),
        _child(owner, resources.SERVICES, name, labels, spec=admin),
        _child(owner, resources.DEPLOYMENTS, name, labels, spec=rollout),
        _child(owner, resources.DISRUPTION_BUDGETS, name, labels, spec=_budget(labels)),
    ]


def _fences(owner: Owner) -> list[Child]:
    routers, workers = _labels(owner, "router"), _labels(owner, "worker")

    def fence(part: str, labels: dict[str, str], *rules: Json) -> Child:
        spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"], "ingress": list(rules)}
        return _child(owner, resources.NETWORK_POLICIES, names.child(owner.name, part), labels, spec=spec)

    own = {"from": [{"podSelector": {"matchLabels": routers}}]}
    public = {"ports": [{"port": port} for port in (HTTP_PORT, GRPC_PORT, ADMIN_PORT)]}
    return [
        fence("workers", workers, own | {"ports": [{"port": WORKER_PORT}]}),
        fence("router", routers, own | {"ports": [{"port": PEER_PORT}]}, public),
    ]


def children(
    owner: Owner, spec: Spec, installation: Installation, running: Spec | None = None
) -> list[Child]:
    """`running` is what routers are told of the pools, where that differs from `spec`."""
    installation.check(spec)
    pools = [child for pool in spec.pools for child in _pool(owner, spec, pool, installation)]
    return (
        (_fences(owner) if spec.network_policy else [])
        + _router(owner, running or spec, installation)
        + pools
    )
