"""The InferenceService. The CRD and its reference are generated from these models, and `tailcut up -f`
reads a file with them, so a spec means the same on a cluster and on a laptop."""

import math
from typing import Annotated, Self, TypeVar

from pydantic import Field, model_validator

from tailcut.core.ports import WORKER_PORT
from tailcut.core.spec.engine import Engine, PodSettings
from tailcut.core.spec.flags import Flags
from tailcut.core.spec.hostcache import check_host_cache
from tailcut.core.spec.nodes import check_nodes
from tailcut.core.spec.objective import Objective, Scaling
from tailcut.core.spec.pool import DEFAULT_POOLS, MAX_POOLS, Pool
from tailcut.core.spec.roles import RolePool, check_roles
from tailcut.core.spec.router import Router
from tailcut.core.spec.rules import SERVICE_RULES
from tailcut.core.spec.section import MODEL_ID, Duration, Rule, Section, seconds
from tailcut.core.spec.weights import Weights, weights_of

GROUP = "serving.tailcut.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

MAX_ADAPTERS = 128

Name = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=128)]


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
    source: str = Field(pattern=MODEL_ID, max_length=256)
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


# For vLLM, in every pool. docs/engines.md gives the reasons.
SLOTS = 256
BATCH_TOKENS = 2048
ADAPTERS_AT_ONCE = 4
_CONTEXT_FLAGS = ("--max-model-len", "--context-length", "--max-seq-len")
"""As vLLM, SGLang and TensorRT-LLM spell it."""

_FIELDS_THAT_SET_SPEED = {"gpus", "nodes", "gpu_resource", "gpu_claim_template", "quantization", "sim"}
_FIELDS_THAT_CHOOSE_NODES = {"node_selector", "affinity", "tolerations", "template"}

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

    model: str = Field(pattern=MODEL_ID, max_length=256)
    """Hugging Face id of the model, its path in the container, s3://BUCKET/PATH, gs://BUCKET/PATH or
    pvc://CLAIM/PATH."""
    served_names: list[Name] | None = Field(None, min_length=1, max_length=16)
    """What clients call the model, whatever its weights. Default: [model]."""
    adapters: list[Adapter] | None = Field(None, max_length=MAX_ADAPTERS)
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

    rules = SERVICE_RULES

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
            if (flags.number("--api-server-count") or 1) > 1 and self.takes_adapters(pool):
                raise ValueError("vLLM loads adapters only with an --api-server-count of 1")
            is_smaller = self.model_of(pool) != self.model
            if is_smaller and self.name_in(pool) == self.name_in(self.pools[-1]):
                raise ValueError(
                    "--served-model-name in engine.args would name two models alike: use servedNames"
                )
        return self

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        check_roles(
            [RolePool(pool.name, pool.role, self.engine_of(pool)) for pool in self.pools if pool.role]
        )
        return self

    @model_validator(mode="after")
    def _check_nodes_memory_and_weights(self) -> Self:
        for pool in self.pools:
            check_nodes(pool.name, self.engine_of(pool), self.gpus_of(pool))
            check_host_cache(pool.name, self.engine_of(pool), self.gpus_of(pool))
            if self.weights_of(pool).bucket_kind and self.engine.type == "torch":
                raise ValueError("the torch engine cannot read a model from a bucket")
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

    def slots_of(self, pool: Pool) -> int:
        """Over all its ranks."""
        engine = self.engine_of(pool)
        by_type = SLOTS if engine.type == "vllm" else 8
        usual = math.ceil(engine.slots / engine.ranks) if engine.slots else by_type
        return engine.ranks * (self.flags_of(pool).number("--max-num-seqs") or usual)

    def gpus_of(self, pool: Pool) -> int:
        engine = self.engine_of(pool)
        if engine.gpus is not None:
            return engine.gpus
        uses_gpus = engine.type in ("vllm", "custom") or engine.gpu_claim_template
        return engine.width * engine.stages * engine.ranks if uses_gpus else 0

    def nodes_of(self, pool: Pool) -> int:
        return self.engine_of(pool).nodes or 1

    def gpu_price_of(self, pool: Pool) -> float | None:
        return self.scaling.gpu_price_per_hour if pool.gpu_price_per_hour is None else pool.gpu_price_per_hour

    def hardware_of(self, pool: Pool) -> int:
        """A number that is the same for pools whose steps, by the spec, should take the same time."""

        def described(each: Pool) -> object:
            engine = self.engine_of(each).model_dump(include=_FIELDS_THAT_SET_SPEED)
            nodes = self.pod_of(each).model_dump(include=_FIELDS_THAT_CHOOSE_NODES)
            return self.model_of(each), each.role == "decode", self.engine_of(each).width, engine, nodes

        return list(map(described, self.pools)).index(described(pool))

    def context_of(self, pool: Pool) -> int | None:
        """The longest prompt plus answer that its engines take. None where that is left to the model."""
        flags = self.engine_of(pool).all_flags
        flag = next((flag for flag in _CONTEXT_FLAGS if flag in flags), None)
        return flags.number(flag) if flag else self.engine_of(pool).context_length

    def speculates(self, pool: Pool) -> bool:
        engine = self.engine_of(pool)
        draft = engine.speculative
        flags = ("--speculative-config", "-sc", "--spec-method", "--spec-model")
        return any(flag in engine.all_flags for flag in flags) or bool(draft and draft.tokens)

    def model_of(self, pool: Pool) -> str:
        return pool.model or self.model

    def weights_of(self, pool: Pool) -> Weights:
        return weights_of(self.model_of(pool))

    def name_in(self, pool: Pool) -> str:
        """What its engines call their model."""
        given = self.flags_of(pool).values("--served-model-name")
        usual = self.model_of(pool) if self.engine.type == "vllm" else self.weights_of(pool).path
        return given[0] if given else usual

    def drain_s_of(self, pool: Pool) -> float:
        given = self.flags_of(pool).number("--shutdown-timeout")
        return given or seconds(self.engine_of(pool).drain_timeout or "10m")
