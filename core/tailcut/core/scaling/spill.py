"""Gives the need that a pool cannot meet to the pools that can serve its requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Claim:
    """One pool's need, in replicas, and how much it could have."""

    need: float
    most: int
    """Its maxReplicas."""
    asked: int
    stuck: int
    """Of those asked for, the ones that have no GPU."""
    fitting: Mapping[str, float]
    """The share of its work that each pool could serve."""
    taken_by: list[str] = field(default_factory=list)
    unmet: float = 0.0


def spill(claims: Mapping[str, Claim]) -> None:
    """Raises the need of those that take work, and holds every need to its `most`.

    A pool that lacks GPUs keeps asking for them, since nodes may be on their way. Others may lack the same
    GPUs, so they take its work a replica at a time, and stop at their own first pod that gets none.
    """
    for claim in claims.values():
        can_have = min(claim.most, claim.asked - claim.stuck) if claim.stuck else claim.most
        claim.unmet = max(0.0, claim.need - can_have)
    for name, claim in claims.items():
        moved = 0.0
        for other, taker in reversed(list(claims.items())):
            room = (
                min(taker.most, taker.asked + (not taker.stuck)) if claim.stuck or taker.stuck else taker.most
            )
            taken = min(claim.unmet, room - taker.need, claim.need * claim.fitting.get(other, 0.0) - moved)
            if other != name and not taker.unmet and taken > 0:
                taker.need += taken
                claim.unmet -= taken
                moved += taken
                claim.taken_by.append(other)
    for claim in claims.values():
        claim.need = min(claim.need, claim.most)
