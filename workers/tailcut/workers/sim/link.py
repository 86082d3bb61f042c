"""The link over which a simulated replica receives KV."""

from tailcut.workers.sim.profile import Profile

_LATENCY_S = 0.01
"""What any transfer takes, however small. Other transfers go on meanwhile."""


class Link:
    """Transfers share it by taking turns, in the order in which they began."""

    def __init__(self, profile: Profile) -> None:
        self.seconds_per_token = profile.kv_bytes / (profile.link_gigabytes_per_second * 1e9)
        self._busy_until = 0.0

    def transfer(self, tokens: int, now: float) -> float:
        """Returns the time at which the KV of these tokens has arrived."""
        self._busy_until = max(now, self._busy_until) + tokens * self.seconds_per_token
        return self._busy_until + _LATENCY_S
