"""The `router` section of a service or an endpoint."""

from typing import Annotated, Literal

from pydantic import Field

from tailcut.core.spec.engine import PodSettings
from tailcut.core.spec.section import Duration, Section


class FlexSettings(Section):
    """Requests with `service_tier: flex`, which run only on spare time."""

    max_queue: int = Field(4096, ge=0, le=1_000_000)
    """Flex requests that may wait. One more is refused at once."""
    queue_timeout: Duration = "1h"
    """Longest wait for spare time."""
    max_slowdown_percent: int = Field(20, ge=0, le=1000)
    """How much longer other answers may take because of flex work. At 0 it runs only on idle replicas."""


ORIGIN = r"^(\*|[A-Za-z][A-Za-z0-9+.-]*://[^/ ]+/?)$"


class Routing(Section):
    """How a router queues and relays."""

    policy: Literal[
        "tailcut",
        "round-robin",
        "least-loaded",
        "lmetric",
        "llm-d-sticky",
        "llm-d-weighted",
        "dynamo",
        "llm-d-pd",
        "dynamo-pd",
    ] = "tailcut"
    """All but tailcut are for comparison, and leave queueing to engines. Only the two that end in -pd look at
    pools, for their roles."""
    pd_threshold_tokens: int | None = Field(None, ge=0)
    """For llm-d-pd and dynamo-pd: the uncached tokens from which a prompt is handed off. Default: 2048."""
    max_queue: int = Field(1024, ge=0, le=1_000_000)
    """Requests that may wait. One more is refused at once."""
    queue_timeout: Duration = "10m"
    """Longest wait in the queue, which covers a start from zero replicas."""
    max_delay: Duration = "10s"
    """A request is never passed by one of its own tenant, priority and objective that arrived more than this
    much later. Tenants take turns by the GPU time that they have had, whenever their requests came."""
    long_prompt_tokens: int = Field(8192, ge=1)
    """Longer prompts prefer any pool to the first, and do not get the slots that it keeps for short
    requests."""
    rebalance: bool = False
    """It has no effect. It is accepted so that stored services still open."""
    stall_timeout: Duration = "20s"
    """A worker that has work, and shows no progress at all for this long, is taken to have hung."""
    client_timeout: Duration = "60s"
    """How long in all a client may hold its answer up by not reading."""
    continue_answers: bool = True
    """Whether another worker finishes a streamed answer that has broken off. If false, it ends in an
    error."""
    cors_origins: list[Annotated[str, Field(pattern=ORIGIN)]] | None = None
    """Origins whose pages may call from a browser, such as https://app.example.com, or * for all. Default:
    none."""
    flex: FlexSettings = FlexSettings.model_validate({})
    """Work that runs only on spare time."""


class ClientService(Section):
    """The Service that clients call."""

    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """As in a Service."""
    labels: dict[str, str] | None = None
    """Further labels."""
    annotations: dict[str, str] | None = None
    """Annotations, such as a cloud's for its load balancer."""


class RouterPods(Section):
    """The routers of a service or of an endpoint."""

    replicas: int = Field(1, ge=1, le=64)
    """Routers. All of them serve, and they share the workers' slots."""
    api_keys_secret: str | None = None
    """Secret whose `keys.yaml` entry lists the clients' API keys. Default: for a service, the keys of its
    endpoints, and for an endpoint, those of each service. With none of them, anyone may call."""
    tls_secret: str | None = None
    """A kubernetes.io/tls Secret. With it, both client ports take only TLS."""
    env: dict[str, str] | None = None
    """Environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT."""
    request_log: bool = False
    """Write a JSON line for each request, without its text, to standard output."""
    log_features: bool = False
    """Add hashes of each prompt's words to those lines, which training on them needs. A dictionary can turn
    the hashes back into words."""
    pod: PodSettings | None = None
    """Placement, requests and template of the routers' pods. The container is named `router`."""
    service: ClientService | None = None
    """The type, labels and annotations of the Service that clients call."""


class Router(RouterPods, Routing):
    """The routers of a service."""
