"""What hosts a service's workers outside Kubernetes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

UNROUTE_S = 2.5
"""Between a worker's leaving the list and its being told to stop: a request on its way there still
arrives."""


@dataclass
class Members:
    """A fleet's workers at one moment."""

    pools: dict[str, str]
    """Of each worker that may be sent work, by URL. It may still be loading."""
    crashes: list[str]
    expected: int
    """Workers that there will be, once all have started."""
    without_gpus: Mapping[str, int] = field(default_factory=dict)
    """How many workers of each pool could not be started for lack of a GPU."""


class Fleet(Protocol):
    """What starts and stops workers outside Kubernetes."""

    async def scale(self, replicas: Mapping[str, int], in_use: Mapping[str, int]) -> Members:
        """Call it about once a second. `replicas` is by pool. `in_use` has the requests and live sessions of
        those that serve, by URL."""

    async def close(self) -> None: ...
