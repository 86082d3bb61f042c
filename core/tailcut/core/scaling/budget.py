"""Shares one GPU budget among services. It is pure: the operator, `tailcut up` and the simulator all call it.

1. Minimum replicas come first, and then one replica for each service that has any need at all.
2. The rest goes by priority, a replica at a time, to whichever service is furthest from its need. One that
   already has the replica keeps it unless another lacks far more, since a move costs a start.
3. What nobody needs stays where it is, until its own autoscaler lets it go.
4. GPUs change hands only once their pods have gone.
"""

from collections.abc import Mapping
from dataclasses import dataclass

_ADVANTAGE_OF_HAVING = 1.3


@dataclass(frozen=True)
class Claim:
    """One service's, in GPUs."""

    priority: int
    least: int
    need: float
    """With its headroom."""
    wanted: int
    """What its autoscaler has asked for."""
    held: int
    """What its pods have, those that are leaving or on trial included."""
    step: int = 1
    """Of one replica."""


def _lack(claim: Claim, granted: int) -> float:
    return claim.need / granted * (_ADVANTAGE_OF_HAVING if granted < claim.wanted else 1)


def shares(budget: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    """The most GPUs that each autoscaler may ask for."""
    granted = {name: claim.least for name, claim in claims.items()}

    def fits(name: str) -> bool:
        return sum(granted.values()) + claims[name].step <= budget

    for name in sorted(claims, key=lambda name: (claims[name].priority, not claims[name].wanted, name)):
        if claims[name].need and not granted[name] and fits(name):
            granted[name] += claims[name].step
    while lacking := [
        name for name, claim in claims.items() if 0 < granted[name] < claim.need and fits(name)
    ]:
        first = min(lacking, key=lambda name: (claims[name].priority, -_lack(claims[name], granted[name])))
        granted[first] += claims[first].step
    while keeping := [name for name, claim in claims.items() if granted[name] < claim.wanted and fits(name)]:
        first = max(keeping, key=lambda name: claims[name].need / (granted[name] + claims[name].step))
        granted[first] += claims[first].step
    free = budget - sum(max(claim.held, claim.wanted) for claim in claims.values())
    for name in sorted(claims, key=lambda name: (claims[name].priority, claims[name].wanted)):
        more = min(granted[name] - claims[name].wanted, max(0, free))
        granted[name] = max(claims[name].least, claims[name].wanted + more)
        free -= max(0, more)
    return granted
