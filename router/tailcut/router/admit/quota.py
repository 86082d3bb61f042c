"""How much of its limits each tenant has used. Nothing here does I/O or reads a clock.

A limit for a minute is a bucket that holds one minute's worth, and refills evenly. Use is counted as the
seconds that the bucket needs to refill: 250 tokens of 1,000 a minute are 15 seconds. So whoever keeps the
books need not know the limits.
"""

from typing import NamedTuple

MINUTE_S = 60.0
_ROUNDING_S = 1e-6


class Use(NamedTuple):
    """An amount of each of the three limits."""

    requests_s: float = 0.0
    tokens_s: float = 0.0
    running: int = 0

    def plus(self, other: "Use", times: int = 1) -> "Use":
        return Use(
            self.requests_s + times * other.requests_s,
            self.tokens_s + times * other.tokens_s,
            self.running + times * other.running,
        )


NOTHING = Use()


class Claim(NamedTuple):
    """What one request needs in order to be admitted."""

    account: str
    """Whose use it counts as."""
    use: Use
    most_running: int
    """Its key's `maxConcurrent`, or 0 if there is none."""


class Books:
    """What each account has used, as far as this router knows."""

    def __init__(self) -> None:
        self._accounts: dict[str, tuple[float, float, int]] = {}
        """When each bucket will be full again, and how many requests run."""
        self.share = 1.0
        """The part of each limit that may be used. It is below 1 while other routers are out of reach."""

    @property
    def accounts(self) -> list[str]:
        return list(self._accounts)

    def used(self, account: str, now: float) -> Use:
        requests_full_at, tokens_full_at, running = self._accounts.get(account, (now, now, 0))
        return Use(max(0.0, requests_full_at - now), max(0.0, tokens_full_at - now), running)

    def set(self, account: str, used: Use, now: float) -> None:
        self._accounts[account] = now + used.requests_s, now + used.tokens_s, used.running

    def spend(self, account: str, use: Use, now: float) -> None:
        """A negative amount gives back."""
        requests_full_at, tokens_full_at, running = self._accounts.get(account, (now, now, 0))
        self._accounts[account] = (
            max(now, requests_full_at) + use.requests_s / self.share,
            max(now, tokens_full_at) + use.tokens_s / self.share,
            running + use.running,
        )

    def lack(self, claim: Claim, now: float) -> Use:
        """What keeps a claim out: the seconds until each bucket has room, and the requests that must end.

        A claim that is larger than this router's share still gets in once nothing else is in use.
        """
        used, use = self.used(claim.account, now), claim.use
        most_running = max(use.running, int(claim.most_running * self.share))
        return Use(
            _wait_s(used.requests_s, use.requests_s / self.share),
            _wait_s(used.tokens_s, use.tokens_s / self.share),
            max(0, used.running + use.running - most_running) if claim.most_running else 0,
        )


def _wait_s(used_s: float, more_s: float) -> float:
    wait_s = used_s + min(more_s, MINUTE_S) - MINUTE_S
    return wait_s if more_s and wait_s > _ROUNDING_S else 0.0
