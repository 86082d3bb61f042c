"""Holds tenants' limits over all routers.

One router keeps the books, and the others have a copy that is at most half a second old. A router admits a
request by its copy only while what it has not yet reported stays a small part of the limit. Otherwise it
asks the keeper. So small limits are exact, and large ones cost no message for each request.

The keeper is the oldest router, and an endpoint's go before a service's, since they reach the routers of all
its services. A router that is asked, and has a keeper of its own, passes the question on. A new keeper is
told what each copy holds, so the books outlive any one router.

Routers that lose each other cannot know what the others admit. Each group then uses the part of every limit
that matches its part of the routers.
"""

import asyncio
import functools
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tailcut.router.admit.quota import MINUTE_S, NOTHING, Books, Claim, Use
from tailcut.router.peers import messages
from tailcut.router.peers.link import BEAT_S, Link, RouterRank
from tailcut.router.peers.mesh import Mesh

_UNREPORTED_SHARE = 0.04
"""The part of a limit that all routers together may admit in one beat without asking. They hear the outcome a
beat later, so twice this much can be admitted in error."""
_ACCOUNTS_IN_A_MESSAGE = 4000
"""This keeps a message well under the limit of a link."""

log = logging.getLogger(__name__)


class _Question(NamedTuple):
    claim: Claim
    asker: Link | None
    """None for one of this router's own requests."""
    answer: Callable[[Use], None]


def _in_parts(uses: dict[str, Use]) -> Iterator[dict[str, Use]]:
    """There is at least one part."""
    items = list(uses.items())
    for start in range(0, len(items) or 1, _ACCOUNTS_IN_A_MESSAGE):
        yield dict(items[start : start + _ACCOUNTS_IN_A_MESSAGE])


