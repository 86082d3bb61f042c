"""A router's ports, from listening to drained."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tailcut.core.http.listener import Server
from tailcut.core.lifetime import background
from tailcut.core.ports import ROUTER_DRAIN_S
from tailcut.core.spec.section import seconds
from tailcut.router.api.admin import Admin
from tailcut.router.api.grpc import GrpcServer
from tailcut.router.api.http import HttpApi
from tailcut.router.api.livepage import LivePage
from tailcut.router.peers.port import listening
from tailcut.router.telemetry.recorder import Recorder
from tailcut.router.wiring.router import Router

LAME_DUCK_S = 1.0
"""How long a router that has said it is not ready still takes requests, for those already on their way."""
_LONGEST_LAME_DUCK_S = 5.0
_QUIET_S = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ports:
    """A port of 0 is chosen by the system."""

    host: str
    http: int
    grpc: int
    admin: int | None = None
    peer: int | None = None


async def _report_health(router: Router, grpc: GrpcServer) -> None:
    reported = False
    while True:
        if router.readiness.ready != reported:
            reported = not reported
            await grpc.set_serving(reported)
        await asyncio.sleep(0.5 if reported else 0.05)


async def _drain(router: Router, http: Server, grpc: GrpcServer) -> None:
    router.readiness.leaving = True
    http.closing = True
    for parts in router.parts:
        parts.mesh.tell_of_leaving()
    await grpc.set_serving(False)
    latest_at = time.monotonic() + _LONGEST_LAME_DUCK_S
    await asyncio.sleep(LAME_DUCK_S)
    # A busy router is behind in accepting gRPC calls, and stopping cancels those that it has not accepted.
    while time.monotonic() < min(latest_at, router.recorder.last_began_at + 2 * _QUIET_S):
        await asyncio.sleep(0.02)
    stopping = asyncio.create_task(grpc.close(ROUTER_DRAIN_S))
    router.readiness.closed_at = busy_at = time.monotonic()
    # A client whose answer began earlier was not told to close, and may well send one more request.
    while (now := time.monotonic()) < min(busy_at + _QUIET_S, router.readiness.closed_at + ROUTER_DRAIN_S):
        for parts in router.parts:
            parts.mesh.follower.turn_away_flex()
        busy_at = now if router.recorder.in_progress else busy_at
        await asyncio.sleep(0.02)
    await asyncio.gather(
        stopping,
        http.close(
            min(
                seconds(router.routing.client_timeout),
                router.readiness.closed_at + ROUTER_DRAIN_S - now,
            )
        ),
    )


async def _await_last_scrape(recorder: Recorder) -> None:
    """What it has counted since the scrape before would otherwise be lost from tenants' usage."""
    if recorder.scrapers.any_still_due(recorder.last_ended_at, time.monotonic()):
        log.info("waiting for the metrics to be scraped once more")
    while recorder.scrapers.any_still_due(recorder.last_ended_at, time.monotonic()):
        await asyncio.sleep(0.1)
    await asyncio.sleep(0.05)  # for the reply to be sent


@contextlib.asynccontextmanager
async def serving(router: Router, ports: Ports) -> AsyncIterator[Ports]:
    """Serves inside the block, which gets the ports in use. Leaving it normally lets requests finish."""
    api = HttpApi(router.path, router.readiness)
    grpc = GrpcServer(router.path, router.tls)
    admin = Server(
        Admin(router.access, router.directory, router.recorder, router.readiness, LivePage()).handle
    )
    http = Server(api.handle, api.vet, router.tls.context if router.tls else None)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(router.close)

        async def listen(server: Server | GrpcServer, port: int) -> int:
            port = await server.listen(ports.host, port)
            stack.push_async_callback(server.close, 0)
            return port

        await asyncio.gather(*(parts.workers.probed() for parts in router.parts))
        peer_port = ports.peer
        if peer_port is not None:
            peers = listening(lambda: [parts.mesh for parts in router.parts], ports.host, peer_port)
            peer_port = await stack.enter_async_context(peers)
        bound = Ports(
            ports.host,
            peer=peer_port,
            grpc=await listen(grpc, ports.grpc),
            admin=None if ports.admin is None else await listen(admin, ports.admin),
            http=await listen(http, ports.http),
        )
        gc.freeze()  # what is loaded by now stays for good, and a full collection need not walk it
        if router.recorder.log.is_rotatable:
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGHUP, router.recorder.log.reopen)
            stack.callback(loop.remove_signal_handler, signal.SIGHUP)
        chores = router.upkeep(), router.quotas.keep_in_step(), router.recorder.metrics.watch_process()
        async with background(_report_health(router, grpc), *chores):
            await asyncio.sleep(0)
            yield bound
            await _drain(router, http, grpc)
            await _await_last_scrape(router.recorder)
