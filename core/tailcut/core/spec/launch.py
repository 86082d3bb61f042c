"""The command line of a worker: the same in a pod and in a local process."""

import json
import re

from tailcut.core.dialects import DIALECTS
from tailcut.core.spec.engine import Engine, Sim
from tailcut.core.spec.flags import Flags
from tailcut.core.spec.hostcache import OFFLOADING_FLAG, host_cache_bytes
from tailcut.core.spec.nodes import ALONE, Node, node_flags
from tailcut.core.spec.pool import Pool
from tailcut.core.spec.roles import CONNECTOR_FLAG, connector_for
from tailcut.core.spec.section import GIB, seconds
from tailcut.core.spec.service import ADAPTERS_AT_ONCE, BATCH_TOKENS, MAX_ADAPTERS, Spec

VLLM_IMAGE = "vllm/vllm-openai:v0.32.0"
STEP_FLAG = "--max-num-batched-tokens"
_FLAGS_THAT_DECIDE_STEPS = (
    STEP_FLAG,
    "--no-enable-chunked-prefill",
    "--runner",
    "--convert",
    "--all2all-backend",
    "--performance-mode",
    "--config",
)
"""With any of these, the step size is left to the user or to vLLM."""
_LEAST_TIME_TO_LOAD_S = 3600


def tries_usual_step(spec: Spec, pool: Pool) -> bool:
    """Whether vLLM is given our step size unasked. Only a start shows whether the model can do with it. If it
    cannot, the engine is started again `without_step`, and vLLM then picks one that is large enough."""
    engine = spec.engine_of(pool)
    is_decided = engine.batch_tokens or any(flag in engine.all_flags for flag in _FLAGS_THAT_DECIDE_STEPS)
    return engine.type == "vllm" and not is_decided


def without_step(command: list[str]) -> list[str]:
    at = command.index(STEP_FLAG) if STEP_FLAG in command else len(command)
    return command[:at] + command[at + 2 :]


def time_to_load_s(spec: Spec) -> int:
    """How long an engine may take to download and load its model."""
    return max(_LEAST_TIME_TO_LOAD_S, round(seconds(spec.rollout.ready_within)))


def _lora(engine: Engine, *, is_leader: bool) -> dict[str, object]:
    return {
        "--enable-lora": True,
        "--max-loras": ADAPTERS_AT_ONCE,
        "--max-lora-rank": 64,
        # An adapter that fell out of memory would be fetched again inside a step. Only loaded ones take any.
        "--max-cpu-loras": max(MAX_ADAPTERS, engine.all_flags.number("--max-loras") or 0),
        # vLLM would start one for each rank, and then refuse to load adapters.
        "--api-server-count": 1 if engine.ranks > 1 and is_leader else None,
    }


def _vllm(spec: Spec, pool: Pool, engine: Engine, *, is_leader: bool) -> dict[str, object]:
    draft, slots = engine.speculative, spec.slots_of(pool) // engine.ranks
    drafting = draft and {
        "method": draft.method,
        "num_speculative_tokens": draft.tokens,
        "model": draft.model,
    }
    # A step must have room for a token of each answer.
    usual_step = max(slots, BATCH_TOKENS) if tries_usual_step(spec, pool) or slots > BATCH_TOKENS else None
    cache_bytes = host_cache_bytes(engine) // engine.ranks
    return {
        CONNECTOR_FLAG: pool.role and connector_for(pool.role, cache_bytes),
        OFFLOADING_FLAG: f"{cache_bytes / GIB:g}" if cache_bytes and not pool.role else None,
        "--served-model-name": spec.model_of(pool),
        "--enable-per-request-metrics": "--disable-log-stats" not in spec.flags_of(pool),
        "--enable-prompt-tokens-details": True,
        "--scheduling-policy": "priority",
        "--load-format": "runai_streamer" if spec.weights_of(pool).bucket_kind else None,
        STEP_FLAG: engine.batch_tokens or usual_step,
        "--long-prefill-token-threshold": engine.prefill_chunk_tokens,
        "--enable-prefix-caching": engine.prefix_caching is True,
        "--no-enable-prefix-caching": engine.prefix_caching is False,
        "--speculative-config": json.dumps({k: v for k, v in drafting.items() if v})
        if drafting and draft and draft.tokens
        else None,
        "--quantization": engine.quantization,
        "--kv-cache-dtype": engine.kv_cache_type,
        "--tensor-parallel-size": engine.width,
        "--pipeline-parallel-size": engine.pipeline_parallel,
    } | (_lora(engine, is_leader=is_leader) if spec.takes_adapters(pool) else {})


