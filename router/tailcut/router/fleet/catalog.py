"""What each worker serves, and what the router therefore lists at /v1/models."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.target import DISCOVERED, Target


class _Card(msgspec.Struct):
    id: str
    max_model_len: int | None = None


@dataclass(frozen=True)
class Offer:
    """What one worker serves."""

    target: Target
    name: str
    """What it calls that target."""
    context_tokens: int | None
    cards: list[dict[str, Any]]


class Catalog:
    """Names stay listed while no worker serves them, so that a request can wait for one."""

    def __init__(self, config: RouterConfig) -> None:
        self._targets = {pool.name: pool.target for pool in config.pools}
        known = [
            target.weights for target in (config.target, *self._targets.values()) if target != DISCOVERED
        ]
        self.cards: dict[str, dict[str, Any]] = {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "tailcut"} for name in known
        }
        """By name, the service's own first."""

    async def offer_of(self, origin: Origin, pool: str) -> Offer:
        """Pools lend, so this raises unless the worker can answer what any other of its pool is asked."""
        reply = await origin.fetch(b"/v1/models")
        listing = msgspec.json.decode(reply.body, type=dict) if reply.status == 200 else {}
        if not listing.get("data"):
            raise TransportError(f"/v1/models answered {reply.status} and named no model")
        cards, target = msgspec.convert(listing["data"], list[_Card]), self._targets[pool]
        name = next(iter(self.cards), cards[0].id) if target == DISCOVERED else target.weights
        if name not in {card.id for card in cards}:
            raise TransportError(f"it serves the model {cards[0].id!r}, and this pool needs {name!r}")
        return Offer(target, name, cards[0].max_model_len, listing["data"])

    def add(self, offer: Offer) -> None:
        self.cards |= {card["id"]: card for card in offer.cards}
