"""Gives the need that a pool cannot meet to the pools that can serve its requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class PoolNeed:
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


def spill(needs: Mapping[str, PoolNeed]) -> None:
    """Raises the need of those that take work, and holds every need to its `most`.

    A pool that lacks GPUs keeps asking for them, since nodes may be on their way. Others may lack the same
    GPUs, so they take its work a replica at a time, and stop at their own first pod that gets none.
    """
    for pool in needs.values():
        can_have = min(pool.most, pool.asked - pool.stuck) if pool.stuck else pool.most
        pool.unmet = max(0.0, pool.need - can_have)
    for name, giver in needs.items():
        moved = 0.0
        for other, taker in reversed(list(needs.items())):
            room = (
                min(taker.most, taker.asked + (not taker.stuck)) if giver.stuck or taker.stuck else taker.most
            )
            taken = min(giver.unmet, room - taker.need, giver.need * giver.fitting.get(other, 0.0) - moved)
            if other != name and not taker.unmet and taken > 0:
                taker.need += taken
                giver.unmet -= taken
                moved += taken
                giver.taken_by.append(other)
    for pool in needs.values():
        pool.need = min(pool.need, pool.most)