def _sim(engine: Engine) -> dict[str, object]:
    sim = engine.sim or Sim.model_validate({})
    return {
        STEP_FLAG: engine.batch_tokens,
        "--long-prefill-token-threshold": engine.prefill_chunk_tokens,
        "--speculative-tokens": engine.speculative and engine.speculative.tokens,
        "--no-prefix-caching": engine.prefix_caching is False,
        "--profile": sim.profile,
        "--timing": sim.timing and sim.timing.model_dump_json(by_alias=True, exclude_defaults=True),
        "--tokens-per-second": sim.tokens_per_second,
        "--kv-tokens": sim.kv_tokens,
        "--kv-bytes": sim.kv_bytes,
        "--host-cache": engine.host_cache,
        "--host-gigabytes-per-second": sim.host_gigabytes_per_second,
        "--tensor-parallel-size": engine.width if engine.width > 1 else None,
        "--link-gigabytes-per-second": sim.link_gigabytes_per_second,
        "--startup-seconds": sim.startup and seconds(sim.startup),
        "--prompts": sim.prompts,
        "--batch-window-seconds": sim.batch_window and seconds(sim.batch_window),
        "--cold-seconds": sim.cold_for and seconds(sim.cold_for),
        "--pause-seconds": sim.pause and seconds(sim.pause),
        "--pause-every-seconds": sim.pause_every and seconds(sim.pause_every),
        "--adapter-load-seconds": sim.adapter_load and seconds(sim.adapter_load),
    }


def worker_env(spec: Spec, pool: Pool) -> dict[str, str]:
    """The variables that follow from the spec."""
    loading = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"} if spec.takes_adapters(pool) else {}
    engine = spec.engine_of(pool)
    # With several ranks, vLLM otherwise gives up on its engines after 600 s, download included.
    waiting = {"VLLM_ENGINE_READY_TIMEOUT_S": str(time_to_load_s(spec))} if engine.ranks > 1 else {}
    return loading | waiting | (engine.env or {})


def key_flag(command: list[str]) -> str | None:
    """The flag that must follow `command` with the workers' key, for an engine that does not read
    VLLM_API_KEY."""
    known = (
        each
        for each in DIALECTS.values()
        if each.key_flag and any(each.program in word for word in command[:6])
    )
    return next((each.key_flag for each in known if each.key_flag not in Flags(command)), None)


def _custom_command(spec: Spec, pool: Pool, host: str, port: int, node: Node) -> list[str]:
    known = {
        "model": spec.weights_of(pool).path,
        "host": host,
        "port": port,
        "slots": spec.slots_of(pool),
        "gpus": spec.gpus_of(pool),
        "hostCacheGiB": f"{host_cache_bytes(spec.engine_of(pool)) / GIB:g}",
        "nodes": node.nodes,
        "nodeRank": node.rank,
        "leader": node.leader,
    }
    placeholder = re.compile(rf"\{{({'|'.join(known)})\}}")
    command = spec.engine_of(pool).command or ()
    return [placeholder.sub(lambda found: str(known[found[1]]), word) for word in command]


def worker_command(spec: Spec, pool: Pool, host: str, port: int, node: Node = ALONE) -> list[str]:
    engine, model = spec.engine_of(pool), spec.weights_of(pool).path
    if engine.command:
        return _custom_command(spec, pool, host, port, node) + (engine.args or [])
    options: dict[str, object] = {
        "--host": host,
        "--port": port,
        "--max-num-seqs": spec.slots_of(pool) // engine.ranks,
        "--max-model-len": engine.context_length,
        CONNECTOR_FLAG: pool.role and connector_for(pool.role),
        # Without this, vLLM aborts running answers on SIGTERM.
        "--shutdown-timeout": round(spec.drain_s_of(pool)),
    }
    command = ["vllm", "serve", model] if engine.type == "vllm" else ["tailcut", "worker", engine.type, model]
    if engine.type == "vllm":
        options |= _vllm(spec, pool, engine, is_leader=node.is_leader)
    elif engine.type == "sim":
        options |= _sim(engine)
    for flag, value in options.items():
        if value is not None and value is not False and not spec.flags_of(pool).settle(flag):
            command += [flag] if value is True else [flag, str(value)]
    return command + (engine.args or []) + (node_flags(engine, node) if node.nodes > 1 else [])
