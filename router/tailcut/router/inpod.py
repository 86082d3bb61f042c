"""The router as the operator starts it."""

import asyncio

from tailcut.core.kube import Kube
from tailcut.core.lifetime import background, stop_signal
from tailcut.core.ports import ADMIN_PORT, GRPC_PORT, HTTP_PORT
from tailcut.core.resources import Json
from tailcut.core.routing import RouterConfig
from tailcut.router.app import Ports, serving
from tailcut.router.discovery import watch_slices, workers_in
from tailcut.router.predict.model import Predictor
from tailcut.router.service import Service


async def run(config: RouterConfig, namespace: str, name: str, pod_ip: str) -> None:
    service, listed = Service(config, Predictor.load()), asyncio.Event()

    def update(slices: list[Json]) -> None:
        service.workers.update(workers_in(slices))
        listed.set()

    async with Kube.connect() as kube, background(watch_slices(kube, namespace, name, update)):
        await listed.wait()
        stop = stop_signal()
        async with serving(
            service, Ports("::" if ":" in pod_ip else "0.0.0.0", HTTP_PORT, GRPC_PORT, ADMIN_PORT)
        ):
            await stop.wait()
