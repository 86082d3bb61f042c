"""What keeps the clients of a shared service apart inside its engines."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.router.admit.readers import QUERIES, TEXTS

_INTERNAL_FIELDS = frozenset(
    # vLLM reads another request's KV or embeddings by these, from whatever address they name.
    "kv_transfer_params ec_transfer_params "
    # So do TensorRT-LLM and SGLang by these.
    "disaggregated_params bootstrap_host bootstrap_port bootstrap_room session_params "
    # These make them load an adapter from a path, run code that the client sent, or use a rank of its choice.
    "lora_request lora_path custom_logit_processor data_parallel_rank routed_dp_rank".split()
)
_PASSED_ON_WHOLE = ("vllm_xargs", "sampling_params", "extra_args")
"""Objects whose fields reach the engine as if they were the request's own."""
_WITH_PARTS = frozenset(("content_parts", *QUERIES, *TEXTS))
_names_a_medium = re.compile("image|audio|video").search


def refuse_internal_fields(request: dict[str, Any]) -> None:
    for name in _INTERNAL_FIELDS.intersection(request):
        if request[name] is not None:
            raise RequestError(
                Ending.INVALID, f"{name} is for the engines' own use, and no client may set it"
            )
    for name in _PASSED_ON_WHOLE:
        if isinstance(inner := request.get(name), dict):
            refuse_internal_fields(inner)


def refuse_internal_form_fields(body: bytes, fields: dict[str, str]) -> None:
    if b'name="vllm_xargs' in body or b"name=vllm_xargs" in body or _INTERNAL_FIELDS.intersection(fields):
        raise RequestError(
            Ending.INVALID, "a form cannot have vllm_xargs, or a field for the engines' own use"
        )


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    """Each object in a list of messages, and in their content."""
    is_token_ids = isinstance(value, list) and value and type(value[0]) is int
    for each in value if isinstance(value, list) and not is_token_ids else [value]:
        if isinstance(each, dict):
            yield each
            for inner in (each.get("content"), each.get("output")):
                if isinstance(inner, list | dict):
                    yield from _parts(inner)
        elif isinstance(each, list) and not is_token_ids:
            yield from _parts(each)


def names_cached_media(request: dict[str, Any]) -> bool:
    """vLLM keeps pictures and sounds under ids that clients choose, in a cache that takes no salt."""
    if request.get("features"):
        return True
    parts = (part for name in _WITH_PARTS.intersection(request) for part in _parts(request[name]))
    return any(part.get("uuid") and _names_a_medium(f"{part.get('type')} {list(part)}") for part in parts)


def cache_salt_for(key: Key, clients_own: str) -> str:
    """An engine reuses a prompt's KV only for requests with the same salt.

    A client's own salt divides its share of the cache further. No choice of it leads to another's share.
    """
    owner = f"group {key.cache_group}" if key.cache_group else f"tenant {key.tenant}"
    return hashlib.sha256(f"{owner}\n{clients_own}".encode(errors="replace")).hexdigest()[:32]
