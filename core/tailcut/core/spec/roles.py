"""What must hold for the pools of a service to hand KV to each other."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from tailcut.core import handoff
from tailcut.core.spec.engine import Engine

Role = Literal["prefill", "decode"]
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
"""As vLLM calls them."""
CONNECTOR_FLAG = "--kv-transfer-config"


class RolePool(NamedTuple):
    """A pool that has a role, with its settings."""

    name: str
    role: Role
    engine: Engine


def connector_for(role: Role, host_cache_bytes: int = 0) -> str:
    """With `recompute`, a consumer computes the prompt itself when the KV cannot be fetched.

    vLLM's flag for a host cache would replace this connector, so that cache becomes a second one.
    """
    nixl = {"kv_connector": "NixlConnector", "kv_role": KV_ROLES[role], "kv_load_failure_policy": "recompute"}
    if not host_cache_bytes:
        return json.dumps(nixl)
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": host_cache_bytes},
    }
    both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [nixl, offloading]}}
    return json.dumps(nixl | both)


def _draft_of(engine: Engine) -> object:
    return (
        (draft.method, draft.model)
        if (draft := engine.speculative) and draft.tokens and draft.model
        else None
    )


_SHAPING_FIELDS: dict[str, Callable[[Engine], object]] = {
    "quantization": lambda engine: engine.quantization,
    "kvCacheType": lambda engine: engine.kv_cache_type,
    "speculative": _draft_of,
}
_SHAPING_FLAGS = """
    --quantization --kv-cache-dtype --dtype --speculative-config --attention-backend --revision --hf-overrides
    --tokenizer --tokenizer-mode --tokenizer-revision --chat-template --chat-template-content-format
    --default-chat-template-kwargs --lora-modules
    """.split()
"""These fields and flags decide which tokens a prompt becomes, or what their KV is."""


def _own_connector(pool: RolePool) -> dict[str, Any]:
    try:
        return dict(json.loads("".join(pool.engine.all_flags.values(CONNECTOR_FLAG))))
    except (ValueError, TypeError):
        raise ValueError(
            f"give pool {pool.name} its {CONNECTOR_FLAG} as one JSON object, or leave it out"
        ) from None


def _check_own_connector(pool: RolePool) -> None:
    given = _own_connector(pool)
    if given.get("kv_role") != KV_ROLES[pool.role]:
        raise ValueError(f"the {CONNECTOR_FLAG} of pool {pool.name} must have kv_role {KV_ROLES[pool.role]}")
    extra = given.get("kv_connector_extra_config")
    lease_s = extra.get("kv_lease_duration") if isinstance(extra, dict) else None
    if isinstance(lease_s, int | float) and lease_s < handoff.LEASE_S:
        raise ValueError(f"routers count on a kv_lease_duration of at least {handoff.LEASE_S:.0f} s")


def _check_pair(producer: RolePool, consumer: RolePool) -> None:
    both = f"pools {producer.name} and {consumer.name} hand KV over"
    differing = [name for name, of in _SHAPING_FIELDS.items() if of(producer.engine) != of(consumer.engine)]
    ours, theirs = producer.engine.all_flags, consumer.engine.all_flags
    differing += [flag for flag in _SHAPING_FLAGS if ours.values(flag) != theirs.values(flag)]
    if differing:
        raise ValueError(f"{both}, so they must have the same {differing[0]}")
    narrow, wide = sorted([producer.engine.width, consumer.engine.width])
    if wide % narrow:
        raise ValueError(f"{both}, so the tensorParallel of one must be a multiple of the other's")


def check_roles(pools: Sequence[RolePool]) -> None:
    """Raises ValueError. These are the rules that the API server cannot check."""
    for pool in pools:
        if pool.engine.stages > 1:
            raise ValueError(
                f"pool {pool.name} has a role, and vLLM hands no KV over between pipeline stages"
            )
        if CONNECTOR_FLAG in pool.engine.all_flags:
            _check_own_connector(pool)
    for producer in (pool for pool in pools if pool.role == "prefill"):
        for consumer in (pool for pool in pools if pool.role == "decode"):
            _check_pair(producer, consumer)
