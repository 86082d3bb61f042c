"""How many of a model's replicas can be lent whole to flex work.

Standard work that spreads over every replica leaves little room on any. So it keeps off a few of them, and
goes there only when it would otherwise have to wait. That has a price: the rest are busier, and cache less.
An answer on a replica that spends the share u of its time on others takes 1 / (1 - u) times as long.
"""

import math

from tailcut.router.schedule.costs.fits import GRACE_S, Ratio

_MEMORIES_S = (2.0, 15.0)
"""The spans of two means of the load. The higher counts: one follows a burst, and the other outlasts it."""
_IDLE_AFTER_S = 10.0
"""After this long with no standard request, every replica may be lent. Shorter gaps are usual in traffic."""
_CACHE_COLD_AFTER_S = 300.0
"""A session that has been silent this long is taken to be over, so its cache is no longer worth keeping."""
_STEADY_FOR_S = 5.0
"""After a replica is taken back, none is lent for this long: each change loses some flex work."""
_FORESEEN_SHARE = 0.5
"""Lending may use this share of the allowed slowdown. The rest is for bursts, which no mean shows."""


class Lending:
    """Follows the standard work of one model."""

    def __init__(self, slowdown: float) -> None:
        self._slowdown = slowdown
        self._loads = [0.0] * len(_MEMORIES_S)
        self._arrived_at = -math.inf
        self._cache_worth = Ratio(0.0, 100)
        self._caches_filled = 0.0
        """How many replicas' caches the prompts of about the last _CACHE_COLD_AFTER_S would fill."""
        self._lent = 0
        self._fell_at = -math.inf

    def _decayed(self, now: float) -> list[float]:
        idle_s = now - self._arrived_at
        return [load * math.exp(-idle_s / s) for load, s in zip(self._loads, _MEMORIES_S, strict=True)]

    def arrived(self, work_s: float, cache_share: float, now: float) -> None:
        """`cache_share` is how much of one replica's cache its new tokens take."""
        kept = math.exp((self._arrived_at - now) / _CACHE_COLD_AFTER_S)
        self._caches_filled = kept * self._caches_filled + cache_share
        self._loads = [load + work_s / s for load, s in zip(self._decayed(now), _MEMORIES_S, strict=True)]
        self._arrived_at = now

    def answered(self, saved_s: float, took_s: float) -> None:
        """`saved_s` is the prefill that a cache hit spared a standard request."""
        self._cache_worth.observe(saved_s, GRACE_S + took_s)

    def _cache_loss(self, now: float) -> float:
        """The slowdown if flex work pushed everything out of every cache."""
        return self._cache_worth.value if now - self._arrived_at < _CACHE_COLD_AFTER_S else 0.0

    def can_share_caches(self, now: float) -> bool:
        return self._cache_loss(now) <= self._slowdown

    def _most(self, replicas: int, running: float, now: float) -> int:
        if not running and now - self._arrived_at > _IDLE_AFTER_S and self.can_share_caches(now):
            return replicas
        load, lent = max(running, *self._decayed(now)), 0
        while (kept := replicas - lent - 1) > load:
            busier = (1 - load / replicas) / (1 - load / kept) - 1
            cache_lost = 1 - kept / min(replicas, max(kept, self._caches_filled))
            if busier + self._cache_loss(now) * cache_lost >= _FORESEEN_SHARE * self._slowdown:
                break
            lent += 1
        return lent

    def update(self, replicas: int, running: float, now: float) -> int:
        """Returns how many to lend. `running` is the slots that standard work holds, in replicas."""
        most = self._most(replicas, running, now)
        if most < self._lent:
            self._fell_at = now
        if most < self._lent or now - self._fell_at > _STEADY_FOR_S:
            self._lent = most
        return self._lent
