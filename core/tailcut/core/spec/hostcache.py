"""A cache of KV in host memory: its size, when it cannot help, and how vLLM is given one."""

from tailcut.core.spec.engine import Engine, EngineSettings
from tailcut.core.spec.section import GIB, bytes_in

OFFLOADING_FLAG = "--kv-offloading-size"
_LEAST_BYTES_PER_GPU = 8 * GIB
"""Hardly any GPU has less KV than this."""


def host_cache_bytes(engine: EngineSettings) -> int:
    """Of one replica, over all its ranks. It is 0 where there is none."""
    return bytes_in(engine.host_cache) if engine.host_cache else 0


def bytes_in_each_pod(engine: Engine) -> int:
    """Each rank maps the whole of its own cache, on every node that it runs on."""
    ranks_in_a_pod = -(-engine.ranks // (engine.nodes or 1))
    return host_cache_bytes(engine) * ranks_in_a_pod // engine.ranks


def only_mirrors(size: str, kv_bytes: float) -> str:
    return (
        f"a hostCache of {size} cannot help: it holds a copy of all that the GPUs cache, so it must be "
        f"larger than their KV, which is {kv_bytes / GIB:,.0f}Gi"
    )


def check_host_cache(pool: str, engine: Engine, gpus: int) -> None:
    """Raises ValueError. The true size of the KV is known only once the GPU is, as in `tailcut simulate`."""
    if not (size := host_cache_bytes(engine)):
        return
    flags = engine.all_flags
    if engine.type == "torch" or (engine.type == "vllm" and not gpus):
        raise ValueError(f"pool {pool} has a hostCache, which only vLLM on GPUs can use")
    if engine.prefix_caching is False or "--no-enable-prefix-caching" in flags:
        raise ValueError(f"pool {pool} has a hostCache, which needs prefix caching")
    own = next((flag for flag in (OFFLOADING_FLAG, "--kv-transfer-config") if flag in flags), None)
    if own and engine.type != "custom":
        raise ValueError(f"pool {pool} has a hostCache, which its own {own} would replace: give only one")
    if engine.type == "sim":
        return
    if given := flags.number("--kv-cache-memory-bytes"):
        if size <= given * gpus:
            raise ValueError(f"pool {pool}: {only_mirrors(str(engine.host_cache), given * gpus)}")
    elif size <= _LEAST_BYTES_PER_GPU * gpus:
        raise ValueError(
            f"pool {pool}: {only_mirrors(str(engine.host_cache), _LEAST_BYTES_PER_GPU * gpus)} or more"
        )
