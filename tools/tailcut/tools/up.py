"""Whole services without Kubernetes: a router, fleets of workers, and the operator's own scaling policy."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from rich.console import Console

from tailcut.core.errors import InputError
from tailcut.core.files.spec import Manifest, load_manifest, with_changes
from tailcut.core.lifetime import background
from tailcut.core.ports import WORKER_KEY_VARIABLE
from tailcut.core.scaling.loop import ScalingLoop, share_budget
from tailcut.core.scaling.pools import Count
from tailcut.core.spec.lineup import Lineup, RevisionRoute
from tailcut.core.spec.pool import DEFAULT_POOLS
from tailcut.core.spec.router import RouterPods
from tailcut.core.spec.service import Spec
from tailcut.router.fleet.workers import Address
from tailcut.router.wiring.hosted import Hosted
from tailcut.router.wiring.router import Files, Router
from tailcut.router.wiring.serving import Ports, serving
from tailcut.workers.fleet import Fleet, Members
from tailcut.workers.local import Gpus, LocalFleet
from tailcut.workers.onray.fleet import RayFleet

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCALE_EVERY_S = 1.0

log = logging.getLogger(__name__)


def _local_services(path: Path | None) -> Manifest:
    """On a laptop the default engine is torch; on Kubernetes it is vllm."""
    if path is None:
        pools = [pool.model_copy(update={"min_replicas": 1, "max_replicas": 2}) for pool in DEFAULT_POOLS]
        manifest = Manifest({"default": Spec.model_validate({"model": DEFAULT_MODEL, "pools": pools})}, None)
    else:
        manifest = load_manifest(path)
    owners: dict[str, str] = {}
    for name, spec in manifest.services.items():
        if spec.existing_pods:
            raise InputError(f"{name} has existingPods, which only Kubernetes has: use `tailcut route`")
        if "type" not in spec.engine.model_fields_set:
            manifest.services[name] = with_changes(spec, {"engine": {"type": "torch"}})
        for called in (*spec.names, *(adapter.name for adapter in spec.adapters or ())):
            if owners.setdefault(called, name) != name:
                raise InputError(f"{owners[called]} and {name} both serve {called!r}: change a servedNames")
    return manifest


def _check_secrets(routers: list[RouterPods], files: Files) -> None:
    for router in routers:
        for secret, given, flag in (
            (router.api_keys_secret, files.keys, "--api-keys"),
            (router.tls_secret, files.tls, "--tls"),
        ):
            if secret and not given:
                raise InputError(
                    f"the spec names the Secret {secret}, which only Kubernetes has: give {flag}"
                )


def _download(model: str) -> None:
    """Once and with progress bars, rather than silently in every worker."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"])
    except Exception as error:  # the hub's client has many kinds, and each is the user's to fix
        raise InputError(f"cannot download {model}: {str(error).strip().splitlines()[0]}") from None


class _Service:
    """Scales the workers of one service."""

    def __init__(self, spec: Spec, fleet: Fleet, hosted: Hosted) -> None:
        self._spec = spec
        self._fleet = fleet
        self._hosted = hosted
        [self._parts] = hosted.parts.values()
        self.scaling = ScalingLoop(spec)
        self._sizes = {pool.name: pool.min_replicas for pool in spec.pools}
        self._without_gpus: Mapping[str, int] = {}

    @property
    def ready(self) -> int:
        """Workers that serve, and have been given their adapters."""
        replicas, adapters = self._parts.overview.stats().replicas, len(self._spec.adapters or ())
        smaller = {pool.name for pool in self._spec.pools if not self._spec.takes_adapters(pool)}
        return sum(r.serving and (r.pool in smaller or len(r.adapters) == adapters) for r in replicas)

    @property
    def held_gpus(self) -> int:
        return sum(self._sizes[pool.name] * self._spec.gpus_of(pool) for pool in self._spec.pools)

    async def step(self) -> Members:
        stats = self._parts.overview.stats()
        serving = Counter(replica.pool for replica in stats.replicas if replica.serving)
        counts = {
            pool: Count(size, min(size, serving[pool]), self._without_gpus.get(pool, 0))
            for pool, size in self._sizes.items()
        }
        latest = self.scaling.step(time.monotonic(), counts, [stats])
        self._sizes = latest.sizes
        service = self._hosted.service.name and f"{self._hosted.service.name}: "
        for warning in latest.warnings:
            log.warning("%s%s", service, warning)
        for reason in filter(None, (decision.reason for decision in latest.decisions.values())):
            log.info("%s%s%s", "recommended: " * (self._spec.scaling.mode != "auto"), service, reason)
        members = await self._fleet.scale(
            self._sizes, {r.url: r.worth_keeping for r in stats.replicas if r.serving}
        )
        self._without_gpus = members.without_gpus
        self._hosted.set_workers(
            Address(url, pool, may_be_loading=True) for url, pool in members.pools.items()
        )
        return members


