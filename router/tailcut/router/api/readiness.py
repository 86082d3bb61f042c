"""Whether a router takes requests."""

import math
from dataclasses import dataclass

from tailcut.router.request.directory import Directory


@dataclass
class Readiness:
    """What the health checks of every port report."""

    directory: Directory
    starting: bool = False
    leaving: bool = False
    closed_at: float = math.inf
    """Connections that are opened after it get no answers."""

    @property
    def problem(self) -> str | None:
        if self.leaving:
            return "this router is shutting down"
        revisions = self.directory.revisions
        if self.starting or (revisions and not any(each.catalog.cards for each in revisions)):
            return "the workers are not ready yet"
        is_fixed = any(each.config.outage_s is not None for each in revisions)  # nothing would start a worker
        if is_fixed and not any(each.backend.workers.any_serving(but=()) for each in revisions):
            return "no worker is serving"
        return None

    @property
    def ready(self) -> bool:
        return self.problem is None
