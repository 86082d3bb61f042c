"""The router as the operator starts it."""

import asyncio

from tailcut.core import ports
from tailcut.core.kube.client import Kube
from tailcut.core.kube.resources import Json
from tailcut.core.lifetime import background, stop_signal
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.fleet.discovery import routers_in, watch_slices, workers_in
from tailcut.router.wiring.router import Files, Router
from tailcut.router.wiring.serving import Ports, serving


async def run(config: RouterConfig, files: Files, namespace: str, name: str, pod_ip: str) -> None:
    router, listed = Router(config, files), asyncio.Event()

    def update(slices: list[Json]) -> None:
        zones = routers_in(slices)
        router.path.tickets.zone = zones.get(pod_ip, "")
        router.mesh.update((address, ports.PEER_PORT) for address in zones if address != pod_ip)
        router.workers.update(workers_in(slices))
        listed.set()

    async with Kube.connect() as kube, background(watch_slices(kube, namespace, name, update)):
        await listed.wait()
        stop, host = stop_signal(), "::" if ":" in pod_ip else "0.0.0.0"
        async with serving(
            router, Ports(host, ports.HTTP_PORT, ports.GRPC_PORT, ports.ADMIN_PORT, ports.PEER_PORT)
        ):
            await stop.wait()
