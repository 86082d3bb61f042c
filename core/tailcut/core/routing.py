"""The part of a spec that a router needs. A change to any other field leaves routers running."""

from typing import Self

from pydantic import BaseModel

from tailcut.core.scaling import target_of
from tailcut.core.spec import Routing, Spec


class PoolRoute(BaseModel):
    name: str
    up_to_tokens: int | None
    slots: int
    auto: bool = False
    """The router moves `up_to_tokens` as it sees the traffic."""
    context_tokens: int | None = None
    model: str = ""
    """Empty for the service's own."""


class RouterConfig(BaseModel):
    model: str | None
    """None when it is learned from the workers."""
    pools: list[PoolRoute]
    routing: Routing
    objective: tuple[str, float]
    """What is measured, and its p95 in seconds."""
    learn: bool = True
    outage_s: float | None = None
    """How long a request waits while no worker serves, where nothing would start one."""

    @classmethod
    def of(cls, spec: Spec) -> Self:
        pools = [
            PoolRoute(
                name=pool.name,
                up_to_tokens=bound,
                slots=spec.slots_of(pool),
                auto=pool.up_to_tokens == "auto",
                context_tokens=spec.engine_of(pool).context_length,
                model="" if spec.model_of(pool) == spec.model else spec.model_of(pool),
            )
            for pool, bound in zip(spec.pools, _first_bounds(spec), strict=True)
        ]
        routing = Routing.model_validate(
            spec.router.model_dump(by_alias=True, include=set(Routing.model_fields))
        )
        return cls(
            model=spec.model,
            pools=pools,
            routing=routing,
            objective=target_of(spec.objective),
            learn=spec.predictor.learn,
        )

    @classmethod
    def default(cls, slots: int = 8) -> Self:
        return cls.of(Spec.model_validate({"model": "any", "engine": {"slots": slots}}))

    def home(self, tokens: int) -> int:
        """Index of the pool whose range holds an answer of this length."""
        for index, pool in enumerate(self.pools):
            if pool.up_to_tokens and tokens <= pool.up_to_tokens:
                return index
        return len(self.pools) - 1

    def home_for(self, tokens: int, context_tokens: int, model: str | None) -> int:
        """The first pool from `home` on that has room for the request, and runs `model` if one is given."""
        allowed = [index for index, pool in enumerate(self.pools) if model in (None, pool.model)]
        for index in range(self.home(tokens), len(self.pools)):
            if index in allowed and context_tokens <= (self.pools[index].context_tokens or context_tokens):
                return index
        return allowed[-1]


def _first_bounds(spec: Spec) -> list[int | None]:
    """An automatic bound starts at 64, or at eight times the one before, and below any fixed one after it."""
    bounds: list[int | None] = []
    for index, pool in enumerate(spec.pools):
        later = [p.up_to_tokens // 2 for p in spec.pools[index:] if isinstance(p.up_to_tokens, int)]
        before = (bounds[-1] or 0) if bounds else 0
        automatic = max(before + 1, min([8 * before or 64, *later]))
        bounds.append(automatic if pool.up_to_tokens == "auto" else pool.up_to_tokens)
    return bounds
