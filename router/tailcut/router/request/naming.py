"""The three names of a request's model: the one called, the one its worker is asked for, and the reply's."""

from collections.abc import Callable

from tailcut.core.target import Target
from tailcut.router.admit.body import Asked, with_model
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.renaming import Renaming
from tailcut.router.telemetry.record import Record


class Naming:
    """For one call to a worker. Where the names agree, as they usually do, it changes nothing."""

    def __init__(self, workers: Workers, url: str, target: Target, asked: Asked, record: Record) -> None:
        self._route = record.route
        name = workers.name_for(url, target)
        self.is_served = name is not None
        # With no name, a worker answers with its own model. One that was not listed is the worker's to judge.
        is_named = (asked.model and record.model) or target.adapter
        self._sent = name if is_named and asked.model != name else None
        theirs = workers.name_at(url) or ""
        is_smaller = target.base != record.named.base
        shown = target.weights if is_smaller else record.model or name or theirs
        self._renaming = Renaming(theirs, shown) if shown != theirs else None

    def request(self, body: list[bytes]) -> list[bytes]:
        return with_model(body, self._sent, self._route) if self._sent else body

    def streamed(self, write: Callable[[bytes], None]) -> Callable[[bytes], None]:
        renaming = self._renaming
        return (lambda events: write(renaming.events(events))) if renaming else write

    def unstreamed(self, answer: bytes) -> bytes:
        return self._renaming.unstreamed(answer) if self._renaming and answer else answer
