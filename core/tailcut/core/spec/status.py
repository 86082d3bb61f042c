"""The status of an InferenceService. The API server prunes whatever is not declared here."""

from typing import Literal

from tailcut.core.spec.section import Section


class Condition(Section):
    """One thing that holds or does not, in Kubernetes' usual shape."""

    type: str
    """What it is about. docs/troubleshooting.md explains each type and reason."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, for people."""
    last_transition_time: str
    """When the status last changed."""
    observed_generation: int
    """The generation of the spec that this describes."""


class PoolStatus(Section):
    """One pool's counts, and the reasons for them."""

    name: str
    """Name of the pool."""
    up_to_tokens: int | None = None
    """Its bound in use, which moves when the spec says auto."""
    replicas: int
    """Replicas asked of Kubernetes."""
    ready_replicas: int
    """Replicas that serve."""
    recommended_replicas: int
    """Replicas that the autoscaler wants."""
    demand: float | None = None
    """GPU time offered to this pool, in replicas. Flex work is not counted."""
    headroom: float | None = None
    """Spare capacity kept on top of demand, as a fraction."""
    margin: float | None = None
    """The part of that which the p95 has steered, as a fraction of what the traffic's bursts need."""
    queue_wait_p95: str | None = None
    """Recent queue-wait p95, in the router and the engine, counting requests that still wait."""
    startup_seconds: int | None = None
    """How long a replica has been seen to take to start."""
    reason: str | None = None
    """The latest scaling decision, and why."""


class PredictorStatus(Section):
    """How well lengths are predicted."""

    model: str
    """shipped, blank, given or learned."""
    tau: float | None = None
    """Kendall tau of the last 400 predictions: 1 is a perfect order, and 0 is chance."""
    p90_coverage: float | None = None
    """Share of those answers within their predicted p90."""
    right_pool: float | None = None
    """Share of them predicted into the pool of their true length."""
    drift: float | None = None
    """True lengths over the model's, before recalibration."""


class GpuTime(Section):
    """Where the ready replicas' time went in about the last five minutes, in shares that add up to 1."""

    standard: float
    """To ordinary requests."""
    flex: float
    """To flex requests."""
    idle: float
    """To nothing. Room left in a batch counts as idle."""


class RevisionStatus(Section):
    """One revision. Its figures count from the start of the rollout, or of the router."""

    name: str
    """As in the x-tailcut-revision header."""
    role: Literal["stable", "canary"]
    """The newcomer of any rollout is the canary."""
    model: str
    """Its weights."""
    ready_replicas: int
    """Replicas that serve."""
    traffic_percent: int
    """Its share of conversations."""
    requests: int
    """Those that it answered or failed."""
    errors: int
    """Those that it failed, though the stable revision may then have answered them."""
    first_token_p95: str | None = None
    """From arrival to the first token."""
    total_p95: str | None = None
    """From arrival to the end."""
    mean_output_tokens: int | None = None
    """The length of its answers."""


class AdapterStatus(Section):
    """One of spec.adapters."""

    name: str
    """Name of the adapter."""
    ready_replicas: int
    """Replicas that have it."""
    problem: str | None = None
    """Why an engine could not load it."""


class TenantStatus(Section):
    """One tenant of the keys, in about the last five minutes."""

    name: str
    """Name of the tenant."""
    on_time: float
    """Share of its requests that met their objective. One that the service refused or failed did not."""


class Status(Section):
    """What is running, and why."""

    observed_generation: int | None = None
    """The generation of the spec that the operator last acted on."""
    conditions: list[Condition] | None = None
    """Ready, Progressing, WorkersHealthy, ScalingActive, ObjectiveReachable, PredictorHealthy,
    AdaptersLoaded, KeysValid and KeysEnforced."""
    endpoint: str | None = None
    """Host name of the client Service, which has gRPC on port 50051 and HTTP on port 8000."""
    replicas: str | None = None
    """Ready and wanted replicas of each pool, in one line."""
    queue_wait_p95: str | None = None
    """The highest queue-wait p95 of any pool."""
    gpus: int | None = None
    """GPUs that the replicas ask for."""
    cost_per_hour: str | None = None
    """Those of the GPUs that have a node, each at its pool's price."""
    gpu_time: GpuTime | None = None
    """How much of their time went to each tier, and how much was idle."""
    predictor: PredictorStatus | None = None
    """How well lengths are predicted, on the busiest router."""
    pools: list[PoolStatus] | None = None
    """Each pool in detail."""
    revision: str | None = None
    """The stable revision."""
    revisions: list[RevisionStatus] | None = None
    """The stable revision and, during a rollout, the new one beside it."""
    adapters: list[AdapterStatus] | None = None
    """Each adapter."""
    tenants: list[TenantStatus] | None = None
    """The tenants that have lately called, or the 50 of them that fared worst."""
