"""What the fleet tells the rest of the router."""

from dataclasses import dataclass

from tailcut.core.target import Target
from tailcut.router.fleet.engine_metrics import EngineMetrics


@dataclass(frozen=True)
class Joined:
    """A worker is fit to serve."""

    url: str
    pool: str
    zone: str
    serves: frozenset[Target]
    context_tokens: int | None
    cold: bool
    """It has only just started or recovered."""
    ranks: int = 1


@dataclass(frozen=True)
class Left:
    """A worker is to be given no more requests."""

    url: str


@dataclass(frozen=True)
class Ejected:
    """A request has shown that a worker is unfit, which other routers may not have seen."""

    url: str


@dataclass(frozen=True)
class Measured:
    """A serving worker's metrics have been read."""

    url: str
    metrics: EngineMetrics


@dataclass(frozen=True)
class Offers:
    """A serving worker has gained or lost an adapter."""

    url: str
    serves: frozenset[Target]


@dataclass(frozen=True)
class Stranger:
    """A worker serves another model."""

    url: str
    model: str


Event = Joined | Left | Ejected | Measured | Offers | Stranger
