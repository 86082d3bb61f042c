"""What routers say to each other. Two versions meet in every upgrade, so these rules hold for good:

- A tag or a field is never renamed or given another meaning.
- A new field has a default that suits a sender that does not know of it.
- A field, a message or a refusal that a router does not know is ignored, or taken at its most general.
- Pools and targets go by name.

A change that cannot keep to them needs a new protocol in `link.py`.
"""

import msgspec

from tailcut.core.fit import FitState
from tailcut.router.admit.quota import Claim, Use
from tailcut.router.predict.state import Lesson
from tailcut.router.schedule.learned import Learned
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
    loading_at: str = ""
    """The worker that it has asked to load an adapter."""
    lost_adapters: dict[str, str] = {}
    """Why it could load an adapter on no worker, by the adapter's name."""
    is_leaving: bool = False
    """It is shutting down, so its silence afterwards is no fault."""


class Submit(Ticket, frozen=True, kw_only=True, tag_field="kind", tag="submit"):
    """Asks for a lease on a ticket. The sender chooses its `number`."""

    number: int
    age_s: float
    """The time since its arrival. Routers' clocks differ, so the receiver works out `arrival` from this."""
    running_on: str = ""
    running_rank: int | None = None
    """These two are the worker that an earlier leader granted, and its rank if it has several."""


class Prefilled(_Message, tag="prefilled"):
    """A lease has seen its first token."""

    number: int


class HandOff(_Message, tag="hand-off"):
    """A first leg has ended, and its lease asks for the second. The other fields are a `FirstLeg`'s."""

    number: int
    cached_share: float | None = None
    has_kv: bool = True


class Finish(_Message, tag="finish"):
    """A lease has ended. The other fields are an `Answer`'s, and with no tokens there was none."""

    number: int
    tokens: int = 0
    cached_share: float | None = None
    reads: int = 0
    transfer_s: float | None = None


class Granted(_Message, tag="granted"):
    """From the leader: a lease has its replica."""

    number: int
    url: str
    pool: str
    is_first_leg: bool = False
    rank: int | None = None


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


class Aside(_Message):
    """A message that is not about the queue."""


class KeepMyBooks(Aside, tag="keep-my-books"):
    """The sender will now ask this router about limits. Its buckets are as used as `used` says, and that many
    requests run on it."""

    used: dict[str, Use]


class CloseMyBooks(Aside, tag="close-my-books"):
    """The sender now asks another router."""


class Spent(Aside, tag="spent"):
    """To the keeper of the books: what has been used or given back since the last such message."""

    uses: dict[str, Use]


class Ask(Aside, tag="ask"):
    """To the keeper of the books: may a request be admitted? The sender chooses its `number`."""

    number: int
    claim: Claim


class Verdict(Aside, tag="verdict"):
    """From the keeper of the books. If nothing is lacking, the claim is already a part of `used`."""

    number: int
    lack: Use
    used: Use


class Standing(Aside, tag="standing"):
    """From the keeper of the books: what some accounts have used, over all routers."""

    used: dict[str, Use]


class CostsLearned(Aside, tag="costs-learned"):
    """What the sender's scheduler knows of the engines."""

    learned: Learned


class LengthsLearned(Aside, tag="lengths-learned"):
    """What the sender has lately learned of answers' lengths, and of prompts' sizes."""

    lesson: Lesson
    sizes: FitState


class TeachMe(Aside, tag="teach-me"):
    """Asks for a predictor's whole state."""

    with_sample: bool


class StatePiece(Aside, tag="state-piece"):
    """A part of the answer to that."""

    data: bytes
    is_last: bool


Message = (
    (Beat | Submit | Prefilled | HandOff | Finish | Granted | Refused | Recalled | Suspect)
    | (KeepMyBooks | CloseMyBooks | Spent | Ask | Verdict | Standing)
    | (CostsLearned | LengthsLearned | TeachMe | StatePiece)
)
