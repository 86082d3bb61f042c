"""The InferenceService. The CRD and its reference are generated from these models, and `tailcut up -f`
reads a file with them, so a spec means the same on a cluster and on a laptop."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

GROUP = "serving.tailcut.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

DURATION = r"^[0-9]+(\.[0-9]+)?(ms|s|m|h)$"
Duration = Annotated[str, Field(pattern=DURATION, max_length=12)]
Quantity = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?$", max_length=16)]
Policy = Literal["tailcut", "round-robin", "least-loaded"]


def seconds(duration: str) -> float:
    number = duration.rstrip("msh")
    return float(number) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[duration[len(number) :]]


@dataclass(frozen=True)
class Rule:
    """One rule across fields, stated for the API server (CEL) and for files (Python)."""

    message: str
    cel: str
    holds: Callable[[Any], bool]


class Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", use_attribute_docstrings=True)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self


class Sim(Section):
    profile: str | None = None
    """GPU and model whose timing is simulated. Default: h100-8b."""
    tokens_per_second: float | None = Field(None, gt=0)
    """A fixed speed for each stream, instead of the profile's timing."""
    kv_tokens: int | None = Field(None, ge=1)
    """Size of the KV cache in tokens. Default: the profile's."""
    startup: Duration | None = None
    """How long a replica pretends to load."""
    prompts: str | None = None
    """Path of a prompt file that gives the length of each answer."""


class Speculative(Section):
    method: str = "ngram"
    """A method that vLLM knows, such as ngram, eagle3 or mtp. ngram needs no second model."""
    model: str | None = None
    """The draft model, for a method that has one."""
    tokens: int = Field(3, ge=0, le=16)
    """Tokens drafted in each step. 0 turns it off."""


class EngineSettings(Section):
    image: str | None = Field(None, min_length=1)
    """Container image. Default: vLLM's stock image for vllm, and Tailcut's for sim and torch."""
    slots: int | None = Field(None, ge=1, le=4096)
    """Requests that one replica runs at once. Default: 64 for vllm, 8 for sim and torch."""
    context_length: int | None = Field(None, ge=16)
    """Longest prompt plus answer, in tokens. Default: the model's."""
    batch_tokens: int | None = Field(None, ge=16)
    """Tokens computed in one step. More speeds up prefill; fewer shortens its stalls of running answers."""
    prefix_caching: bool | None = None
    """Whether the KV of a repeated prefix is reused. Default: the engine's, which is on."""
    speculative: Speculative | None = None
    """Speculative decoding: faster answers at small batches, for more compute a token."""
    gpus: int | None = Field(None, ge=0, le=64)
    """GPUs for each replica; vllm splits the model over them. Default: 1 for vllm, otherwise 0."""
    args: list[str] | None = None
    """Extra arguments for the engine. A pool's follow the service's."""
    env: dict[str, str] | None = None
    """Extra environment variables. A pool's are merged over the service's."""
    drain_timeout: Duration | None = None
    """How long a leaving replica may take to finish its answers. Default: 10m in every pool, because
    any pool may be lent a long answer. An idle replica leaves at once."""
    sim: Sim | None = None
    """Settings of the sim engine."""


class Engine(EngineSettings):
    type: Literal["vllm", "torch", "sim"] = "vllm"
    """vllm; torch, a small engine that also runs on a CPU; or sim, which has timing but no model."""


class PodSettings(Section):
    token_secret: str | None = None
    """Secret whose `token` key holds a Hugging Face token."""
    cache_claim: str | None = None
    """PersistentVolumeClaim that caches model weights. Default: each pod downloads its own."""
    shm_size: Quantity | None = None
    """Size of the memory-backed /dev/shm. Default: 2Gi."""
    cpu: Quantity | None = None
    """CPU request, as a string such as "4" or "500m"."""
    memory: Quantity | None = None
    """Memory request, such as 32Gi."""
    node_selector: dict[str, str] | None = None
    """Labels that the node must have."""
    tolerations: list[dict[str, Any]] | None = None
    """Tolerations, as in a pod."""
    affinity: dict[str, Any] | None = None
    """Affinity, as in a pod."""
    image_pull_secrets: list[str] | None = None
    """Names of Secrets for pulling the image."""
    template: dict[str, Any] | None = None
    """A pod template merged over the generated one. The engine's container is named `engine`."""


class Pool(Section):
    name: str = Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=16)
    """Name of the pool, in status, metrics and replies."""
    up_to_tokens: int | None = Field(None, ge=1)
    """Longest predicted answer for which this pool is home. The last pool has none."""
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
        Rule("a pool cannot be named router", "self.name != 'router'", lambda pool: pool.name != "router"),
    )


