"""The InferenceService. The CRD and its reference are generated from these models, and `tailcut up -f`
reads a file with them, so a spec means the same on a cluster and on a laptop."""

import math
from itertools import pairwise
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from tailcut.core.ports import WORKER_PORT
from tailcut.core.spec.engine import Engine, EngineSettings, PodSettings
from tailcut.core.spec.flags import Flags
from tailcut.core.spec.objective import Objective, Scaling
from tailcut.core.spec.roles import Role, RolePool, check_roles
from tailcut.core.spec.router import Router
from tailcut.core.spec.section import Duration, Rule, Section, seconds

GROUP = "serving.tailcut.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

_MODEL = r"^[^-\s]\S*$"
Name = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=128)]


class Pool(Section):
    """A group of like replicas."""

    name: str = Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=16)
    """Name of the pool, in status, metrics and replies."""
    up_to_tokens: int | Literal["auto"] | None = None
    """Longest predicted answer for which this pool is home, or auto to follow the traffic. The last pool has
    none, and a pool with a role needs none."""
    role: Role | None = None
    """Its part in a hand-off: a prefill pool computes a prompt, and a decode pool takes the KV and gives the
    answer. Either still serves a request whole where that costs less."""
    model: str | None = Field(None, pattern=_MODEL, max_length=256)
    """A smaller model, which answers the requests predicted into this pool unless a client declines."""
    min_replicas: int = Field(0, ge=0, le=1000)
    """Fewest replicas. At zero, other pools serve this pool's requests."""
    max_replicas: int = Field(4, ge=1, le=1000)
    """Most replicas."""
    engine: EngineSettings | None = None
    """Overrides of the service's engine settings."""
    pod: PodSettings | None = None
    """Overrides of the service's pod settings."""

    rules = (
        Rule(
            "minReplicas must not exceed maxReplicas",
            "self.minReplicas <= self.maxReplicas",
            lambda pool: pool.min_replicas <= pool.max_replicas,
        ),
        Rule(
            "upToTokens must be auto or at least 1",
            "!has(self.upToTokens) || "
            "(type(self.upToTokens) == int ? self.upToTokens > 0 : self.upToTokens == 'auto')",
            lambda pool: not isinstance(pool.up_to_tokens, int) or pool.up_to_tokens > 0,
        ),
        Rule(
            "a pool with a role must run the service's own model",
            "!(has(self.role) && has(self.model))",
            lambda pool: not (pool.role and pool.model),
        ),
        Rule("a pool cannot be named router", "self.name != 'router'", lambda pool: pool.name != "router"),
    )


class ExistingPods(Section):
    """Engines that already run, and that someone else starts and stops."""

    match_labels: dict[str, str] = Field(min_length=1)
    """The labels of their pods, in this namespace."""
    port: int = Field(WORKER_PORT, ge=1, le=65535)
    """The port of their OpenAI API."""


class Adapter(Section):
    """A LoRA adapter of the service's own model."""

    name: Name
    """What clients call it."""
    source: str = Field(pattern=_MODEL, max_length=256)
    """Its Hugging Face id, or its path in the engine's container. Give changed weights a new source."""


class Rollout(Section):
    """How a change to the weights, the engine or the pods reaches the workers."""

    canary_percent: int = Field(100, ge=0, le=100)
    """The share of conversations for a new revision. Below 100, the rollout holds there."""
    ready_within: Duration = "1h"
    """How long a new pod may take to serve before the rollout fails."""


