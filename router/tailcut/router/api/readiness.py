"""Whether a router takes requests."""

import math
from dataclasses import dataclass

from tailcut.router.fleet.catalog import Catalog


@dataclass
class Readiness:
    """What the health checks of every port report."""

    catalog: Catalog
    starting: bool = False
    leaving: bool = False
    closed_at: float = math.inf
    """Connections that are opened after it get no answers."""

    @property
    def ready(self) -> bool:
        return bool(self.catalog.cards) and not (self.starting or self.leaving)