async def _step(services: list[_Service], gpu_budget: int | None) -> list[Members]:
    if gpu_budget:
        share_budget(gpu_budget, {each.scaling: each.held_gpus for each in services})
    return [await each.step() for each in services]


async def _keep_scaling(services: list[_Service], gpu_budget: int | None) -> None:
    while True:
        await asyncio.sleep(_SCALE_EVERY_S)
        for members in await _step(services, gpu_budget):
            for crash in members.crashes:
                log.error("%s", crash)


async def _load(services: list[_Service], gpu_budget: int | None, console: Console) -> None:
    with console.status("") as progress:
        while True:
            fleets = await _step(services, gpu_budget)
            if crashes := [crash for members in fleets for crash in members.crashes]:
                raise InputError(crashes[0])
            ready, expected = sum(each.ready for each in services), sum(each.expected for each in fleets)
            if ready >= expected:
                return
            progress.update(f"Loading: {ready} of {expected} workers ready")
            await asyncio.sleep(0.25)


def _host(router: Router, name: str, spec: Spec, files: Files, *, is_alone: bool) -> Hosted:
    """A router's only service needs no label in its metrics, and no folder of its own."""
    belongings = files.belongings if is_alone else files.belongings.among_several(name)
    hosted = router.host(
        Lineup(service="" if is_alone else name, revisions=[RevisionRoute.of(spec)]), belongings
    )
    hosted.service.is_shared = not is_alone
    return hosted


def _lock_workers() -> None:
    """Otherwise anyone could go around the clients' keys, straight to a worker."""
    given = os.environ.get(WORKER_KEY_VARIABLE) or os.environ.get("VLLM_API_KEY")
    os.environ[WORKER_KEY_VARIABLE] = given or secrets.token_hex(32)


@contextlib.asynccontextmanager
async def running(
    given: Path | Manifest | None, ports: Ports, files: Files, console: Console, ray: str | None = None
) -> AsyncIterator[Ports]:
    """Enters the block once every pool has its minimum of replicas."""
    manifest = given if isinstance(given, Manifest) else _local_services(given)
    specs, endpoint = manifest.services, manifest.endpoint
    if ray and len(specs) > 1:
        raise InputError(f"--ray runs one service, and {given} holds {len(specs)}")
    _check_secrets([each.router for each in (endpoint, *specs.values()) if each], files)
    if files.keys:
        _lock_workers()
    gpus = None if ray else Gpus(list(specs.values()))
    if gpus and gpus.are_wanted and not gpus.all:
        console.print("The pools ask for GPUs, and this machine shows none: engines start without them")
    fleets: dict[str, Fleet] = {
        name: LocalFleet(spec, gpus) if gpus else RayFleet(spec, name, str(ray))
        for name, spec in specs.items()
    }
    on_torch = [spec for spec in specs.values() if spec.engine.type == "torch" and ray in (None, "local")]
    for model in {spec.model_of(pool) for spec in on_torch for pool in spec.pools}:
        if not Path(model).exists():
            console.print(f"Fetching {model}", markup=False)
            _download(model)
    router = Router(endpoint.router.routing if endpoint else next(iter(specs.values())).router, files)
    router.readiness.starting = True
    hosted = {
        name: _host(router, name, spec, files, is_alone=len(specs) == 1) for name, spec in specs.items()
    }
    router.publish(list(hosted.values()))
    services = [_Service(specs[name], fleets[name], hosted[name]) for name in specs]
    gpu_budget = endpoint.gpu_budget if endpoint else None
    try:
        async with serving(router, ports) as bound:
            engines = " and ".join(sorted({spec.engine.type for spec in specs.values()}))
            console.print(f"Starting {engines} workers", markup=False)
            await _load(services, gpu_budget, console)
            router.readiness.starting = False
            async with background(_keep_scaling(services, gpu_budget)):
                yield bound
    finally:
        await asyncio.gather(*(fleet.close() for fleet in fleets.values()))