class Quotas:
    """One router's part in the books. It listens to every mesh of that router."""

    def __init__(self, meshes: Callable[[], Iterable[Mesh]], *, is_endpoints: bool) -> None:
        self.rank: RouterRank = (not is_endpoints, time.time(), os.urandom(8).hex())
        self.books = Books()
        self._meshes = meshes
        self._ranks: dict[Link, RouterRank] = {}
        """Of the routers that this one has dialled."""
        self._others = 0
        self.keeper: Link | None = None
        """None while this router keeps the books."""
        self._running: dict[Link | None, Counter[str]] = {None: Counter()}
        """The requests of each router that asks this one, by account. This router's own are under None."""
        self._unreported: dict[str, Use] = {}
        self._changed: set[str] = set()
        """The accounts of which those that ask this router have not had the latest."""
        self._questions: dict[int, _Question] = {}
        self._numbers = itertools.count()

    # What a request calls.

    async def admit(self, claim: Claim) -> Use:
        """Returns what is lacking. If that is nothing, the claim has been spent, and must be settled."""
        if self._can_decide(claim):
            return self._decide(claim, None)
        verdict: asyncio.Future[Use] = asyncio.get_running_loop().create_future()
        self._ask(_Question(claim, None, verdict.set_result))
        try:
            return await asyncio.shield(verdict)
        except asyncio.CancelledError:
            verdict.add_done_callback(functools.partial(self._give_back, claim))
            raise

    def _give_back(self, claim: Claim, verdict: asyncio.Future[Use]) -> None:
        if verdict.result() == NOTHING:
            self.settle(claim, 0)

    def settle(self, claim: Claim, tokens_s: float) -> None:
        """Ends a request, and charges `tokens_s` in place of what was claimed."""
        self._spend(claim.account, Use(0, tokens_s - claim.use.tokens_s, -claim.use.running), None)
        if self.keeper is None:
            return
        # A client that keeps to its maxConcurrent may send its next request to another router at once.
        is_near_limit = 2 * self.books.used(claim.account, time.monotonic()).running > claim.most_running > 0
        if is_near_limit or not self._is_small(self._unreported[claim.account], claim):
            self._report()

    def _is_small(self, use: Use, claim: Claim) -> bool:
        share = _UNREPORTED_SHARE / max(1, self._others)
        most_s = share * MINUTE_S
        return max(abs(use.requests_s), abs(use.tokens_s)) <= most_s and (
            abs(use.running) <= share * claim.most_running
        )

    def _can_decide(self, claim: Claim) -> bool:
        if self.keeper is None:
            return True
        is_small = self._is_small(self._unreported.get(claim.account, NOTHING).plus(claim.use), claim)
        return is_small and self.books.lack(claim, time.monotonic()) == NOTHING

    def _decide(self, claim: Claim, asker: Link | None) -> Use:
        if (lack := self.books.lack(claim, time.monotonic())) == NOTHING:
            self._spend(claim.account, claim.use, asker)
        return lack

    def _spend(self, account: str, use: Use, spender: Link | None) -> None:
        self.books.spend(account, use, time.monotonic())
        self._changed.add(account)
        if spender in self._running:
            self._running[spender][account] += use.running
        if self.keeper:
            self._unreported[account] = self._unreported.get(account, NOTHING).plus(use)

    def _ask(self, question: _Question) -> None:
        if question.asker not in self._running:
            return  # it has gone, and asks its next keeper
        if self.keeper is None or self._can_decide(question.claim):
            question.answer(self._decide(question.claim, question.asker))
        else:
            self._report()
            self._questions[number := next(self._numbers)] = question
            self.keeper.send(messages.Ask(number, question.claim))

    def _report(self) -> None:
        if self.keeper and self._unreported:
            for part in _in_parts(self._unreported):
                self.keeper.send(messages.Spent(part))
            self._unreported = {}

    # What the links bring.

    def opened(self, link: Link) -> None:
        if link.is_dialled and link.other and link.other.router:
            self._ranks[link] = link.other.router
            self._choose_keeper()

    def closed(self, link: Link) -> None:
        self._close_books_of(link)
        if self._ranks.pop(link, None):
            self._choose_keeper()

    def heard(self, link: Link, message: messages.Aside) -> None:
        match message:
            case messages.KeepMyBooks(used):
                self._open_books_of(link, used)
            case messages.CloseMyBooks():
                self._close_books_of(link)
            case messages.Spent(uses) if link in self._running:
                for account, use in uses.items():
                    self._spend(account, use, link)
            case messages.Ask(number, claim):
                self._ask(_Question(claim, link, functools.partial(self._send_verdict, link, message)))
            case messages.Verdict(number, lack, used) if number in self._questions:
                self._take_verdict(self._questions.pop(number), lack, used)
            case messages.Standing(used) if link is self.keeper:
                self._take_standing(used)

    def _send_verdict(self, link: Link, ask: messages.Ask, lack: Use) -> None:
        link.send(messages.Verdict(ask.number, lack, self.books.used(ask.claim.account, time.monotonic())))

    def _take_verdict(self, question: _Question, lack: Use, used: Use) -> None:
        account, use, _ = question.claim
        self._take_standing({account: used})
        if lack == NOTHING and question.asker in self._running:
            self._running[question.asker][account] += use.running
        elif lack == NOTHING:  # whoever asked has gone
            self._spend(account, NOTHING.plus(use, -1), question.asker)
        question.answer(lack)

    def _take_standing(self, used: dict[str, Use]) -> None:
        now = time.monotonic()
        for account, use in used.items():
            self.books.set(account, use, now)
            self.books.spend(account, self._unreported.get(account, NOTHING), now)
        self._changed.update(used)

    def _open_books_of(self, link: Link, used: dict[str, Use]) -> None:
        """Of two counts of one bucket, the larger is right: the other router has not heard of everything."""
        now = time.monotonic()
        if link not in self._running:
            self._running[link] = Counter()
            self._changed.update(self.books.accounts)
        for account, theirs in used.items():
            more = theirs.plus(self.books.used(account, now), -1)
            share = self.books.share  # these amounts have been scaled by it once already
            missed = Use(share * max(0.0, more.requests_s), share * max(0.0, more.tokens_s), theirs.running)
            self._spend(account, missed, link)

    def _close_books_of(self, link: Link) -> None:
        for account, running in self._running.pop(link, Counter()).items():
            self._spend(account, Use(running=-running), link)

    def _choose_keeper(self) -> None:
        self._count_routers()
        older = {link: rank for link, rank in self._ranks.items() if rank < self.rank}
        if (keeper := min(older, key=older.__getitem__, default=None)) is self.keeper:
            return
        if self.keeper:
            self.keeper.send(messages.CloseMyBooks())
        self.keeper, self._unreported = keeper, {}
        now, running = time.monotonic(), sum(self._running.values(), Counter[str]())
        own = {
            name: self.books.used(name, now)._replace(running=running[name]) for name in self.books.accounts
        }
        for account, use in own.items():
            self.books.set(account, use, now)
        if keeper:
            for part in _in_parts(own):
                keeper.send(messages.KeepMyBooks(part))
        unanswered, self._questions = self._questions, {}
        for question in unanswered.values():
            self._ask(question)

    def _count_routers(self) -> None:
        meshes = list(self._meshes())
        lost = set().union(*(mesh.lost for mesh in meshes)).difference(*(mesh.reached for mesh in meshes))
        self._others = len(set(self._ranks.values()))
        share = (1 + self._others) / (1 + self._others + len(lost))
        if share != self.books.share and self.books.accounts:
            log.warning(
                "%d routers are out of reach, so %.0f%% of each limit applies", len(lost), 100 * share
            )
        self.books.share = share

    async def keep_in_step(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            self._count_routers()
            self._report()
            changed, self._changed, now = self._changed, set(), time.monotonic()
            if changed and (askers := [link for link in self._running if link]):
                for part in _in_parts({account: self.books.used(account, now) for account in changed}):
                    for link in askers:
                        link.send(messages.Standing(part))
