"""Whether a router takes requests."""

import math
from dataclasses import dataclass

from tailcut.router.fleet.catalog import Catalog
from tailcut.router.fleet.workers import Workers


@dataclass
class Readiness:
    """What the health checks of every port report."""

    catalog: Catalog
    fixed_workers: Workers | None = None
    """Given where nothing would start a worker for a request that waits."""
    starting: bool = False
    leaving: bool = False
    closed_at: float = math.inf
    """Connections that are opened after it get no answers."""

    @property
    def problem(self) -> str | None:
        if self.leaving:
            return "this router is shutting down"
        if self.starting or not self.catalog.cards:
            return "the workers are not ready yet"
        if self.fixed_workers and not self.fixed_workers.any_serving(but=()):
            return "no worker is serving"
        return None

    @property
    def ready(self) -> bool:
        return self.problem is None
