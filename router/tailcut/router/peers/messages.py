"""What routers say to each other. Two versions meet in every upgrade, so these rules hold for good:

- A tag or a field is never renamed or given another meaning.
- A new field has a default that suits a sender that does not know of it.
- A field, a message or a refusal that a router does not know is ignored, or taken at its most general.
- Pools and targets go by name.

A change that cannot keep to them needs a new protocol in `link.py`.
"""

from typing import Self

import msgspec

from tailcut.core.prompt import Prefix
from tailcut.core.target import Target
from tailcut.router.schedule.ticket import Ticket


class _Message(msgspec.Struct, tag_field="kind", omit_defaults=True):
    pass


class Beat(_Message, tag="beat"):
    """Says that the sender is alive, and how it sees the workers."""

    reaches: int | None = None
    """How many serve."""
    fleet: str = ""
    """A digest of those that it was given, and of its pools."""
    is_cut_off: bool = False
    """It reaches far fewer than another router does, so it must not lead."""


class Submit(_Message, tag="submit"):
    """Asks for a lease. The sender chooses its `number`. The other fields are a `Ticket`'s."""

    number: int
    age_s: float
    weights: str
    home: str
    predicted: int
    p90: int
    prompt_tokens: int
    priority: int = 0
    choices: int = 1
    max_tokens: int = 0
    prefix: Prefix = []
    zone: str = ""
    tenant: str = ""
    deadline_s: float = 0.0
    longest_tokens: int = 0
    streamed: bool = True
    continuable: bool = False
    home_only: bool = False
    requeued: bool = False
    avoid: tuple[str, ...] = ()
    needs_largest_context: bool = False
    too_small_context: int = 0
    needs_plain_decoding: bool = False
    flex: bool = False
    lost_s: float = 0.0
    adapter: str = ""
    running_on: str = ""
    """The replica that an earlier leader granted."""

    @classmethod
    def of(cls, number: int, ticket: Ticket, running_on: str, now: float) -> Self:
        return cls(
            number=number,
            age_s=now - ticket.arrival,
            weights=ticket.target.weights,
            adapter=ticket.target.adapter,
            running_on=running_on,
            **{name: getattr(ticket, name) for name in _AS_IN_A_TICKET},
        )

    def ticket(self, now: float) -> Ticket:
        given = {name: getattr(self, name) for name in _AS_IN_A_TICKET}
        return Ticket(arrival=now - self.age_s, target=Target(self.weights, self.adapter), **given)


_AS_IN_A_TICKET = set(Submit.__struct_fields__) - {"number", "age_s", "weights", "adapter", "running_on"}


class Prefilled(_Message, tag="prefilled"):
    """A lease has seen its first token."""

    number: int


class Finish(_Message, tag="finish"):
    """A lease has ended. The other fields are an `Answer`'s, and with no tokens there was none."""

    number: int
    tokens: int = 0
    cached_share: float | None = None
    reads: int = 0


class Granted(_Message, tag="granted"):
    """From the leader: a lease has its replica."""

    number: int
    url: str
    pool: str


class Refused(_Message, tag="refused"):
    """From the leader: a lease gets none. The reason is the value of a `Refusal`."""

    number: int
    reason: str


class Recalled(_Message, tag="recalled"):
    """From the leader: an answer should go on elsewhere."""

    number: int


class Suspect(_Message, tag="suspect"):
    """The sender has seen a worker fail."""

    url: str


Message = Beat | Submit | Prefilled | Finish | Granted | Refused | Recalled | Suspect
