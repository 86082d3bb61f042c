"""The command line of a worker: the same in a pod and in a local process."""

import json

from tailcut.core.spec import Pool, Spec, seconds

VLLM_IMAGE = "vllm/vllm-openai:v0.32.0"


def worker_command(spec: Spec, pool: Pool, host: str, port: int) -> list[str]:
    engine = spec.engine_of(pool)
    options: dict[str, object] = {
        "--host": host,
        "--port": port,
        "--max-num-seqs": spec.slots_of(pool),
        "--max-model-len": engine.context_length,
        # Without this, vLLM aborts running answers on SIGTERM.
        "--shutdown-timeout": round(spec.drain_s_of(pool)),
    }
    if engine.type == "vllm":
        command = ["vllm", "serve", spec.model, "--enable-per-request-metrics"]
        options["--served-model-name"] = spec.model
        options["--scheduling-policy"] = "priority"
        options["--max-num-batched-tokens"] = engine.batch_tokens
        if engine.prefix_caching is not None:
            command.append(
                "--enable-prefix-caching" if engine.prefix_caching else "--no-enable-prefix-caching"
            )
        if (draft := engine.speculative) and draft.tokens:
            settings = {"method": draft.method, "num_speculative_tokens": draft.tokens}
            options["--speculative-config"] = json.dumps(
                settings | ({"model": draft.model} if draft.model else {})
            )
        options["--tensor-parallel-size"] = max(1, spec.gpus_of(pool))
    else:
        command = ["tailcut", "worker", engine.type, spec.model]
    if engine.type == "sim":
        options["--max-num-batched-tokens"] = engine.batch_tokens
        options["--speculative-tokens"] = engine.speculative and engine.speculative.tokens
        command += ["--no-prefix-caching"] * (engine.prefix_caching is False)
    if engine.type == "sim" and engine.sim:
        options["--profile"] = engine.sim.profile
        options["--tokens-per-second"] = engine.sim.tokens_per_second
        options["--kv-tokens"] = engine.sim.kv_tokens
        options["--startup-seconds"] = engine.sim.startup and seconds(engine.sim.startup)
        options["--prompts"] = engine.sim.prompts
    for flag, value in options.items():
        if value is not None:
            command += [flag, str(value)]
    return command + (engine.args or [])
