"""The parts of a spec that say how a worker runs. A service gives them, and a pool can override them."""

from typing import Any, Literal

from pydantic import Field

from tailcut.core.spec.flags import Flags
from tailcut.core.spec.section import Duration, Quantity, Rule, Section

_WORD = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"


class StepTiming(Section):
    """What a step of an engine takes, in milliseconds. `tailcut plan` estimates or measures it."""

    step_ms: float = Field(gt=0)
    """However empty it is."""
    token_ms: float = Field(ge=0)
    """For each answer that advances."""
    prefill_ms: float = Field(ge=0)
    """For each prompt token."""
    kv_ms: float = Field(ge=0)
    """For each 1,000 tokens of KV that those answers read."""
    pairs_ms: float = Field(ge=0)
    """For each million pairs of a new prompt token and an earlier one."""
    experts_ms: float = Field(0, ge=0)
    """For reading all the experts of a mixture. A step reads only those that its tokens go to."""
    expert_share: float = Field(0, ge=0, le=1)
    """The share of the experts that one token goes to."""


class Sim(Section):
    """Settings of the sim engine, which `tailcut simulate` also applies to any other."""

    profile: str | None = None
    """A fixed GPU and model whose timing is simulated, whatever the spec's model. Default: h100-8b for the
    sim engine. For any other, `tailcut simulate` works the timing out."""
    gpu: str | None = None
    """The GPU on which `tailcut simulate` times the spec's own model. Default: the one that the pods'
    nodeSelector names, or else h100."""
    timing: StepTiming | None = None
    """Timing to use instead of the profile's or the GPU's."""
    tokens_per_second: float | None = Field(None, gt=0)
    """A fixed speed for each stream, instead of the profile's timing."""
    kv_tokens: int | None = Field(None, ge=1)
    """Size of the KV cache in tokens. Default: the profile's."""
    kv_bytes: int | None = Field(None, ge=1)
    """The KV of one token, which a hand-off has to move. Default: the profile's."""
    link_gigabytes_per_second: float | None = Field(None, gt=0)
    """How fast a replica receives KV in a hand-off. Default: 20 for each of its GPUs."""
    host_gigabytes_per_second: float | None = Field(None, gt=0)
    """How fast a replica loads KV from its hostCache. Default: 40 for each of its GPUs."""
    startup: Duration | None = None
    """How long a replica pretends to load."""
    prompts: str | None = None
    """Path of a prompt file that gives the length of each answer."""
    batch_window: Duration | None = None
    """A fault to try out: an idle replica waits this long for company before it starts a request."""
    cold_for: Duration | None = None
    """A fault to try out: a replica is five times slower for this long after its first request."""
    pause: Duration | None = None
    """A fault to try out: a replica stands still for this long, once in every pauseEvery."""
    pause_every: Duration | None = None
    """Default: 10s."""
    adapter_load: Duration | None = None
    """A fault to try out: a replica stands still for this long while it loads an adapter."""


class Speculative(Section):
    """Settings of speculative decoding."""

    method: str = "ngram"
    """A method that vLLM knows, such as ngram, eagle3 or mtp. ngram needs no second model."""
    model: str | None = None
    """The draft model, for a method that has one."""
    tokens: int = Field(3, ge=0, le=16)
    """Tokens drafted in each step. 0 turns it off."""


