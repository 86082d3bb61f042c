"""What each worker of one revision serves, and what the router therefore lists at /v1/models."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import msgspec

from tailcut.core.dialects import DIALECTS, VLLM, Dialect
from tailcut.core.http.client import Origin, TransportError
from tailcut.core.spec.lineup import RevisionRoute
from tailcut.core.target import DISCOVERED, Target

Card = dict[str, Any]


class _Card(msgspec.Struct):
    id: str
    parent: str | None = None
    owned_by: Any = None
    max_model_len: int | None = None


class OtherModelError(TransportError):
    """A worker serves another model than its pool does."""

    def __init__(self, model: str, needed: str) -> None:
        super().__init__(f"it serves the model {model!r}, and this pool needs {needed!r}")
        self.model = model


class WrongKeyError(TransportError):
    """A worker does not accept the key that it was shown."""


@dataclass(frozen=True)
class Offer:
    """What one worker serves."""

    target: Target
    name: str
    """What it calls that target."""
    context_tokens: int | None
    cards: dict[str, Card]
    """By name. All but `name` count as adapters, and reach only a worker that lists them."""
    dialect: Dialect

    def has(self, target: Target) -> bool:
        return target.weights == self.target.weights and (not target.adapter or target.adapter in self.cards)

    @property
    def serves(self) -> frozenset[Target]:
        adapters = (Target(self.target.weights, name) for name in self.cards if name != self.name)
        return frozenset([self.target, *adapters])


async def _listing(origin: Origin, timeout_s: float = 5.0) -> tuple[_Card, dict[str, Card]]:
    """A worker's own model, and all that it lists."""
    reply = await origin.fetch(b"/v1/models", timeout_s=timeout_s)
    if reply.status == 401:
        raise WrongKeyError("/v1/models answered 401, so it does not accept the router's key")
    listing = msgspec.json.decode(reply.body, type=dict) if reply.status == 200 else {}
    if not listing.get("data"):
        raise TransportError(f"/v1/models answered {reply.status} and named no model")
    cards = msgspec.convert(listing["data"], list[_Card])
    first = next((card for card in cards if not card.parent), cards[0])
    return first, {card["id"]: card for card in listing["data"]}


async def model_at(url: str, key: str) -> str | None:
    """None unless the worker says so promptly."""
    with contextlib.closing(Origin(url, key)) as origin, contextlib.suppress(TransportError, ValueError):
        return (await _listing(origin, timeout_s=1.0))[0].id
    return None


def _renamed(card: Card, name: str) -> Card:
    return {"id": name, "object": "model", "created": 0, "owned_by": "tailcut"} | card | {"id": name}


class Catalog:
    """Names stay listed while no worker serves them, so that a request can wait for one."""

    def __init__(self, route: RevisionRoute) -> None:
        self.route = route
        self.adapters = route.adapters
        """Those that workers should have. Once there has been a list, any others are unloaded."""
        self.discovered: str | None = None
        """The name that workers must give, where the route does not say. The first to answer sets it."""
        self._pools = {pool.name: pool.target for pool in route.config.pools}
        self._offers: dict[str, Offer] = {}
        self.targets: dict[str, Target] = {}
        """By the name that a client calls, the revision's own first."""
        self.cards: dict[str, Card] = {}
        self._relist()

    def follow(self, route: RevisionRoute) -> None:
        """Takes new names or adapters."""
        self.route = route
        self.adapters = route.adapters if self.adapters is None else route.adapters or {}
        self._relist()

    async def offer_of(self, origin: Origin, pool: str) -> Offer:
        """Pools lend, so this raises unless the worker can answer what any other of its pool is asked."""
        first, cards = await _listing(origin)
        target = self._pools[pool]
        if target == DISCOVERED and self.discovered is None:
            self.discovered = first.id
        name = str(self.discovered) if target == DISCOVERED else target.weights
        dialect = DIALECTS.get(str(first.owned_by), VLLM)
        if dialect.shortens_paths and name not in cards and PurePosixPath(name).name in cards:
            name = PurePosixPath(name).name
        if name not in cards:
            raise OtherModelError(first.id, name)
        context_tokens = cards[name].get("max_model_len") or first.max_model_len
        return Offer(target, name, context_tokens, cards, dialect)

    def note(self, offers: Mapping[str, Offer]) -> None:
        """Takes the last offer of each worker that is still known, by URL."""
        if offers:
            self._offers = dict(offers)
            self._relist()

    def _relist(self) -> None:
        own, wanted = self.route.config.target, self.adapters
        names = self.route.names or ([self.discovered] if self.discovered else [])
        targets = dict.fromkeys(names, own)
        for target in self._pools.values():
            if target != own:
                targets.setdefault(target.weights, target)
        for name in wanted or ():
            targets.setdefault(name, Target(own.weights, name))
        given: dict[Target, Card] = {}
        # The largest context window comes last, and is the one listed: what needs it is sent there.
        for offer in sorted(self._offers.values(), key=lambda offer: offer.context_tokens or 0):
            for target in sorted(offer.serves):
                given[target] = offer.cards[target.adapter or offer.name]
                if target.adapter and (wanted is None or offer.target != own):
                    targets.setdefault(target.adapter, target)
        self.targets = targets
        for pool in self.route.config.pools:  # one with a larger window may have no worker yet
            card = given.get(pool.target, {})
            if (pool.context_tokens or 0) > (card.get("max_model_len") or math.inf):
                given[pool.target] = card | {"max_model_len": pool.context_tokens}
        self.cards = {name: _renamed(given.get(target, {}), name) for name, target in targets.items()}
