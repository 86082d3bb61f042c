"""The port on which other routers reach any of this one's queues."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from tailcut.core.http.listener import open_port
from tailcut.router.peers.following import SETTLE_S
from tailcut.router.peers.link import Hello, Link, Party
from tailcut.router.peers.mesh import Mesh


def _party_for(meshes: list[Mesh], address: str, hello: Hello) -> Party | None:
    """The queue that a hello is for. If none of that name is like it, any of them can say what differs."""
    named = [mesh for mesh in meshes if mesh.is_listed(address) and mesh.hello.queue == hello.queue]
    found = [mesh for mesh in named if mesh.hello.shape == hello.shape] or named
    return found[0].as_leader if found else None


@contextlib.asynccontextmanager
async def listening(meshes: Callable[[], list[Mesh]], host: str, port: int) -> AsyncIterator[int]:
    """Enters the block with the port, once routers that already run have had time to answer."""

    def accept() -> Link:
        return Link(lambda address, hello: _party_for(meshes(), address, hello))

    with contextlib.closing(await open_port(accept, host, port)) as listener:
        await asyncio.sleep(SETTLE_S if any(mesh.has_peers for mesh in meshes()) else 0)
        yield int(listener.sockets[0].getsockname()[1])
