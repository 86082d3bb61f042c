"""What differs among engines. A worker is known by the `owned_by` of its model, and any other is taken
for vLLM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """One engine. The defaults are vLLM's."""

    owner: str
    priority_sign: int = 1
    """What a priority is multiplied by for it. 0 where it refuses the field."""
    continues_chats: bool = True
    """Whether it takes `continue_final_message`."""
    needs_model: bool = False
    """It refuses a request that names none."""
    shortens_paths: bool = False
    """It names a local model by the last part of its path."""
    program: str = ""
    """A part of its command, by which a custom engine is known."""
    key_flag: str = ""
    """Where it does not read VLLM_API_KEY."""


VLLM = Dialect("vllm")
SGLANG = Dialect("sglang", priority_sign=-1, program="sglang", key_flag="--api-key")
TENSORRT_LLM = Dialect(
    "tensorrt_llm", priority_sign=0, continues_chats=False, needs_model=True, shortens_paths=True
)
DIALECTS = {each.owner: each for each in (VLLM, SGLANG, TENSORRT_LLM)}
LIVE_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "sglang:realtime_tokens_total")
"""Metrics that move while a request runs. SGLang's other counters move only when one ends."""
