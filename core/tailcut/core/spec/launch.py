"""The command line of a worker: the same in a pod and in a local process."""

import json
import re

from tailcut.core.spec.engine import Engine, Sim
from tailcut.core.spec.section import seconds
from tailcut.core.spec.service import ADAPTERS_AT_ONCE, Pool, Spec

VLLM_IMAGE = "vllm/vllm-openai:v0.32.0"
_LORA: dict[str, object] = {"--enable-lora": True, "--max-loras": ADAPTERS_AT_ONCE, "--max-lora-rank": 64}


def _vllm(spec: Spec, pool: Pool, engine: Engine) -> dict[str, object]:
    stages, draft = engine.pipeline_parallel or 1, engine.speculative
    drafting = draft and {
        "method": draft.method,
        "num_speculative_tokens": draft.tokens,
        "model": draft.model,
    }
    return {
        "--served-model-name": spec.model_of(pool),
        "--enable-per-request-metrics": True,
        "--enable-prompt-tokens-details": True,
        "--scheduling-policy": "priority",
        "--max-num-batched-tokens": spec.batch_tokens_of(pool),
        "--long-prefill-token-threshold": engine.prefill_chunk_tokens,
        "--enable-prefix-caching": engine.prefix_caching is True,
        "--no-enable-prefix-caching": engine.prefix_caching is False,
        "--speculative-config": json.dumps({k: v for k, v in drafting.items() if v})
        if drafting and draft and draft.tokens
        else None,
        "--quantization": engine.quantization,
        "--kv-cache-dtype": engine.kv_cache_type,
        "--tensor-parallel-size": engine.tensor_parallel or max(1, spec.gpus_of(pool) // stages),
        "--pipeline-parallel-size": engine.pipeline_parallel,
    } | (_LORA if spec.takes_adapters(pool) else {})


def _sim(engine: Engine) -> dict[str, object]:
    sim = engine.sim or Sim.model_validate({})
    return {
        "--max-num-batched-tokens": engine.batch_tokens,
        "--long-prefill-token-threshold": engine.prefill_chunk_tokens,
        "--speculative-tokens": engine.speculative and engine.speculative.tokens,
        "--no-prefix-caching": engine.prefix_caching is False,
        "--profile": sim.profile,
        "--timing": sim.timing and sim.timing.model_dump_json(by_alias=True),
        "--tokens-per-second": sim.tokens_per_second,
        "--kv-tokens": sim.kv_tokens,
        "--startup-seconds": sim.startup and seconds(sim.startup),
        "--prompts": sim.prompts,
        "--batch-window-seconds": sim.batch_window and seconds(sim.batch_window),
        "--cold-seconds": sim.cold_for and seconds(sim.cold_for),
        "--pause-seconds": sim.pause and seconds(sim.pause),
        "--pause-every-seconds": sim.pause_every and seconds(sim.pause_every),
    }


def worker_env(spec: Spec, pool: Pool) -> dict[str, str]:
    """The variables that follow from the spec."""
    loading = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"} if spec.takes_adapters(pool) else {}
    return loading | (spec.engine_of(pool).env or {})


def worker_command(spec: Spec, pool: Pool, host: str, port: int) -> list[str]:
    engine, model = spec.engine_of(pool), spec.model_of(pool)
    if engine.command:
        known = {
            "model": model,
            "host": host,
            "port": port,
            "slots": spec.slots_of(pool),
            "gpus": spec.gpus_of(pool),
        }
        placeholder = re.compile(rf"\{{({'|'.join(known)})\}}")
        return [placeholder.sub(lambda found: str(known[found[1]]), word) for word in engine.command] + (
            engine.args or []
        )
    options: dict[str, object] = {
        "--host": host,
        "--port": port,
        "--max-num-seqs": spec.slots_of(pool),
        "--max-model-len": engine.context_length,
        # Without this, vLLM aborts running answers on SIGTERM.
        "--shutdown-timeout": round(spec.drain_s_of(pool)),
    }
    command = ["vllm", "serve", model] if engine.type == "vllm" else ["tailcut", "worker", engine.type, model]
    options |= (
        _vllm(spec, pool, engine) if engine.type == "vllm" else _sim(engine) if engine.type == "sim" else {}
    )
    for flag, value in options.items():
        if value is not None and value is not False:
            command += [flag] if value is True else [flag, str(value)]
    return command + (engine.args or [])
