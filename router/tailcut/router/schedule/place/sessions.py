"""Which replica served each conversation last. No header is needed for that.

A turn begins with the whole of the prompt before it, so the last key of each prompt is remembered, with its
replica. A later prompt that contains that key is the next turn, and takes the entry over. So a prompt that
many requests share, such as a system prompt, makes no session. A client's own name for the session stands in
where its history has been rewritten, or cannot be read.
"""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.fits import Ratio
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.ticket import Ticket

_LIVE_FOR_S = 300.0
"""A session is taken to be over after a pause this long."""
_FADES_OVER_S = 40.0
"""The longer a session has paused, the less its cache is worth. Most agents' pauses are far shorter."""
_MOST_REMEMBERED = 100_000
KEPT_SHARE = 0.9
"""A turn has kept its cache if it finds this much of its history. Sizes are only estimates."""
_MEMORY = 100
"""In requests, for the two shares below."""


@dataclass(slots=True, eq=False)
class _Session:
    replica: str
    tenant: str
    tokens: int
    """Of its latest prompt."""
    at: float
    """When its latest turn started."""
    keys: set[int]
    worth_tokens: float
    """What it added to its replica's active tokens then."""
    has_had_turns: bool


class Sessions:
    """The scheduler tells it of every standard request. Replicas go by name."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[int, _Session] = OrderedDict()
        self._live: OrderedDict[_Session, None] = OrderedDict()
        """Those that are known to be sessions, by a second turn or a name, the least recent first."""
        self._active: dict[str, tuple[float, float]] = {}
        """Each replica's `active_tokens`, and when that was."""
        self._running: dict[int, Booking] = {}
        """By its session's name. A new prompt under that name is then another agent's, and no later turn."""
        self.turn_share = Ratio(0.0, _MEMORY)
        """Of recent prompt tokens: those that were in later turns."""
        self.evicted_share = Ratio(0.0, _MEMORY)
        """Of recent later turns: those that did not find their history."""
        self.turns = Counter({"kept": 0, "moved": 0, "evicted": 0})
        """Later turns, by what became of their history."""

    def _continued_by(self, ticket: Ticket) -> _Session | None:
        """The session whose latest prompt this one begins with. An equal prompt is a retry of a turn."""
        for key, tokens in reversed(ticket.prefix):
            session = self._by_key.get(key)
            if not session or session.tenant != ticket.tenant:
                continue
            if tokens < ticket.prefix[-1][1] or session in self._live:
                return session
        return None

    def active_tokens(self, replica: str, now: float) -> float:
        """The history that its sessions are likely to come back for."""
        tokens, at = self._active.get(replica, (0.0, now))
        return max(0.0, tokens) * math.exp((at - now) / _FADES_OVER_S)

    def arrived(self, booking: Booking) -> None:
        ticket = booking.ticket
        if session := self._continued_by(ticket):
            booking.session_on = session.replica
            booking.history_tokens = min(session.tokens, ticket.prompt_tokens)
        elif (named := self._by_key.get(ticket.session)) and ticket.session not in self._running:
            booking.session_on = named.replica

    def started(self, booking: Booking, replica: Replica, now: float) -> None:
        ticket, tokens = booking.ticket, booking.ticket.prompt_tokens
        booking.has_moved = booking.session_on not in ("", replica.name)
        if ticket.session:
            self._running[ticket.session] = booking
        if before := self._continued_by(ticket):
            self._forget(before)
        self.turn_share.observe(tokens if before else 0, tokens or 1)
        keys = set(filter(None, (ticket.prefix[-1][0] if ticket.prefix else 0, ticket.session)))
        for key in keys:
            self._take_away(key)
        if not keys or ticket.ends_session:
            return
        # A first prompt may be all that its client ever sends.
        worth_tokens = tokens if before else tokens * self.turn_share.value
        session = _Session(replica.name, ticket.tenant, tokens, now, keys, worth_tokens, bool(before))
        self._active[replica.name] = self.active_tokens(replica.name, now) + worth_tokens, now
        self._by_key.update(dict.fromkeys(keys, session))
        if before or ticket.session:
            self._live[session] = None
        while len(self._by_key) > _MOST_REMEMBERED:
            self._forget(next(iter(self._by_key.values())))

    def _take_away(self, key: int) -> None:
        """A session that loses its name keeps its prompt's key, since parallel subagents share one name."""
        if session := self._by_key.pop(key, None):
            session.keys.remove(key)
            if not session.has_had_turns:
                self._live.pop(session, None)
            if not session.keys:
                self._forget(session)

    def _forget(self, session: _Session) -> None:
        for key in session.keys:
            del self._by_key[key]
        self._live.pop(session, None)
        if active := self._active.get(session.replica):
            tokens, at = active
            faded_tokens = session.worth_tokens * math.exp((session.at - at) / _FADES_OVER_S)
            self._active[session.replica] = tokens - faded_tokens, at

    def answered(self, booking: Booking, cached_tokens: float, *, is_reported: bool) -> None:
        """`cached_tokens` is only the router's belief, unless the engine has reported it."""
        if not booking.history_tokens:
            return
        is_lost = cached_tokens < KEPT_SHARE * booking.history_tokens
        self.evicted_share.observe(is_lost, 1)
        if is_reported:
            self.turns["kept" if not is_lost else "moved" if booking.has_moved else "evicted"] += 1

    def ended(self, booking: Booking) -> None:
        if self._running.get(booking.ticket.session) is booking:
            del self._running[booking.ticket.session]

    def end_idle(self, now: float) -> None:
        """Call it about once a second."""
        while (oldest := next(iter(self._live), None)) and now - oldest.at > _LIVE_FOR_S:
            del self._live[oldest]
        self._active = {name: each for name, each in self._active.items() if now - each[1] < _LIVE_FOR_S}

    def live(self) -> Counter[str]:
        """How many sessions are not yet over, by replica."""
        return Counter(session.replica for session in self._live)
