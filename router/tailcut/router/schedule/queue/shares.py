"""Tenants' fair shares of GPU time, by start-time fair queueing.

A tenant is charged an estimate when its request starts, and the difference when it ends. The one that has
been charged least goes next. One that uses less than its share builds up a little credit, and no more. Each
band of the queue keeps its own accounts, since its tenants compete only with each other.
"""

import heapq

Band = tuple[int, int]
"""A priority, and the class of an objective."""
Account = tuple[Band, str]
"""A band and a tenant."""

_MOST_CREDIT_S = 10.0
"""The most GPU time that a light tenant saves up. With none, each of its large requests would put its next
ones behind a flood. With no limit, it could later starve the others."""
_MOST_ACCOUNTS = 20_000
"""Clients may make up tenants' names, so the accounts are limited. Those least ahead are forgotten."""


class Shares:
    """The seconds of GPU time that each account has been charged."""

    def __init__(self) -> None:
        self._charged: dict[Account, float] = {}
        self._levels: dict[Band, float] = {}
        """The most that a tenant had been charged when it was served, by band."""

    def charged_s(self, account: Account) -> float:
        return max(self._levels.get(account[0], 0.0) - _MOST_CREDIT_S, self._charged.get(account, 0.0))

    def served(self, account: Account, seconds: float) -> None:
        self._levels[account[0]] = max(self._levels.get(account[0], 0.0), self.charged_s(account))
        self.settle(account, seconds)

    def settle(self, account: Account, seconds: float) -> None:
        self._charged[account] = self.charged_s(account) + seconds
        if len(self._charged) > _MOST_ACCOUNTS:
            self._forget_those_least_ahead()

    def _forget_those_least_ahead(self) -> None:
        def lead_s(account: Account) -> float:
            return self._charged[account] - self._levels.get(account[0], 0.0)

        kept = heapq.nlargest(_MOST_ACCOUNTS // 4, self._charged, key=lead_s)
        self._charged = {account: self._charged[account] for account in kept}
        self._levels = {band: self._levels.get(band, 0.0) for band, _ in kept}