class PredictorSettings(Section):
    """Where the predictor's files are, and whether it learns."""

    config_map: str | None = None
    """ConfigMap that holds a trained predictor's files. A change swaps in while routers run."""
    claim: str | None = None
    """PersistentVolumeClaim that holds them instead."""
    path: str | None = Field(None, pattern=r"^[A-Za-z0-9_-][A-Za-z0-9_./-]*$")
    """Their folder within that claim. Default: its root."""
    learn: bool = True
    """Recalibrate and retrain on the traffic served. false pins the predictor as it is."""
    shipped: bool = True
    """false leaves the shipped model unused: with no other, every answer is expected alike until it has
    learned."""
    state_claim: str | None = None
    """PersistentVolumeClaim on which what was learned survives a restart."""

    rules = (
        Rule(
            "give configMap or claim, not both",
            "!(has(self.configMap) && has(self.claim))",
            lambda it: not (it.config_map and it.claim),
        ),
    )


MAX_POOLS = 8
_FIXED = "has(self.pools[{0}].upToTokens) && type(self.pools[{0}].upToTokens) == int"
_ASCENDING = " && ".join(
    f"(size(self.pools) < {j + 1} || "
    f"(has(self.pools[{j - 1}].upToTokens) || has(self.pools[{j - 1}].role)) && "
    f"(!({_FIXED.format(j)}) || "
    f"[{', '.join(map(str, range(j)))}].all(i, !({_FIXED.format('i')}) || "
    f"self.pools[i].upToTokens < self.pools[{j}].upToTokens)))"
    for j in range(1, MAX_POOLS)
)


def _ascending(pools: list[Pool]) -> bool:
    fixed = [pool.up_to_tokens for pool in pools if isinstance(pool.up_to_tokens, int)]
    return all(pool.up_to_tokens or pool.role for pool in pools[:-1]) and all(
        a < b for a, b in pairwise(fixed)
    )


# For vLLM, in every pool. docs/engines.md gives the reasons. The step size is only assumed, unless it is
# given.
SLOTS = 256
BATCH_TOKENS = 2048
ADAPTERS_AT_ONCE = 4
_CONTEXT_FLAGS = ("--max-model-len", "--context-length", "--max-seq-len")
"""As vLLM, SGLang and TensorRT-LLM spell it."""

DEFAULT_POOLS = [
    Pool.model_validate(pool)
    for pool in (
        {"name": "short", "upToTokens": 64, "minReplicas": 1, "maxReplicas": 4},
        {"name": "medium", "upToTokens": 512, "minReplicas": 0, "maxReplicas": 4},
        {"name": "long", "minReplicas": 0, "maxReplicas": 8},
    )
]

_S = TypeVar("_S", bound=Section)


def _overridden(base: _S, override: Section | None) -> _S:
    merged = base.model_dump(by_alias=True, exclude_none=True)
    for key, value in (override.model_dump(by_alias=True, exclude_none=True) if override else {}).items():
        if key in merged and key == "args":
            value = merged[key] + value
        elif key in merged and key in ("env", "sim", "nodeSelector", "labels", "annotations"):
            value = merged[key] | value
        merged[key] = value
    return base.model_validate(merged)


