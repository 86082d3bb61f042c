"""The part of a spec that a router needs. A change to any other field leaves routers running."""

import math
from collections.abc import Collection, Sequence
from typing import Self

from pydantic import BaseModel

from tailcut.core.goal import NO_BOUND_S, Goal
from tailcut.core.spec.pool import Pool
from tailcut.core.spec.roles import Role
from tailcut.core.spec.router import Routing
from tailcut.core.spec.service import BATCH_TOKENS, Spec
from tailcut.core.target import Target


class PoolRoute(BaseModel):
    """A pool, as a router knows it."""

    name: str
    up_to_tokens: int | None
    slots: int
    target: Target
    role: Role | None = None
    auto: bool = False
    """The router moves `up_to_tokens` as it sees the traffic."""
    context_tokens: int | None = None
    speculates: bool = False
    """Its engines decode speculatively, so they refuse some sampling settings."""
    step_tokens: int = BATCH_TOKENS
    """The most of one prompt that a step computes."""
    prefills_at_once: int = 1
    """The long prompts that share a step."""
    gpus: int = 1
    """Of one replica. One that has none counts as one."""
    gpu_price: float | None = None
    """For an hour."""
    hardware: int = 0
    """Pools with the same number should be as fast as each other."""
    spot: bool = False
    finds_slots: bool = False
    """`slots` is only a first guess, for each rank. The router corrects it from its engines' queues."""


class RouterConfig(BaseModel):
    """All that a router is told. Its pools go from the shortest answers to the longest."""

    pools: list[PoolRoute]
    routing: Routing
    objective: tuple[str, float]
    """What is measured, and its p95 in seconds."""
    pace: tuple[float, float] = NO_BOUND_S, NO_BOUND_S
    """The objective's bounds on the time of a token and on the p99 of whole answers, in seconds."""
    learn: bool = True
    uses_shipped_model: bool = True
    outage_s: float | None = None
    """How long a request waits while no worker serves, where nothing would start one."""

    @classmethod
    def of(cls, spec: Spec) -> Self:
        pools = [_route(spec, *each) for each in zip(spec.pools, _first_bounds(spec), strict=True)]
        routing = Routing.model_validate(
            spec.router.model_dump(by_alias=True, include=set(Routing.model_fields))
        )
        return cls(
            pools=pools,
            routing=routing,
            objective=spec.objective.goal()[:2],
            pace=spec.objective.goal()[2:],
            learn=spec.predictor.learn,
            uses_shipped_model=spec.predictor.shipped,
        )

    @classmethod
    def default(cls, slots: int = 8) -> Self:
        return cls.of(Spec.model_validate({"model": "any", "engine": {"slots": slots}}))

    @property
    def goal(self) -> Goal:
        """The service's, which a request has unless its key or a header gives it another."""
        return Goal(*self.objective, *self.pace)

    @property
    def shortest(self) -> PoolRoute:
        return self.pools[0]

    @property
    def longest(self) -> PoolRoute:
        return self.pools[-1]

    @property
    def target(self) -> Target:
        """The service's own, which the longest pool always runs. Other pools may run smaller models."""
        return self.longest.target

    @property
    def decode_pools(self) -> tuple[str, ...]:
        """Their names. With none, nothing is handed off."""
        return tuple(pool.name for pool in self.pools if pool.role == "decode")

    def first_with_lengths_of(self, pool: PoolRoute) -> PoolRoute:
        """Of pools with the same lengths, the first stands for all as the home of a request."""
        if pool.auto or pool.role:
            return pool
        return next(p for p in self.pools if p.up_to_tokens == pool.up_to_tokens and not (p.auto or p.role))

    def home(self, tokens: int) -> PoolRoute:
        """The pool whose range holds an answer of this length."""
        return home_among(self.pools, tokens)

    def pools_for(
        self, context_tokens: float, targets: Collection[Target], *, needs_plain_decoding: bool = False
    ) -> list[PoolRoute]:
        """The pools that run one of `targets` and would take the request, as they are planned.

        If none would, those that come nearest are given: an engine has the last word.
        """
        bases = {target.base for target in targets}
        pools = [pool for pool in self.pools if pool.target in bases]
        if needs_plain_decoding:
            pools = [pool for pool in pools if not pool.speculates] or pools
        needed = min(context_tokens, max((pool.context_tokens or math.inf for pool in pools), default=0))
        return [pool for pool in pools if (pool.context_tokens or math.inf) >= needed]


def home_among(pools: Sequence[PoolRoute], tokens: int) -> PoolRoute:
    """The first whose range reaches an answer of this length, or else the last."""
    return next((pool for pool in pools if tokens <= (pool.up_to_tokens or tokens)), pools[-1])


def _route(spec: Spec, pool: Pool, bound: int | None) -> PoolRoute:
    engine, flags = spec.engine_of(pool), spec.flags_of(pool)
    batch_tokens = flags.number("--max-num-batched-tokens") or engine.batch_tokens or BATCH_TOKENS
    chunk_tokens = flags.number("--long-prefill-token-threshold") or engine.prefill_chunk_tokens
    step_tokens = min(batch_tokens, chunk_tokens or batch_tokens)
    return PoolRoute(
        name=pool.name,
        up_to_tokens=bound,
        slots=spec.slots_of(pool),
        target=Target(spec.name_in(pool)),
        role=pool.role,
        auto=pool.up_to_tokens == "auto",
        context_tokens=spec.context_of(pool),
        speculates=spec.speculates(pool),
        step_tokens=step_tokens,
        prefills_at_once=math.ceil(batch_tokens / step_tokens),
        finds_slots=bool(spec.existing_pods) and not (engine.slots or flags.number("--max-num-seqs")),
        gpus=spec.gpus_of(pool) or engine.width,
        gpu_price=spec.gpu_price_of(pool),
        hardware=spec.hardware_of(pool),
        spot=bool(pool.spot),
    )


def _first_bounds(spec: Spec) -> list[int | None]:
    """An automatic bound starts at 64, or at eight times the one before, and below any fixed one after it.
    A pool with a role and no bound keeps that first one."""
    bounds: list[int | None] = []
    for index, pool in enumerate(spec.pools):
        later = [p.up_to_tokens // 2 for p in spec.pools[index:] if isinstance(p.up_to_tokens, int)]
        before = (bounds[-1] or 0) if bounds else 0
        automatic = max(before + 1, min([8 * before or 64, *later]))
        is_left_out = pool.role and pool.up_to_tokens is None and pool is not spec.pools[-1]
        bounds.append(automatic if pool.up_to_tokens == "auto" or is_left_out else pool.up_to_tokens)
    return bounds
