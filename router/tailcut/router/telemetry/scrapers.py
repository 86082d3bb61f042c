"""Who reads this router's metrics, so that it can wait for their last look before it exits."""

import math
from typing import NamedTuple

from tailcut.core.ports import LAST_SCRAPE_S

_MOST_SCRAPERS = 16
_INTERVALS_TO_WAIT = 2.5
"""This allows for one scrape that fails."""


class _Scrape(NamedTuple):
    at: float
    next_by: float
    """If no other has come by then, none will."""


class Scrapers:
    """A caller is expected back if it is Prometheus, or has already come back once."""

    def __init__(self) -> None:
        self._latest: dict[object, _Scrape] = {}

    def note(self, caller: object, now: float, *, is_prometheus: bool) -> None:
        wait_s = LAST_SCRAPE_S if is_prometheus else -math.inf
        if before := self._latest.pop(caller, None):
            wait_s = min(LAST_SCRAPE_S, _INTERVALS_TO_WAIT * (now - before.at))
        self._latest[caller] = _Scrape(now, now + wait_s)
        if len(self._latest) > _MOST_SCRAPERS:
            del self._latest[next(iter(self._latest))]

    def any_still_due(self, changed_at: float, now: float) -> bool:
        """Whether any has not yet seen the latest change, and should soon come."""
        return any(scrape.at < changed_at and now < scrape.next_by for scrape in self._latest.values())