class EngineSettings(Section):
    """What a service says of its engine, and a pool may override."""

    image: str | None = Field(None, min_length=1)
    """Container image. Default: vLLM's stock image for vllm, and Tailcut's for sim and torch."""
    slots: int | None = Field(None, ge=1, le=4096)
    """Requests that one replica runs at once. Default: 256 for vllm, and otherwise 8. For existingPods, the
    router finds it from the engines' metrics."""
    context_length: int | None = Field(None, ge=16)
    """Longest prompt plus answer, in tokens. Default: the model's."""
    batch_tokens: int | None = Field(None, ge=16)
    """Tokens computed in one step. More speeds up prefill; fewer shortens its stalls of running answers.
    Default: 2048, or vLLM's own for a model that cannot start with that."""
    prefill_chunk_tokens: int | None = Field(None, ge=16)
    """The most of one prompt that a step computes, so that a short prompt can pass a long one that has begun.
    It is vLLM's long_prefill_token_threshold. Default: batchTokens."""
    prefix_caching: bool | None = None
    """Whether the KV of a repeated prefix is reused. Default: the engine's, which is on."""
    host_cache: Quantity | None = None
    """Host memory in which each replica keeps prompts that its GPUs have no room for, such as 150Gi. It must
    be larger than the GPUs' KV. It is added to /dev/shm and to the pod's memory. 0 turns it off."""
    speculative: Speculative | None = None
    """Speculative decoding: faster answers at small batches, for more compute a token."""
    quantization: str | None = Field(None, pattern=_WORD)
    """Quantization of the weights, such as fp8 or awq. Default: as the checkpoint says."""
    kv_cache_type: str | None = Field(None, pattern=_WORD)
    """Data type of the KV cache. fp8 doubles its room. Default: the model's."""
    tensor_parallel: int | None = Field(None, ge=1, le=64)
    """GPUs over which each layer is split. Default: gpus divided by pipelineParallel."""
    pipeline_parallel: int | None = Field(None, ge=1, le=64)
    """Stages into which the layers are split. On Ray, each stage may be on a node of its own. Default: 1."""
    nodes: int | None = Field(None, ge=1, le=32)
    """Pods over which each replica is spread, for a model that does not fit one node. They share its GPUs
    evenly. Default: 1."""
    gpus: int | None = Field(None, ge=0, le=256)
    """GPUs for each replica, over all its nodes. Default: tensorParallel times pipelineParallel for vllm and
    custom or with a gpuClaimTemplate, and otherwise 0."""
    gpu_resource: str | None = Field(None, min_length=1)
    """Name of the GPUs in Kubernetes, such as amd.com/gpu. Default: nvidia.com/gpu."""
    gpu_claim_template: str | None = Field(None, min_length=1)
    """ResourceClaimTemplate from which each pod gets its GPUs, instead of asking for gpuResource. It must ask
    for a pod's share of `gpus`."""
    command: list[str] | None = Field(None, min_length=1)
    """For custom: the server's command. {model}, {host}, {port}, {slots}, {gpus}, {hostCacheGiB}, {nodes},
    {nodeRank} and {leader} are filled in."""
    args: list[str] | None = None
    """Extra arguments for the engine. A pool's follow the service's."""
    env: dict[str, str] | None = None
    """Extra environment variables. A pool's are merged over the service's."""
    drain_timeout: Duration | None = None
    """How long a leaving replica may take to finish its answers. Default: 10m in every pool, because
    any pool may be lent a long answer. An idle replica leaves at once."""
    sim: Sim | None = None
    """Settings of the sim engine, and of `tailcut simulate`. They change nothing in a real engine."""

    @property
    def all_flags(self) -> Flags:
        """Those in `args`, and those in a custom engine's command."""
        return Flags([*(self.command or ()), *(self.args or ())])

    @property
    def gpu_name(self) -> str:
        return self.gpu_resource or "nvidia.com/gpu"

    @property
    def ranks(self) -> int:
        """The copies of the model in one replica, each with slots of its own."""
        return Flags(self.args or ()).number("--data-parallel-size") or 1

    @property
    def stages(self) -> int:
        """The stages into which the layers are split."""
        return Flags(self.args or ()).number("--pipeline-parallel-size") or self.pipeline_parallel or 1

    @property
    def width(self) -> int:
        """The GPUs over which each layer is split."""
        by_gpus = (self.gpus or 0) // (self.stages * self.ranks)
        return Flags(self.args or ()).number("--tensor-parallel-size") or self.tensor_parallel or by_gpus or 1


class Engine(EngineSettings):
    """The service's engine, with the fields that no pool may override."""

    type: Literal["vllm", "torch", "sim", "custom"] = "vllm"
    """vllm; torch, a small engine that also runs on a CPU; sim, which has timing but no model; or custom, any
    OpenAI-compatible server."""
    api_key_secret: str | None = None
    """Secret whose `key` entry workers demand and routers present. It reaches a worker as VLLM_API_KEY,
    and SGLang as --api-key. Default: where clients need keys, one that the operator makes."""

    rules = (
        Rule(
            "a custom engine needs a command, and no other type takes one",
            "(has(self.type) && self.type == 'custom') == has(self.command)",
            lambda engine: (engine.type == "custom") == bool(engine.command),
        ),
    )


class Resources(Section):
    """A container's, as in a pod."""

    requests: dict[str, Quantity] | None = None
    """What it is sure to get."""
    limits: dict[str, Quantity] | None = None
    """The most that it may use."""


class PodSettings(Section):
    """What a pod needs from Kubernetes."""

    token_secret: str | None = None
    """Secret whose `token` key holds a Hugging Face token."""
    credentials_secret: str | None = Field(None, min_length=1)
    """Secret with which a model is read from a bucket. For s3://, it has AWS_ACCESS_KEY_ID and
    AWS_SECRET_ACCESS_KEY. For gs://, it has key.json. Default: the service account's own identity."""
    cache_claim: str | None = None
    """PersistentVolumeClaim that caches model weights and compiled graphs. Default: each pod downloads
    its own."""
    shm_size: Quantity | None = None
    """Size of the memory-backed /dev/shm. Default: 2Gi."""
    cpu: Quantity | None = None
    """CPU request, such as 4 or 500m."""
    memory: Quantity | None = None
    """Memory request, such as 32Gi."""
    resources: Resources | None = None
    """Requests and limits of the container, over `cpu`, `memory` and the defaults. RDMA devices go here
    too."""
    labels: dict[str, str] | None = None
    """Further labels of the pods."""
    annotations: dict[str, str] | None = None
    """Annotations of the pods."""
    service_account_name: str | None = Field(None, min_length=1)
    """As in a pod. A router's is given the right to find its workers."""
    priority_class_name: str | None = Field(None, min_length=1)
    """As in a pod."""
    scheduler_name: str | None = Field(None, min_length=1)
    """As in a pod."""
    topology_key: str | None = Field(None, min_length=1)
    """A label of nodes, such as their rack's. All nodes of one replica must have the same value of it."""
    run_as_user: int | None = Field(None, ge=0)
    """Ignored on OpenShift, which assigns one. Default: 2000 for vllm, and otherwise the image's."""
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
