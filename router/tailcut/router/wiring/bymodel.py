"""Workers that Tailcut did not start, sorted into one service for each model that they serve.

A worker that has not said what it serves is tried in the first service, and moved if it proves a stranger.
"""

import asyncio
import functools
import os

from tailcut.core.spec.lineup import Lineup, RevisionRoute
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.fleet import events
from tailcut.router.fleet.catalog import model_at
from tailcut.router.fleet.workers import Address
from tailcut.router.peers.mesh import Peer
from tailcut.router.wiring.hosted import Belongings, Hosted
from tailcut.router.wiring.router import Router

_UNKNOWN = ""


class ByModel:
    """Every service has the same pools and settings."""

    def __init__(
        self, router: Router, config: RouterConfig, belongings: Belongings, peers: list[Peer]
    ) -> None:
        self._router = router
        self._config = config
        self._belongings = belongings
        self._peers = peers
        self._addresses: list[Address] = []
        self._models: dict[str, str] = {}
        """By URL."""
        self._hosted: dict[str, Hosted] = {}
        """By model."""

    async def start(self, addresses: list[Address]) -> None:
        key = os.environ.get(self._belongings.key_variable, "").strip()
        found = await asyncio.gather(*(model_at(address.url, key) for address in addresses))
        self._models = {address.url: model for address, model in zip(addresses, found, strict=True) if model}
        self.update(addresses)

    def update(self, addresses: list[Address]) -> None:
        """Takes the full list of workers."""
        self._addresses = addresses
        self._models = {each.url: self._models[each.url] for each in addresses if each.url in self._models}
        served = list(dict.fromkeys(self._models.values())) or list(self._hosted)[:1] or [_UNKNOWN]
        is_alone = len(served) == 1 and not self._hosted
        self._hosted = {model: self._hosted.get(model) or self._host(model, is_alone) for model in served}
        self._router.publish(list(self._hosted.values()))
        for model, hosted in self._hosted.items():
            hosted.set_workers([each for each in addresses if self._models.get(each.url, served[0]) == model])

    def _host(self, model: str, is_alone: bool) -> Hosted:
        """A router's only model needs no label in its metrics, and no folder of its own."""
        belongings = self._belongings if is_alone else self._belongings.among_several(model)
        route = RevisionRoute.unnamed(self._config)
        hosted = self._router.host(Lineup(service="" if is_alone else model, revisions=[route]), belongings)
        [parts] = hosted.parts.values()
        parts.on_event = functools.partial(self._on_event, hosted)
        if model:
            self._name(hosted, model)
        return hosted

    def _name(self, hosted: Hosted, model: str) -> None:
        [parts] = hosted.parts.values()
        parts.catalog.discovered = parts.mesh.hello.queue = model
        hosted.set_peers(self._peers)

    def _on_event(self, hosted: Hosted, event: events.Event) -> None:
        if not isinstance(event, events.Joined | events.Stranger):
            return
        [parts] = hosted.parts.values()
        own = str(parts.catalog.discovered)
        if self._hosted.pop(_UNKNOWN, None):
            self._hosted[own] = hosted
            self._name(hosted, own)
        model = event.model if isinstance(event, events.Stranger) else own
        if self._models.get(event.url) != model:
            self._models[event.url] = model
            self.update(self._addresses)
