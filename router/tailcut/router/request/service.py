"""One service's revisions, and which of them answers a request.

1. A header may pick one. Otherwise the conversation does, so that all its turns meet the same weights.
2. During a rollout, both revisions answer to the names of either. An adapter stays with those that list it.
3. A request never waits for a worker of one revision while the other has one that could answer.
4. What the newcomer fails before the first token, the stable revision answers.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from tailcut.core.endings import Ending, RequestError
from tailcut.core.goal import Goal
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.target import Target
from tailcut.router.fleet.catalog import Card, Catalog
from tailcut.router.request.attempt import Backend
from tailcut.router.request.cpuwork import CpuWork
from tailcut.router.request.headers import REVISION_HEADER, names_a_session
from tailcut.router.request.retry import Budget
from tailcut.router.request.tickets import Tickets
from tailcut.router.schedule.refusal import Refusal
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.metering import Metering
from tailcut.router.telemetry.overview import Overview
from tailcut.router.telemetry.repeats import Repeats

ROLES = ("stable", "canary")


@dataclass(eq=False)
class Revision:
    """What a request needs of one revision. Each has its own workers, queue and costs."""

    config: RouterConfig
    catalog: Catalog
    tickets: Tickets
    backend: Backend
    cpu_work: CpuWork
    budget: Budget
    overview: Overview
    metering: Metering
    repeats: Repeats = field(default_factory=Repeats)
    in_progress: int = 0

    @property
    def name(self) -> str:
        return self.catalog.route.name

    def can_run(self, ticket: Ticket) -> bool:
        return self.overview.scheduler.pools.can_run(ticket)


@dataclass(eq=False)
class Service:
    """Its revisions are replaced as its lineup changes. One that is in neither place is retired."""

    name: str
    goal: Goal
    revisions: list[Revision] = field(default_factory=list)
    """The stable one and, during a rollout, the newcomer."""
    share: float = 0.0
    is_shared: bool = False
    """It is one of an endpoint's, where its smaller models have no names of their own."""

    @property
    def cards(self) -> dict[str, Card]:
        """By the names that clients can call."""
        cards: dict[str, Card] = {}
        for revision in self.revisions:
            for name, card in revision.catalog.cards.items():
                if self.target_in(revision, name):
                    cards.setdefault(name, card)
        return cards

    def lists(self, name: str) -> bool:
        return any(self.target_in(revision, name) for revision in self.revisions)

    def target_in(self, revision: Revision, name: str) -> Target | None:
        """No name is the revision's own model."""
        own = revision.config.target
        if not name or any(name in each.catalog.route.names for each in self.revisions):
            return own
        target = revision.catalog.targets.get(name)
        return None if self.is_shared and target and target.base != own else target

    def choose(self, name: str, headers: Mapping[str, str], opening: int) -> Revision:
        """`opening` identifies the conversation, unless a header does."""
        if (pinned := headers.get(REVISION_HEADER)) is not None:
            return self._pinned(pinned, name)
        able = [revision for revision in self.revisions if self.target_in(revision, name)]
        if not able:
            raise RequestError(Ending.NOT_FOUND, f"the model {name!r} is no longer served")
        if len(able) == 1:
            return able[0]
        session = next((value for header, value in headers.items() if names_a_session(header)), opening)
        hashed = hashlib.blake2b(f"{able[1].name} {session}".encode(errors="replace"), digest_size=4).digest()
        return able[int.from_bytes(hashed) / (1 << 32) < self.share]

    def _pinned(self, pinned: str, name: str) -> Revision:
        roles = list(zip(ROLES, self.revisions, strict=False))
        found = next((each for role, each in roles if pinned in (role, each.name)), None)
        if found is None:
            there = ", ".join(f"{role} {each.name}".strip() for role, each in roles)
            raise RequestError(Ending.NOT_FOUND, f"no revision {pinned[:40]!r} here; there is: {there}")
        if not self.target_in(found, name):
            raise RequestError(Ending.NOT_FOUND, f"revision {found.name} does not serve {name!r}")
        if len(roles) > 1 and not found.backend.workers.any_serving(but=()):
            raise RequestError(
                Ending.UNAVAILABLE, f"revision {found.name} has no worker yet", retry_after_s=5
            )
        return found

    def other_for(self, revision: Revision, ticket: Ticket) -> Revision | None:
        """Another revision that has a worker for this request now. One with no share of the traffic has
        none."""
        if ticket.is_pinned or ticket.has_begun:
            return None
        for other in self.revisions[: 1 + (self.share > 0)]:
            is_own = ticket.may_go_back or ticket.target.base == revision.config.target
            weights = other.config.target.weights if is_own else ticket.weights
            if other is not revision and other.can_run(replace(ticket, weights=weights)):
                return other
        return None

    def is_on_trial(self, revision: Revision) -> bool:
        return revision not in self.revisions[:1]

    def refusal_of(self, revision: Revision, ticket: Ticket, now: float) -> Refusal | None:
        """Whether a request that waits in `revision` should stop."""
        workers, target = revision.backend.workers, ticket.target
        if revision not in self.revisions:
            return None if ticket.has_begun and revision.can_run(ticket) else Refusal.TURNED_BACK
        may_lack_a_worker = target.adapter or ticket.may_go_back or ticket.too_small_context
        if not (len(self.revisions) > 1 or may_lack_a_worker) or revision.can_run(ticket):
            return None
        is_lost = ticket.may_go_back and not workers.one_serving(target)
        if target.adapter:
            is_lost = target.adapter not in revision.catalog.targets or bool(workers.adapter_problem(target))
        if is_lost or self.other_for(revision, ticket):
            return Refusal.TURNED_BACK
        outage_s = revision.config.outage_s
        return Refusal.OUTAGE if outage_s is not None and now - ticket.arrival > outage_s else None
