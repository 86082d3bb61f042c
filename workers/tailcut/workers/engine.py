"""What the OpenAI server asks of an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tailcut.workers.sim.connector import Connector


@dataclass(slots=True, eq=False)
class Job:
    """One choice of one request."""

    prompt: Any
    """What the engine's `prepare` made of the request."""
    prompt_tokens: int
    max_tokens: int
    request: dict[str, Any]
    emit: Callable[[str, int, str | None], None]
    """Takes new text, the tokens so far, and the finish reason with the last. The reason may be "error"."""
    queued_s: float | None = None
    cached_tokens: int | None = None
    kept_kv: dict[str, Any] | None = None
    """After the first leg of a hand-off: where its KV is."""


@dataclass
class Load:
    """What an engine reports at /metrics."""

    running: int
    waiting: int
    kv_tokens: int
    kv_used: float | None
    receiving: int = 0
    """Requests that wait for their KV, from another replica or from host memory. They count among `waiting`
    too."""
    host_loads: tuple[int, float] | None = None
    """The tokens that it has loaded from its host cache, and the seconds that took. None if it has none."""


class Engine(Protocol):
    """What generates tokens."""

    fingerprint: str
    context_tokens: int
    connector: Connector | None
    """What hands KV over."""

    def prepare(self, request: dict[str, Any], chat: bool) -> tuple[Any, int]:
        """A request's one prompt in the engine's own form, and its tokens. Raises RequestError."""

    def start(self, job: Job) -> None: ...
    def abort(self, job: Job) -> None:
        """Does nothing to a job that has ended."""

    async def load_adapter(self) -> None:
        """Raises RequestError if it takes none."""

    def load(self) -> Load: ...
    def healthy(self) -> bool: ...
    def close(self) -> None: ...
