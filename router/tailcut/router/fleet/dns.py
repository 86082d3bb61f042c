"""Follows every address of a name, such as a headless Service's."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tailcut.core.ports import url_of
from tailcut.router.fleet.workers import Address

EVERY_S = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Named:
    """The workers of one pool that a name leads to."""

    host: str
    port: int
    pool: str
    path: str = ""


class Resolver:
    """A name that cannot be resolved keeps its addresses: the probes find out which of them are gone."""

    def __init__(self, fixed: Sequence[Address], names: Sequence[Named]) -> None:
        self._fixed = list(fixed)
        self._found: dict[Named, list[Address]] = {name: [] for name in names}
        self._failing: set[Named] = set()

    async def _resolve(self, name: Named) -> None:
        try:
            entries = await asyncio.get_running_loop().getaddrinfo(
                name.host, name.port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            if name not in self._failing:
                log.warning("cannot resolve %s, so its workers stay as they were: %s", name.host, error)
            self._failing.add(name)
            return
        self._failing.discard(name)
        # One family only, or a pod that has an address in each would count twice.
        family = min(entry[0] for entry in entries)
        hosts = sorted({str(entry[4][0]) for entry in entries if entry[0] == family})
        self._found[name] = [Address(url_of(host, name.port) + name.path, name.pool) for host in hosts]

    async def addresses(self) -> list[Address]:
        await asyncio.gather(*map(self._resolve, self._found))
        return [*self._fixed, *(address for found in self._found.values() for address in found)]

    async def follow(self, update: Callable[[list[Address]], None]) -> None:
        while self._found:
            await asyncio.sleep(EVERY_S)
            update(await self.addresses())
