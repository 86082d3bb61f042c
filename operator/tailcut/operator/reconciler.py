"""One InferenceService's loop: read the routers, decide the counts, write the children, report."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.core.kube import resources
from tailcut.core.kube.client import Kube, KubeError
from tailcut.core.kube.resources import COMPONENT_LABEL, POOL_LABEL, Json
from tailcut.core.ports import WORKER_PORT, url_of
from tailcut.core.scaling.autoscaler import Autoscaler, Count
from tailcut.core.spec.service import API_VERSION, KIND, Spec
from tailcut.core.spec.status import Status
from tailcut.operator import manifests, names, rollout, status
from tailcut.operator.cache import Cache
from tailcut.operator.gputime import GpuTime
from tailcut.operator.installation import Installation
from tailcut.operator.restarts import Restarts
from tailcut.operator.signals import Signals
from tailcut.operator.writer import NameTakenError, OwnerGoneError, Writer

SCALE_EVERY_S = 2.0
MEASUREMENTS_EVERY_S = 15.0
"""The least time between status writes that only carry new measurements."""
_SETTLE_S = 0.25
_RETRY_S = 5.0
_HUNG_GRACE_S = 10
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"

log = logging.getLogger(__name__)


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Reconciler:
    """Acts whenever its service or a child changes, and every two seconds."""

    def __init__(self, kube: Kube, cache: Cache, installation: Installation, body: Json) -> None:
        self._kube, self._cache, self._installation = kube, cache, installation
        self.owner = manifests.Owner(*(body["metadata"][key] for key in ("namespace", "name", "uid")))
        self.key = self.owner.namespace, names.client_service(self.owner.name)
        self._writer = Writer(kube, cache, self.owner)
        self._signals = Signals()
        self._gpu_time = GpuTime()
        self._restarts = Restarts()
        self._seen = status.Observed()
        self._status: Json = body.get("status") or {}
        self._status_at = self._scaled_at = -MEASUREMENTS_EVERY_S
        self._scaler: Autoscaler | None = None
        self._generation = self._rendered = 0
        self._templates: dict[str, str] = {}
        """The pools' pod templates when the children were last rendered."""
        self._woken = asyncio.Event()
        self._changed = True
        self.update(body)

    def update(self, body: Json) -> None:
        if body["metadata"]["generation"] > self._generation:
            self._generation, self._raw_spec = body["metadata"]["generation"], body["spec"]
            self.wake()

    def wake(self) -> None:
        self._changed = True
        self._woken.set()

    async def run(self) -> None:
        await self._cache.synced.wait()
        while True:
            self._woken.clear()
            pause_s = _SETTLE_S
            try:
                await self._reconcile()
            except OwnerGoneError:
                return
            except KubeError as error:
                self._changed = True
                if error.status != 409:  # a conflict only means that the cache was behind
                    log.warning("%s/%s: %s", *self.key, error)
                    pause_s = _RETRY_S
            except Exception:
                log.exception("%s/%s: reconciling failed", *self.key)
                self._changed, pause_s = True, _RETRY_S
            await asyncio.sleep(_RETRY_S if self._seen.failure else pause_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SCALE_EVERY_S - _SETTLE_S):
                    await self._woken.wait()

    def _render(self) -> Autoscaler:
        have = self._cache.of(resources.DEPLOYMENTS, self.key).values()
        by_pool = {each["metadata"]["labels"].get(POOL_LABEL): each for each in have}
        templates = {
            pool: each["metadata"].get("annotations", {}).get(manifests.TEMPLATE)
            for pool, each in by_pool.items()
        }
        if self._scaler is None or self._rendered != self._generation or templates != self._templates:
            spec = parse_spec(self._raw_spec)
            running = rollout.as_running(spec, by_pool)
            self._children = manifests.children(self.owner, spec, self._installation, running)
            self._spec: Spec = running
            self._scaler = self._scaler or Autoscaler(self._spec)
            self._scaler.configure(self._spec)
            if self._rendered != self._generation:
                self._scaled_at = -SCALE_EVERY_S
            self._rendered = self._generation
            self._templates = templates
        return self._scaler

    def _deployments(self) -> dict[str, Json]:
        """By pool."""
        have = self._cache.of(resources.DEPLOYMENTS, self.key)
        return {child.pool: have[child.name] for child in self._children if child.pool and child.name in have}

    def _pods(self, label: str, value: str) -> list[Json]:
        pods = self._cache.of(resources.PODS, self.key).values()
        return [pod for pod in pods if pod["metadata"]["labels"].get(label) == value]

    def _counts(self) -> dict[str, Count]:
        have = self._deployments()
        counts = {}
        for pool in self._spec.pools:
            if (deployment := have.get(pool.name)) is None:
                counts[pool.name] = Count(pool.min_replicas, 0)
                continue
            replicas = deployment["spec"]["replicas"]
            ready = min(replicas, rollout.ready_replicas(deployment))
            unplaced = status.unplaced(deployment, self._pods(POOL_LABEL, pool.name))
            counts[pool.name] = Count(replicas, ready, min(replicas - ready, unplaced))
        return counts

    async def _reconcile(self) -> None:
        try:
            scaler = self._render()
        except InputError as error:
            verdict = {"Ready": (False, "InvalidSpec", str(error))}
            conditions = status.conditions(verdict, self._status, self._generation, _timestamp())
            await self._report(
                self._status | {"observedGeneration": self._generation, "conditions": conditions}
            )
            return
        seen = self._seen
        if time.monotonic() - self._scaled_at >= SCALE_EVERY_S - _SETTLE_S:
            await self._scale(scaler)
        if self._changed or seen.failure:
            self._changed = False
            await self._write_children()
        deployments = self._cache.of(resources.DEPLOYMENTS, self.key)
        seen.counts = self._counts()
        seen.routers_ready = rollout.ready_replicas(deployments.get(names.child(self.owner.name, "router")))
        seen.rolling = any(map(rollout.is_rolling, deployments.values()))
        seen.stuck = status.stuck(deployments.values(), self._cache.of(resources.PODS, self.key).values())
        if url := self._signals.shunned:
            hung = "NotAnswering", f"the worker at {url} is ready, but does not generate, so it is restarted"
            seen.stuck = seen.stuck or hung
            if not seen.rolling:  # routers also refuse a pod for having the model of before
                await self._restart(url)
        seen.predictor = self._signals.predictor
        endpoint = f"{self.key[1]}.{self.owner.namespace}.svc"
        await self._report(
            status.status_of(self._spec, seen, self._status, endpoint, self._rendered, _timestamp())
        )

    async def _scale(self, scaler: Autoscaler) -> None:
        seen, have = self._seen, self._deployments()
        windows, seen.no_signal = await self._signals.read(self._pods(COMPONENT_LABEL, "router"))
        counts = self._counts()
        for pool in self._status.get("pools", ()):
            if (name := pool["name"]) in counts:
                replicas = counts[name].replicas if name in have else pool["replicas"]
                scaler.resume(name, replicas, pool.get("margin"), pool.get("startupSeconds"))
                seen.reasons.setdefault(name, pool.get("reason"))
        self._scaled_at = time.monotonic()
        if windows:
            gpus = {pool.name: self._spec.gpus_of(pool) for pool in self._spec.pools}
            self._gpu_time.add(self._scaled_at, windows, gpus)
            seen.gpu_time = self._gpu_time.shares()
        seen.decisions = scaler.decide(self._scaled_at, counts, windows)
        for name, decision in seen.decisions.items():
            if decision.reason:
                seen.reasons[name], self._changed = decision.reason, True
                reason = "Scaled" if self._spec.scaling.mode == "auto" else "Recommended"
                await self._announce("Normal", reason, decision.reason)

    async def _write_children(self) -> None:
        counts, have = self._counts(), self._deployments()
        acts = self._spec.scaling.mode == "auto"
        replicas = {p: d.replicas if acts else counts[p].replicas for p, d in self._seen.decisions.items()}
        for pool, count in counts.items():
            if replicas[pool] < count.replicas:
                await self._mark_emptiest(pool, count.replicas - replicas[pool])
        pools = rollout.staged({child.pool: child for child in self._children if child.pool}, have, replicas)
        try:
            await self._writer.sync([pools[child.pool] if child.pool else child for child in self._children])
            self._seen.failure = None
        except NameTakenError as error:
            self._seen.failure = "NameTaken", str(error)
        except KubeError as error:
            if error.status not in (400, 403, 422):
                raise
            self._seen.failure = "ChildRefused", str(error)

    async def _mark_emptiest(self, pool: str, leaving: int) -> None:
        """Kubernetes removes pods that are not ready first, and then those with the lowest cost."""
        pods = [pod for pod in self._pods(POOL_LABEL, pool) if "deletionTimestamp" not in pod["metadata"]]
        ready = [pod for pod in pods if status.pod_is_ready(pod)]
        if leaving <= len(pods) - len(ready) or leaving >= len(pods):
            return
        for pod in ready:
            cost = str(self._signals.in_flight[url_of(pod["status"]["podIP"], WORKER_PORT)])
            if pod["metadata"].get("annotations", {}).get(_DELETION_COST, "0") != cost:
                path = resources.PODS.path(self.owner.namespace, pod["metadata"]["name"])
                with contextlib.suppress(KubeError):  # the pod may be gone, and any choice is still drained
                    await self._kube.call(
                        "PATCH", path, {"metadata": {"annotations": {_DELETION_COST: cost}}}
                    )

    async def _restart(self, url: str) -> None:
        """Its Deployment makes another pod. Nothing is left to drain, since routers have moved its
        requests."""
        for pod in self._pods(COMPONENT_LABEL, "worker"):
            metadata = pod["metadata"]
            is_it = status.pod_is_ready(pod) and url_of(pod["status"]["podIP"], WORKER_PORT) == url
            if is_it and "deletionTimestamp" not in metadata and self._restarts.is_due(time.monotonic()):
                self._restarts.made(time.monotonic())
                path = resources.PODS.path(self.owner.namespace, metadata["name"])
                await self._kube.call("DELETE", path, {"gracePeriodSeconds": _HUNG_GRACE_S})
                await self._announce("Warning", "Restarted", f"pod {metadata['name']} had stopped generating")

    async def _announce(self, kind: str, reason: str, message: str) -> None:
        owner, now = self.owner, _timestamp()
        log.info("%s/%s: %s", *self.key, message)
        event = {
            "metadata": {"generateName": f"{self.key[1]}."},
            "involvedObject": {"apiVersion": API_VERSION, "kind": KIND} | vars(owner),
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": "tailcut"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._kube.call("POST", resources.EVENTS.path(owner.namespace), event)
        except KubeError as error:
            log.warning("%s/%s: cannot record an Event: %s", *self.key, error)

    async def _report(self, new: Json) -> None:
        quiet = status.without_measurements(new) == status.without_measurements(self._status)
        if new == self._status or (quiet and time.monotonic() - self._status_at < MEASUREMENTS_EVERY_S):
            return
        path = resources.INFERENCE_SERVICES.path(self.owner.namespace, self.owner.name) + "/status"
        cleared = dict.fromkeys(field.alias for field in Status.model_fields.values())
        try:
            await self._kube.call("PATCH", path, {"status": cleared | new})
        except KubeError as error:
            raise OwnerGoneError if error.status == 404 else error from None
        self._status, self._status_at = new, time.monotonic()
