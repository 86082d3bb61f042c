"""A router's ports, from listening to drained."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tailcut.core.http.server import Server
from tailcut.core.lifetime import background
from tailcut.core.ports import ROUTER_DRAIN_S
from tailcut.router.admin import Admin
from tailcut.router.grpc_api import GrpcServer
from tailcut.router.http_api import HttpApi
from tailcut.router.service import Service


@dataclass(frozen=True)
class Ports:
    """A port of 0 is chosen by the system."""

    host: str
    http: int
    grpc: int
    admin: int | None = None


async def _report_health(service: Service, grpc: GrpcServer) -> None:
    while not service.ready:
        await asyncio.sleep(0.05)
    await grpc.set_serving(True)


@contextlib.asynccontextmanager
async def serving(service: Service, ports: Ports) -> AsyncIterator[Ports]:
    """Serves inside the block, which gets the ports in use. Leaving it normally lets requests finish."""
    http, grpc, admin = Server(HttpApi(service).handle), GrpcServer(service), Server(Admin(service).handle)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(service.close)

        async def listen(server: Server | GrpcServer, port: int) -> int:
            port = await server.listen(ports.host, port)
            stack.push_async_callback(server.close, 0)
            return port

        await service.workers.probed()
        bound = Ports(
            ports.host,
            grpc=await listen(grpc, ports.grpc),
            http=await listen(http, ports.http),
            admin=None if ports.admin is None else await listen(admin, ports.admin),
        )
        gc.freeze()  # what is loaded by now stays for good, and a full collection need not walk it
        async with background(_report_health(service, grpc)):
            await asyncio.sleep(0)
            yield bound
        await asyncio.gather(http.close(ROUTER_DRAIN_S), grpc.close(ROUTER_DRAIN_S))