class Spec(Section):
    """One model, and how to serve it."""

    model: str = Field(pattern=_MODEL, max_length=256)
    """Hugging Face id of the model, or its path in the container."""
    served_names: list[Name] | None = Field(None, min_length=1, max_length=16)
    """What clients call the model, whatever its weights. Default: [model]."""
    adapters: list[Adapter] | None = Field(None, max_length=128)
    """LoRA adapters, which come and go in running engines. vLLM is started for them if this is given at all,
    even empty."""
    rollout: Rollout = Rollout.model_validate({})
    """How changes reach the workers."""
    existing_pods: ExistingPods | None = None
    """Use these as the workers, in one pool, and start none. They are never changed, and scaling is only
    recommended."""
    engine: Engine = Engine.model_validate({})
    """What runs the model."""
    pod: PodSettings = PodSettings.model_validate({})
    """What the workers' pods need."""
    objective: Objective = Objective()
    """The latency that autoscaling aims for."""
    scaling: Scaling = Scaling.model_validate({})
    """Limits and mode of autoscaling."""
    router: Router = Router.model_validate({})
    """The routers and their queue."""
    predictor: PredictorSettings = PredictorSettings.model_validate({})
    """The model of output length. Default: the shipped one, learning as it serves."""
    network_policy: bool = False
    """Let only this service's routers reach its workers and the routers' peer port."""
    pools: list[Pool] = Field(DEFAULT_POOLS, min_length=1, max_length=MAX_POOLS)
    """Worker pools, from the shortest answers to the longest."""

    rules = (
        Rule(
            "an adapter's name must be unique, and not the model's",
            "!has(self.adapters) || self.adapters.all(a, a.name != self.model && "
            "!(has(self.servedNames) && a.name in self.servedNames) && "
            "self.adapters.exists_one(b, a.name == b.name))",
            lambda spec: (
                len({each.name for each in spec.adapters or ()} - {spec.model, *spec.names})
                == len(spec.adapters or ())
            ),
        ),
        Rule(
            "existingPods are never changed, so they take no adapters",
            "!(has(self.existingPods) && has(self.adapters))",
            lambda spec: spec.existing_pods is None or spec.adapters is None,
        ),
        Rule(
            "existingPods cannot be added or removed: make another service",
            "has(self.existingPods) == has(oldSelf.existingPods)",
            lambda _: True,  # a file has no earlier version
        ),
        Rule(
            "the torch engine takes no adapters",
            "!has(self.adapters) || self.engine.type != 'torch'",
            lambda spec: spec.adapters is None or spec.engine.type != "torch",
        ),
        Rule(
            "pool names must be unique",
            "self.pools.all(a, self.pools.exists_one(b, a.name == b.name))",
            lambda spec: len({pool.name for pool in spec.pools}) == len(spec.pools),
        ),
        Rule(
            "every pool but the last needs upToTokens, in ascending order",
            _ASCENDING,
            lambda spec: _ascending(spec.pools),
        ),
        Rule(
            "the last pool takes all longer answers, so it must not have upToTokens",
            "size(self.pools) == 0 || !has(self.pools[size(self.pools) - 1].upToTokens)",
            lambda spec: spec.pools[-1].up_to_tokens is None,
        ),
        Rule(
            "the last pool must run the service's own model",
            "size(self.pools) == 0 || !has(self.pools[size(self.pools) - 1].model)",
            lambda spec: spec.pools[-1].model is None,
        ),
        Rule(
            "a hand-off needs both a pool with role prefill and a pool with role decode",
            "self.pools.exists(p, has(p.role) && p.role == 'prefill') == "
            "self.pools.exists(p, has(p.role) && p.role == 'decode')",
            lambda spec: len({pool.role for pool in spec.pools if pool.role}) != 1,
        ),
        Rule(
            "the torch engine cannot hand KV over, so its pools take no role",
            "self.engine.type != 'torch' || !self.pools.exists(p, has(p.role))",
            lambda spec: spec.engine.type != "torch" or not spec.has_roles,
        ),
        Rule(
            "existingPods are one pool, so they take no role",
            "!has(self.existingPods) || !self.pools.exists(p, has(p.role))",
            lambda spec: spec.existing_pods is None or not spec.has_roles,
        ),
        Rule(
            "only a custom engine takes a command",
            "self.engine.type == 'custom' || self.pools.all(p, !has(p.engine) || !has(p.engine.command))",
            lambda spec: (
                spec.engine.type == "custom" or not any(p.engine and p.engine.command for p in spec.pools)
            ),
        ),
    )

    @model_validator(mode="after")
    def _check_flags(self) -> Self:
        """Those that cannot simply win."""
        for pool in self.pools:
            flags = self.flags_of(pool)
            if flags.number("--port") not in (None, WORKER_PORT):
                raise ValueError("engine.args cannot set --port: clients call the service, on its own ports")
            if "--api-key" in flags and not self.engine.api_key_secret:
                raise ValueError(
                    "routers would not know the --api-key in engine.args: use engine.apiKeySecret"
                )
            if "--lora-modules" in flags and self.takes_adapters(pool):
                raise ValueError(
                    "adapters would unload the --lora-modules in engine.args: list those in adapters"
                )
            is_smaller = self.model_of(pool) != self.model
            if is_smaller and self.name_in(pool) == self.name_in(self.pools[-1]):
                raise ValueError(
                    "--served-model-name in engine.args would name two models alike: use servedNames"
                )
        return self

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        check_roles(
            [
                RolePool(
                    pool.name, pool.role, self.engine_of(pool), self._all_flags_of(pool), self.stages_of(pool)
                )
                for pool in self.pools
                if pool.role
            ]
        )
        return self

    @property
    def has_roles(self) -> bool:
        return any(pool.role for pool in self.pools)

    @property
    def names(self) -> list[str]:
        given = self.flags_of(self.pools[-1]).values("--served-model-name")
        return self.served_names or list(dict.fromkeys([self.model, *given]))

    def takes_adapters(self, pool: Pool) -> bool:
        return self.adapters is not None and self.model_of(pool) == self.model

    def engine_of(self, pool: Pool) -> Engine:
        return _overridden(self.engine, pool.engine)

    def pod_of(self, pool: Pool) -> PodSettings:
        return _overridden(self.pod, pool.pod)

    def flags_of(self, pool: Pool) -> Flags:
        return Flags([*(self.engine.args or ()), *((pool.engine and pool.engine.args) or ())])

    def ranks_of(self, pool: Pool) -> int:
        """Copies of the model in one replica, each with slots of its own."""
        return self.flags_of(pool).number("--data-parallel-size") or 1

    def slots_of(self, pool: Pool) -> int:
        """Over all its ranks."""
        ranks, given = self.ranks_of(pool), self.engine_of(pool).slots
        usual = math.ceil(given / ranks) if given else SLOTS if self.engine.type == "vllm" else 8
        return ranks * (self.flags_of(pool).number("--max-num-seqs") or usual)

    def stages_of(self, pool: Pool) -> int:
        return (
            self.flags_of(pool).number("--pipeline-parallel-size")
            or self.engine_of(pool).pipeline_parallel
            or 1
        )

    def gpus_of(self, pool: Pool) -> int:
        engine = self.engine_of(pool)
        split = self.flags_of(pool).number("--tensor-parallel-size") or engine.tensor_parallel or 1
        needed = split * self.stages_of(pool) * self.ranks_of(pool)
        return needed * (engine.type in ("vllm", "custom")) if engine.gpus is None else engine.gpus

    def _all_flags_of(self, pool: Pool) -> Flags:
        """With those in a custom engine's command."""
        engine = self.engine_of(pool)
        return Flags([*(engine.command or ()), *(engine.args or ())])

    def context_of(self, pool: Pool) -> int | None:
        """The longest prompt plus answer that its engines take. None where that is left to the model."""
        flags = self._all_flags_of(pool)
        flag = next((flag for flag in _CONTEXT_FLAGS if flag in flags), None)
        return flags.number(flag) if flag else self.engine_of(pool).context_length

    def speculates(self, pool: Pool) -> bool:
        draft = self.engine_of(pool).speculative
        flags = ("--speculative-config", "-sc", "--spec-method", "--spec-model")
        return any(flag in self._all_flags_of(pool) for flag in flags) or bool(draft and draft.tokens)

    def model_of(self, pool: Pool) -> str:
        return pool.model or self.model

    def name_in(self, pool: Pool) -> str:
        """What its engines call their model."""
        given = self.flags_of(pool).values("--served-model-name")
        return given[0] if given else self.model_of(pool)

    def drain_s_of(self, pool: Pool) -> float:
        given = self.flags_of(pool).number("--shutdown-timeout")
        return given or seconds(self.engine_of(pool).drain_timeout or "10m")
