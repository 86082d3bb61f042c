"""The part of a spec that a router needs. A change to any other field leaves routers running."""

from typing import Self

from pydantic import BaseModel

from tailcut.core.spec import DEFAULT_POOLS, Routing, Spec


class PoolRoute(BaseModel):
    name: str
    up_to_tokens: int | None
    slots: int


class RouterConfig(BaseModel):
    model: str | None
    """None when it is learned from the workers."""
    pools: list[PoolRoute]
    routing: Routing

    @classmethod
    def of(cls, spec: Spec) -> Self:
        pools = [
            PoolRoute(name=p.name, up_to_tokens=p.up_to_tokens, slots=spec.slots_of(p)) for p in spec.pools
        ]
        routing = spec.router.model_dump(by_alias=True, include=set(Routing.model_fields))
        return cls(model=spec.model, pools=pools, routing=Routing.model_validate(routing))

    @classmethod
    def default(cls, slots: int = 8) -> Self:
        pools = [PoolRoute(name=p.name, up_to_tokens=p.up_to_tokens, slots=slots) for p in DEFAULT_POOLS]
        return cls(model=None, pools=pools, routing=Routing.model_validate({}))

    def home(self, tokens: int) -> int:
        """Index of the pool that is home to an answer of this length."""
        for index, pool in enumerate(self.pools):
            if pool.up_to_tokens and tokens <= pool.up_to_tokens:
                return index
        return len(self.pools) - 1
