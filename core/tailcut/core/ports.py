"""What the operator and the pods that it starts must agree on."""

HTTP_PORT = 8000
GRPC_PORT = 50051
ADMIN_PORT = 9090
PEER_PORT = 9091
WORKER_PORT = 8000
ROUTER_DRAIN_S = 600
LAST_SCRAPE_S = 65
"""The longest that a drained router waits to be scraped. Prometheus' default interval is 60 s."""
WORKER_KEY_VARIABLE = "TAILCUT_WORKER_KEY"
"""Gives a router the key that its workers demand."""
GENERATED_KEY_VARIABLE = "TAILCUT_GENERATED_WORKER_KEY"
"""Gives a router the key that the operator made for workers which have none of their own."""


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
