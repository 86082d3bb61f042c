"""A whole service without Kubernetes: a router, a fleet of workers, and the operator's own scaling policy."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from rich.console import Console

from tailcut.core.errors import InputError
from tailcut.core.files.spec import load_service
from tailcut.core.lifetime import background
from tailcut.core.scaling.autoscaler import Autoscaler, Count
from tailcut.core.scaling.windows import Windows
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.service import DEFAULT_POOLS, Spec
from tailcut.router.fleet.workers import Address
from tailcut.router.wiring.router import Files, Router
from tailcut.router.wiring.serving import Ports, serving
from tailcut.workers.fleet import Fleet, Members
from tailcut.workers.local import LocalFleet
from tailcut.workers.onray.fleet import RayFleet

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCALE_EVERY_S = 1.0

log = logging.getLogger(__name__)


def _local_service(path: Path | None) -> tuple[str, Spec]:
    """On a laptop the default engine is torch; on Kubernetes it is vllm."""
    if path is None:
        pools = [pool.model_copy(update={"min_replicas": 1, "max_replicas": 2}) for pool in DEFAULT_POOLS]
        name, spec = "default", Spec(model=DEFAULT_MODEL, pools=pools)
    else:
        name, spec = load_service(path)
    if "type" not in spec.engine.model_fields_set:
        spec.engine = spec.engine.model_copy(update={"type": "torch"})
    return name, spec


def _download(model: str) -> None:
    """Once and with progress bars, rather than silently in every worker."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"])
    except Exception as error:  # the hub's client has many kinds, and each is the user's to fix
        raise InputError(f"cannot download {model}: {str(error).strip().splitlines()[0]}") from None


class _Pools:
    def __init__(self, spec: Spec, fleet: Fleet, router: Router) -> None:
        self._spec = spec
        self._fleet = fleet
        self._router = router
        self._scaler, self._windows = Autoscaler(spec), Windows()
        self._counts = {pool.name: pool.min_replicas for pool in spec.pools}
        self._unreachable = False

    async def step(self) -> Members:
        stats, acts = self._router.overview.stats(), self._spec.scaling.mode == "auto"
        serving = Counter(replica.pool for replica in stats.replicas if replica.serving)
        counts = {name: Count(count, min(count, serving[name])) for name, count in self._counts.items()}
        decisions = self._scaler.decide(time.monotonic(), counts, self._windows.advance([stats]))
        unreachable = next((each.unreachable for each in decisions.values() if each.unreachable), None)
        if unreachable and not self._unreachable:
            log.warning("no number of replicas would meet the objective: %s", unreachable)
        self._unreachable = bool(unreachable)
        for name, decision in decisions.items():
            if decision.reason:
                log.info("%s%s", "" if acts else "recommended: ", decision.reason)
            if acts:
                self._counts[name] = decision.replicas
        members = await self._fleet.scale(
            self._counts, {r.url: r.in_flight for r in stats.replicas if r.serving}
        )
        self._router.workers.update(
            Address(url, pool, may_be_loading=True) for url, pool in members.pools.items()
        )
        return members

    async def keep_scaling(self) -> None:
        while True:
            await asyncio.sleep(_SCALE_EVERY_S)
            for crash in (await self.step()).crashes:
                log.error("%s", crash)


@contextlib.asynccontextmanager
async def running(
    path: Path | None, ports: Ports, files: Files, console: Console, ray: str | None = None
) -> AsyncIterator[Ports]:
    """Enters the block once every pool has its minimum of replicas."""
    name, spec = _local_service(path)
    fleet: Fleet = RayFleet(spec, name, ray) if ray else LocalFleet(spec)
    for secret, given, flag in (
        (spec.router.api_keys_secret, files.keys, "--api-keys"),
        (spec.router.tls_secret, files.tls, "--tls"),
    ):
        if secret and not given:
            raise InputError(f"the spec names the Secret {secret}, which only Kubernetes has: give {flag}")
    if spec.engine.type == "torch" and ray in (None, "local"):
        for model in {spec.model_of(pool) for pool in spec.pools if not Path(spec.model_of(pool)).exists()}:
            console.print(f"Fetching {model}", markup=False)
            _download(model)
    router = Router(RouterConfig.of(spec), files)
    router.readiness.starting = True
    pools = _Pools(spec, fleet, router)
    try:
        async with serving(router, ports) as bound:
            with console.status("") as progress:
                console.print(f"Starting {spec.engine.type} workers", markup=False)
                while True:
                    members = await pools.step()
                    if members.crashes:
                        raise InputError(members.crashes[0])
                    if (ready := len(router.scheduler.replicas)) >= members.expected:
                        break
                    progress.update(f"Loading: {ready} of {members.expected} workers ready")
                    await asyncio.sleep(0.25)
            router.readiness.starting = False
            async with background(pools.keep_scaling()):
                yield bound
    finally:
        await fleet.close()