class Objective(Section):
    preset: Literal["autocomplete", "voice", "chat", "search", "batch"] | None = None
    """Sets the p95 objective from the use: autocomplete (300 ms to first token), voice (500 ms),
    chat (1 s), search (3 s in all) or batch (60 s of queue wait)."""
    queue_wait_p95: Duration | None = None
    """Queue wait that 95% of requests should stay under. Default: 250ms, unless there is a preset."""
    time_per_output_token: Duration | None = None
    """Mean time per output token to stay under, for engines that slow down before they queue."""

    rules = (
        Rule(
            "give preset or queueWaitP95, not both",
            "!(has(self.preset) && has(self.queueWaitP95))",
            lambda it: not (it.preset and it.queue_wait_p95),
        ),
        Rule(
            "an objective must be longer than zero",
            "(!has(self.queueWaitP95) || duration(self.queueWaitP95) > duration('0s')) && "
            "(!has(self.timePerOutputToken) || duration(self.timePerOutputToken) > duration('0s'))",
            lambda it: all(seconds(d) > 0 for d in (it.queue_wait_p95, it.time_per_output_token) if d),
        ),
    )


class Scaling(Section):
    mode: Literal["auto", "recommend"] = "auto"
    """With recommend, decisions appear in status and Events, and replica counts are left to you."""
    gpu_budget: int | None = Field(None, ge=1)
    """Most GPUs for the whole service, shared among pools by need. Minimum replicas come first."""
    gpu_price_per_hour: float | None = Field(None, ge=0)
    """Price of one GPU for an hour, for the cost shown in status."""
    scale_down_after: Duration = "5m"
    """How long a replica must have been unneeded before it is removed."""


class Routing(Section):
    policy: Policy = "tailcut"
    """round-robin and least-loaded are for comparison: they ignore pools and leave queueing to engines."""
    max_queue: int = Field(1024, ge=0, le=1_000_000)
    """Requests that may wait. One more is refused at once."""
    queue_timeout: Duration = "10m"
    """Longest wait in the queue, which covers a start from zero replicas."""
    max_delay: Duration = "10s"
    """A request is never passed by one of equal priority that arrived more than this much later."""
    long_prompt_tokens: int = Field(8192, ge=1)
    """Longer prompts stay off the first pool while another can take them."""
    rebalance: bool = False
    """Move an answer that has far outrun its prediction to the last pool while short requests wait."""


class Router(Routing):
    replicas: int = Field(1, ge=1, le=64)
    """Routers. All of them serve, and they share the workers' slots."""
    pod: PodSettings | None = None
    """Placement, requests and template of the routers' pods. The container is named `router`."""


MAX_POOLS = 8
_ASCENDING = " && ".join(
    f"(size(self.pools) < {i + 2} || (has(self.pools[{i}].upToTokens)"
    f" && (!has(self.pools[{i + 1}].upToTokens)"
    f" || self.pools[{i}].upToTokens < self.pools[{i + 1}].upToTokens)))"
    for i in range(MAX_POOLS - 1)
)


def _ascending(pools: list[Pool]) -> bool:
    return all(
        a.up_to_tokens and (not b.up_to_tokens or a.up_to_tokens < b.up_to_tokens) for a, b in pairwise(pools)
    )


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
        elif key in merged and key in ("env", "sim", "nodeSelector"):
            value = merged[key] | value
        merged[key] = value
    return base.model_validate(merged)


class Spec(Section):
    model: str = Field(pattern=r"^[^-\s]\S*$", max_length=256)
    """Hugging Face id of the model, or its path in the container. Clients ask for it by this name."""
    engine: Engine = Engine.model_validate({})
    """What runs the model."""
    pod: PodSettings = PodSettings()
    """What the workers' pods need."""
    objective: Objective = Objective()
    """The latency that autoscaling aims for."""
    scaling: Scaling = Scaling.model_validate({})
    """Limits and mode of autoscaling."""
    router: Router = Router.model_validate({})
    """The routers and their queue."""
    pools: list[Pool] = Field(DEFAULT_POOLS, min_length=1, max_length=MAX_POOLS)
    """Worker pools, from the shortest answers to the longest."""

    rules = (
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
    )

    def engine_of(self, pool: Pool) -> Engine:
        return _overridden(self.engine, pool.engine)

    def pod_of(self, pool: Pool) -> PodSettings:
        return _overridden(self.pod, pool.pod)

    def slots_of(self, pool: Pool) -> int:
        return self.engine_of(pool).slots or (64 if self.engine.type == "vllm" else 8)

    def gpus_of(self, pool: Pool) -> int:
        gpus = self.engine_of(pool).gpus
        return int(self.engine.type == "vllm") if gpus is None else gpus

    def drain_s_of(self, pool: Pool) -> float:
        return seconds(self.engine_of(pool).drain_timeout or "10m")
