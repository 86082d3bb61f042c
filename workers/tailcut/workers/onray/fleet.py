"""Deploys a service's pools as one Serve application, and sets their counts."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tailcut.core.errors import InputError, require_extra
from tailcut.core.ports import WORKER_KEY_VARIABLE
from tailcut.core.spec.pool import Pool
from tailcut.core.spec.service import Spec
from tailcut.workers.fleet import Members

_CALL_TIMEOUT_S = 10

log = logging.getLogger(__name__)


class RayFleet:
    """Workers as replicas of a Ray Serve application."""

    def __init__(self, spec: Spec, name: str, address: str) -> None:
        require_extra("ray", "ray", "fastapi")
        # Read when Ray is imported.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps its ports on loopback
        self._spec, self._name, self._address = spec, f"tailcut-{name}", address
        # Ray's calls block, and what it starts ends with the thread that started it.
        self._thread = ThreadPoolExecutor(1)
        self._directory: Any = None
        self._set: dict[str, int] = {}
        self._pools: dict[str, str] = {}
        self._problems: set[str] = set()

    def _deployment(self, pool: Pool) -> Any:
        from ray import serve

        from tailcut.workers.onray.actors import Replica, bundle_of, spans_nodes

        bundle, nodes = bundle_of(self._spec, pool), spans_nodes(self._spec, pool)
        return serve.deployment(
            Replica,
            name=pool.name,
            num_replicas=max(1, pool.min_replicas),  # Serve takes zero only as a later change
            ray_actor_options={"num_cpus": 1, "num_gpus": bundle.get("GPU", 0)},
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=self._spec.drain_s_of(pool) + 15,
            **({"placement_group_bundles": [bundle] * nodes} if nodes else {}),
        ).bind(self._spec, pool, self._directory, os.environ.get(WORKER_KEY_VARIABLE, ""))

    def _deploy(self) -> None:
        import ray
        from ray import serve

        from tailcut.workers.onray.actors import Directory, Pools

        # A local cluster is told of enough CPUs for every replica: they are a count here, and no limit.
        most = sum(
            pool.max_replicas * (self._spec.engine_of(pool).pipeline_parallel or 1)
            for pool in self._spec.pools
        )
        local = {"num_cpus": most, "include_dashboard": False, "object_store_memory": 100 << 20}
        try:
            ray.init(
                self._address,
                namespace="tailcut",
                logging_level="error",
                log_to_driver=False,
                **(local if self._address == "local" else {}),
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot join Ray at {self._address}: {error}") from None
        try:
            # It lives as long as we do, so its name is also a lock on the application's.
            self._directory = (
                ray.remote(Directory).options(name=self._name, num_cpus=0, max_restarts=-1).remote()
            )
        except ValueError:
            raise InputError(
                f"{self._name} already runs on this Ray cluster: give this one another metadata.name"
            ) from None
        if not any(
            actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True)
        ):
            serve.start(proxy_location="Disabled")
        head = serve.deployment(Pools, name="tailcut.pools", ray_actor_options={"num_cpus": 0}).bind(
            *map(self._deployment, self._spec.pools)
        )
        application = serve.RunTarget(head, self._name, route_prefix=None, external_scaler_enabled=True)
        serve.run_many([application], wait_for_applications_running=False)

    def _scale(self, replicas: Mapping[str, int]) -> Members:
        import ray
        from ray import serve
        from ray.serve._private.common import DeploymentID

        if self._directory is None:
            self._deploy()
        problems = set()
        try:
            # What the dashboard's scaling route calls. The dashboard may be off, or reachable from the head
            # only.
            controller = serve.context._get_global_client()._controller
            for pool, count in replicas.items():
                if self._set.get(pool) != count:
                    ray.get(
                        controller.update_deployment_replicas.remote(DeploymentID(pool, self._name), count),
                        timeout=_CALL_TIMEOUT_S,
                    )
                    self._set[pool] = count
            listed = ray.get(self._directory.pools.remote(), timeout=_CALL_TIMEOUT_S)
            self._pools = self._pools if listed is None else listed
            for pool, status in serve.status().applications[self._name].deployments.items():
                if status.status == "DEPLOY_FAILED":
                    problems.add(f"pool {pool}: {status.message}")
                elif "to be scheduled" in status.message and status.message not in self._problems:
                    log.warning("%s", status.message)
                    self._problems.add(status.message)
        except (ray.exceptions.RayError, KeyError) as error:
            log.warning("Ray did not answer, so the known workers stay: %s", error)
        crashes, self._problems = problems - self._problems, self._problems | problems
        return Members(self._pools, sorted(crashes), sum(replicas.values()))

    async def scale(self, replicas: Mapping[str, int], in_use: Mapping[str, int]) -> Members:
        return await asyncio.wrap_future(self._thread.submit(self._scale, dict(replicas)))

    def _close(self) -> None:
        import ray
        from ray import serve

        if self._directory is not None:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                serve.delete(self._name)
        ray.shutdown()

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
