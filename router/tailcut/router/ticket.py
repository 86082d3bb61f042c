"""A request and a replica, as the scheduler sees them."""

from collections import OrderedDict
from dataclasses import dataclass, field, fields, replace

from tailcut.core.prompt import Prefix


@dataclass(slots=True, eq=False)
class Replica:
    url: str
    pool: int
    slots: int
    zone: str = ""
    context_tokens: int | None = None
    kv_tokens: int | None = None
    ramp_from: float | None = None
    """When its gradual start began. None for a replica that was already serving."""

    # The scheduler's own.
    serving: bool = False
    limit: int = 0
    """Slots that may be used now."""
    engine_limit: int | None = None
    """What the engine has been seen to run, while it has a queue of its own."""
    queued_reports: int = 0
    queues_for_prefill: bool = False
    """It has been seen with a queue of its own behind a prefill backlog."""
    in_flight: int = 0
    kv_charged: int = 0
    kv_scale: float = 1.0
    """The engine's own KV use over `kv_charged`. It corrects for shared prefixes and wrong estimates."""
    prefill_tokens: int = 0
    load: float = 0.0
    room: float = 0.0
    """KV tokens that one more request may take."""
    cached: OrderedDict[int, int] = field(default_factory=OrderedDict)
    cached_tokens: int = 0


@dataclass(slots=True, eq=False)
class Ticket:
    arrival: float
    home: int
    predicted: int
    """Output tokens."""
    p90: int
    prompt_tokens: int
    priority: int = 0
    width: int = 1
    """Slots that it takes: one for each choice."""
    max_tokens: int = 0
    prefix: Prefix = field(default_factory=list)
    zone: str = ""
    movable: bool = False
    """Whether its answer could be continued on another replica."""
    moved: bool = False
    admitted: bool = False
    """It has been in the queue before, so a full queue does not refuse it."""
    avoid: tuple[str, ...] = ()
    """Replicas that have already failed it."""
    tenant: str = ""
    model: str = ""
    """Empty for the service's own."""
    deadline_s: float = 0.0
    """From its arrival. 0 for none."""

    # The scheduler's own.
    due: float = 0.0
    start_by: float = 0.0
    kv_tokens: int = 0
    prefill_tokens: int = 0
    waiting: bool = False
    replica: Replica | None = None
    started: float = 0.0

    def moved_to(self, pool: int, tokens: int) -> "Ticket":
        """The ticket for the rest of an answer that has given `tokens`, which is taken to be half of it."""
        rest = replace(
            self, home=pool, predicted=tokens, p90=2 * tokens, prompt_tokens=self.prompt_tokens + tokens
        )
        rest.moved, rest.movable, rest.admitted, rest.replica = True, False, True, None
        return rest


_NAMES = [each.name for each in fields(Ticket)]
GIVEN_FIELDS = _NAMES[1 : _NAMES.index("due")]
"""What another router needs to be told of a ticket, beside its age."""
