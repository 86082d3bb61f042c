"""What the operator and the pods that it starts must agree on."""

HTTP_PORT = 8000
GRPC_PORT = 50051
ADMIN_PORT = 9090
PEER_PORT = 9091
WORKER_PORT = 8000
ROUTER_DRAIN_S = 600


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
