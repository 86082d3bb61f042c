"""The link over which one replica receives KV: how fast it is, and what is queued on it.

Nothing is configured. A streamed second leg shows the end of its transfer by its first token. An unstreamed
one is taken to have arrived once the engine no longer reports it as waiting, and is learned from at its end.

Three things keep a slow link from becoming a disaster:

- A transfer that is overdue raises the estimate at once, before it has ended.
- The transfers that are under way count as a queue, which a new one would wait for.
- A slow link is seldom used, so it could not show that it had recovered. What was learned therefore fades,
  until one of the transfers that would gain most tries it again.
"""

import math
from typing import NamedTuple

_ASSUMED_S_PER_TOKEN = 5e-6
"""About an 8B model's KV at 25 GB/s."""
_ASSUMED_TOKENS = 2000
"""That assumption weighs as much as a transfer of this size, so the jitter of tiny ones says little."""
_LATENCY_S = 0.01
"""Any transfer takes about this long, however small, and holds no other up meanwhile."""
_MEMORY_TRANSFERS = 16
_MEMORY_S = 60.0
"""What was learned fades over this many transfers, and over this time."""
_HELD_BACK_S = 1.0
"""A stream that has its KV and is still silent after this long teaches nothing: an engine may hold a tool
call back until it is whole."""
_OVERDUE_S = 5.0
"""A transfer that is given up sooner than this may have lost only its client, or waited for a handshake."""


class Transfer(NamedTuple):
    """One second leg's KV, on its way."""

    tokens: float
    source: str
    """The URL of the replica that sends it."""
    other_s: float
    """The part of the time to its first token that is not the link's: the engine's prompts and steps."""
    is_seen: bool
    """False where no first token will show its end."""


class Planned(NamedTuple):
    """The KV of a first leg that still runs, and is meant to come over this link."""

    ready_at: float
    tokens: float


class _Sent(NamedTuple):
    transfer: Transfer
    at: float
    queue_s: float
    """How long it was expected to wait for those before it."""


class Link:
    """Its callers name each transfer by any key that they like."""

    def __init__(self) -> None:
        self.under_way: dict[object, _Sent] = {}
        self.planned: dict[object, Planned] = {}
        self._unseen: dict[object, _Sent] = {}
        """The unstreamed ones whose answers have not ended."""
        self._busy_until = 0.0
        self._arrived_at = -math.inf
        self._reported_at = -math.inf
        self._sources: set[str] = set()
        self._seconds = 0.0
        self._tokens = 0.0
        self._learned_at = 0.0

    def _kept_share(self, now: float) -> float:
        return math.exp(min(0.0, self._learned_at - now) / _MEMORY_S)

    def _known_until(self, sent: _Sent, now: float) -> float:
        """The latest time at which it is sure not to have arrived."""
        return now if sent.transfer.is_seen else self._reported_at

    def _link_s(self, sent: _Sent, until: float) -> float:
        """How much of the time until then a transfer has had the link to itself. It may be below zero."""
        return until - max(sent.at + sent.transfer.other_s + _LATENCY_S, self._arrived_at)

    def _overdue_s_per_token(self, now: float) -> float:
        """The least that a token can be taking, given that the oldest transfer has not arrived."""
        if (sent := next(iter(self.under_way.values()), None)) is None:
            return 0.0
        taken_s = self._link_s(sent, self._known_until(sent, now))
        return max(0.0, taken_s) / (sent.transfer.tokens + _ASSUMED_TOKENS)

    def s_per_token(self, now: float) -> float:
        kept = self._kept_share(now)
        seconds = kept * self._seconds + _ASSUMED_TOKENS * _ASSUMED_S_PER_TOKEN
        return max(seconds / (kept * self._tokens + _ASSUMED_TOKENS), self._overdue_s_per_token(now))

    def _tokens_under_way(self) -> float:
        return sum([sent.transfer.tokens for sent in self.under_way.values()])

    def queue_s(self, now: float) -> float:
        """How long a new transfer would wait for those before it."""
        return max(self._busy_until - now, self._overdue_s_per_token(now) * self._tokens_under_way())

    def queue_later_s(self, ready_at: float, now: float) -> float:
        """How long a transfer would wait that is not ready until then. Planned ones may get ahead of it."""
        free_at, s_per_token = now + self.queue_s(now), self.s_per_token(now)
        for planned in sorted(self.planned.values()):
            if planned.ready_at <= ready_at:
                free_at = max(free_at, planned.ready_at) + planned.tokens * s_per_token
        return max(0.0, free_at - ready_at)

    def stalled(self, for_s: float, now: float) -> list[object]:
        """The transfers that have been under way for longer than this."""
        return [key for key, sent in self.under_way.items() if self._known_until(sent, now) - sent.at > for_s]

    def send(self, key: object, transfer: Transfer, now: float) -> None:
        sent = _Sent(transfer, now, self.queue_s(now))
        self._busy_until = now + sent.queue_s + transfer.tokens * self.s_per_token(now)
        self.under_way[key] = sent
        if not transfer.is_seen:
            self._unseen[key] = sent

    def first_token(self, key: object, now: float) -> None:
        sent = self.under_way.get(key)
        if sent and sent.transfer.is_seen:
            self._learn(sent.transfer, self._link_s(sent, now), now)
            self._arrived_at = now
            self._remove(key, now)

    def take_report(self, deferred: int, now: float) -> None:
        """`deferred` is how many requests the engine says wait for KV. They are taken to be the latest."""
        self._reported_at = now
        for key, sent in list(self.under_way.items())[: max(0, len(self.under_way) - deferred)]:
            if not sent.transfer.is_seen or now - sent.at > _HELD_BACK_S:
                self._arrived_at = now
                self._remove(key, now)

    def answered(self, key: object, waited_s: float, now: float) -> None:
        """Learns from an unstreamed answer, which waited this long for its first step."""
        if sent := self._unseen.pop(key, None):
            self._learn(sent.transfer, waited_s - sent.queue_s - _LATENCY_S, now)
            self._remove(key, now)

    def ended(self, key: object, now: float) -> None:
        """A transfer that was given up when overdue still shows the least that it would have taken."""
        self._unseen.pop(key, None)
        if sent := self.under_way.get(key):
            taken_s = self._link_s(sent, self._known_until(sent, now))
            if taken_s > sent.transfer.tokens * _ASSUMED_S_PER_TOKEN + _OVERDUE_S:
                self._sources.add(sent.transfer.source)
                self._learn(sent.transfer, taken_s, now)
            self._remove(key, now)

    def _remove(self, key: object, now: float) -> None:
        if self.under_way.pop(key, None):
            self._busy_until = min(self._busy_until, now + self._tokens_under_way() * self.s_per_token(now))

    def _learn(self, transfer: Transfer, seconds: float, now: float) -> None:
        if transfer.source not in self._sources:  # a pair's first transfer also waits for a handshake
            self._sources.add(transfer.source)
            return
        kept = self._kept_share(now) * (1 - 1 / _MEMORY_TRANSFERS)
        self._seconds = max(0.0, kept * self._seconds + seconds)
        self._tokens = kept * self._tokens + transfer.tokens
        self._learned_at = now
