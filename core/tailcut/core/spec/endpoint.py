"""The InferenceEndpoint: several services behind one address."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from tailcut.core.spec.router import ORIGIN, RouterPods, Routing
from tailcut.core.spec.section import Duration, Rule, Section
from tailcut.core.spec.status import Condition

ENDPOINT_KIND = "InferenceEndpoint"
ENDPOINT_PLURAL = "inferenceendpoints"


class Requirement(Section):
    """One test of a label."""

    key: str
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How it is tested."""
    values: list[str] | None = None
    """For In and NotIn."""

    rules = (
        Rule(
            "In and NotIn need values, and the others take none",
            "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            lambda it: (it.operator in ("In", "NotIn")) == bool(it.values),
        ),
    )

    def matches(self, labels: Mapping[str, str]) -> bool:
        is_there = labels.get(self.key) in self.values if self.values else self.key in labels
        return is_there == (self.operator in ("In", "Exists"))


class Selector(Section):
    """A label selector, as everywhere in Kubernetes."""

    match_labels: dict[str, str] | None = None
    """Labels that must all be there."""
    match_expressions: list[Requirement] | None = Field(None, max_length=32)
    """Tests that must all pass."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        has_labels = (self.match_labels or {}).items() <= labels.items()
        return has_labels and all(each.matches(labels) for each in self.match_expressions or ())


class EndpointRouter(RouterPods):
    """An endpoint's routers. Each service's own `router` says how its requests are queued."""

    client_timeout: Duration = "60s"
    """How long in all a client may hold its answer up by not reading."""
    cors_origins: list[Annotated[str, Field(pattern=ORIGIN)]] | None = None
    """Origins whose pages may call from a browser, or * for all. Default: none."""

    @property
    def routing(self) -> Routing:
        return Routing.model_validate(
            {"clientTimeout": self.client_timeout, "corsOrigins": self.cors_origins}
        )


class EndpointSpec(Section):
    """Which services, and what they share."""

    selector: Selector
    """The InferenceServices of this namespace that it serves. An empty one selects them all."""
    gpu_budget: int | None = Field(None, ge=1)
    """Most GPUs for those services together, shared by need and by their scaling.priority. Minimum replicas
    come first."""
    router: EndpointRouter = EndpointRouter.model_validate({})
    """The routers, with their keys and certificate."""


class MemberStatus(Section):
    """One selected service."""

    name: str
    """Name of the InferenceService."""
    models: list[str]
    """The names that reach it here."""
    ready: bool
    """Whether it is Ready."""
    gpus: int
    """GPUs that it has."""
    gpus_needed: int
    """GPUs that it would have with no budget."""


class EndpointStatus(Section):
    """What an endpoint serves."""

    observed_generation: int | None = None
    """The generation of the spec that the operator last acted on."""
    conditions: list[Condition] | None = None
    """Ready, Progressing, NamesUnique, KeysValid and KeysEnforced."""
    endpoint: str | None = None
    """Host name of the client Service, which has gRPC on port 50051 and HTTP on port 8000."""
    models: str | None = None
    """The names that clients can call, in one line."""
    gpus: int | None = None
    """GPUs that its services have."""
    services: list[MemberStatus] | None = None
    """Each selected service, oldest first."""
