"""A whole service on one machine: a router, local worker processes, and the operator's own scaling policy."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path

from rich.console import Console

from tailcut.core.errors import InputError
from tailcut.core.lifetime import background
from tailcut.core.routing import RouterConfig
from tailcut.core.scaling import Autoscaler, Count
from tailcut.core.spec import DEFAULT_POOLS, Spec
from tailcut.core.specfile import load_spec
from tailcut.core.stats import Windows
from tailcut.router.app import Ports, serving
from tailcut.router.service import Files, Service
from tailcut.router.workers import Address
from tailcut.workers.local import LocalFleet

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCALE_EVERY_S = 1.0

log = logging.getLogger(__name__)


def local_spec(path: Path | None) -> Spec:
    """On a laptop the default engine is torch; on Kubernetes it is vllm."""
    if path is None:
        pools = [pool.model_copy(update={"min_replicas": 1, "max_replicas": 2}) for pool in DEFAULT_POOLS]
        spec = Spec(model=DEFAULT_MODEL, pools=pools)
    else:
        spec = load_spec(path)
    if "type" not in spec.engine.model_fields_set:
        spec.engine = spec.engine.model_copy(update={"type": "torch"})
    return spec


def _download(model: str) -> None:
    """Once and with progress bars, rather than silently in every worker."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"])
    except Exception as error:  # the hub's client has many kinds, and each is the user's to fix
        raise InputError(f"cannot download {model}: {str(error).strip().splitlines()[0]}") from None


class _Pools:
    def __init__(self, spec: Spec, fleet: LocalFleet, service: Service) -> None:
        self._spec, self._fleet, self._service = spec, fleet, service
        self._scaler, self._windows = Autoscaler(spec), Windows()
        self._counts = {pool.name: pool.min_replicas for pool in spec.pools}

    def serving(self, pool: str | None = None) -> int:
        return sum(process.url in self._service.scheduler.replicas for process in self._fleet.members(pool))

    def step(self) -> list[str]:
        """Returns a description of each worker that has crashed."""
        crashes, stats = self._fleet.reap(), self._service.stats()
        counts = {name: Count(replicas, self.serving(name)) for name, replicas in self._counts.items()}
        for name, decision in self._scaler.decide(
            time.monotonic(), counts, self._windows.advance([stats])
        ).items():
            acts = self._spec.scaling.mode == "auto"
            if decision.reason:
                log.info("%s%s", "" if acts else "recommended: ", decision.reason)
            if acts:
                self._counts[name] = decision.replicas
        in_flight = {replica.url: replica.in_flight for replica in stats.replicas if replica.serving}
        leaving = [
            p
            for pool in self._spec.pools
            for p in self._fleet.scale(pool, self._counts[pool.name], in_flight)
        ]
        self._service.workers.update(
            Address(p.url, p.pool, may_be_loading=True) for p in self._fleet.members()
        )
        for process in leaving:  # after a pause, so that a request that is already on its way there arrives
            asyncio.get_running_loop().call_later(_SCALE_EVERY_S, self._fleet.stop, process)
        return crashes

    async def keep_scaling(self) -> None:
        while True:
            await asyncio.sleep(_SCALE_EVERY_S)
            for crash in self.step():
                log.error("%s", crash)


@contextlib.asynccontextmanager
async def running(
    spec: Spec, ports: Ports, files: Files, console: Console, ray: str | None = None
) -> AsyncIterator[Ports]:
    """Enters the block once every pool has its minimum of replicas."""
    fleet = LocalFleet(spec)
    if spec.engine.type == "torch" and not Path(spec.model).exists():
        console.print(f"Fetching {spec.model}", markup=False)
        _download(spec.model)
    service = Service(RouterConfig.of(spec), files)
    pools, service.starting = _Pools(spec, fleet, service), True
    try:
        async with serving(service, ports) as bound:
            with console.status("") as progress:
                console.print(f"Starting {spec.engine.type} workers", markup=False)
                while True:
                    if crashes := pools.step():
                        raise InputError(crashes[0])
                    if pools.serving() == len(fleet.members()):
                        break
                    progress.update(f"Loading: {pools.serving()} of {len(fleet.members())} workers ready")
                    await asyncio.sleep(0.25)
            service.starting = False
            async with background(pools.keep_scaling()):
                yield bound
    finally:
        await fleet.close()
