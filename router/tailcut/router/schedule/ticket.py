"""A request, as the scheduler sees it."""

from dataclasses import dataclass, field

from tailcut.core.prompt import Prefix
from tailcut.core.target import Target
from tailcut.router.schedule.replica import Replica


@dataclass(slots=True, eq=False)
class Ticket:
    """What is known of a request before it runs. A router that follows sends it in `peers/messages.py`."""

    arrival: float
    target: Target
    home: str
    predicted: int
    """Output tokens."""
    p90: int
    prompt_tokens: int
    priority: int = 0
    choices: int = 1
    """It takes a slot for each."""
    max_tokens: int = 0
    prefix: Prefix = field(default_factory=list)
    zone: str = ""
    tenant: str = ""
    deadline_s: float = 0.0
    """From its arrival. 0 for none."""
    continuable: bool = False
    """Whether another replica could go on from a part of its answer."""
    home_only: bool = False
    """No other pool may take it."""
    requeued: bool = False
    """It has been in the queue before, so a full queue does not refuse it."""
    avoid: tuple[str, ...] = ()
    """Replicas that have already failed it."""

    # The scheduler's own. A copy of a ticket starts without them.
    due: float = field(default=0.0, init=False)
    start_by: float = field(default=0.0, init=False)
    kv_tokens: int = field(default=0, init=False)
    prefill_tokens: int = field(default=0, init=False)
    replica: Replica | None = field(default=None, init=False)
    started: float = field(default=0.0, init=False)
