"""What differs among engines. A worker is known by the `owned_by` of its model, and any other is taken
for vLLM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """One engine."""

    owner: str
    priority_sign: int = 1
    """What a priority is multiplied by for it. 0 where it refuses the field."""
    needs_priority: bool = False
    """It puts a request that has no priority behind all others, and not at 0."""
    hides_aborts: bool = False
    """On some routes, it ends an answer that it has aborted just as it ends a whole one."""
    salts_only_chats: bool = False
    """It refuses a `cache_salt` on any other route."""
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

    @property
    def own_fields(self) -> dict[str, object]:
        """For the requests that a router makes of its own accord."""
        return {"priority": 0} if self.needs_priority else {}

    def priority_for(self, priority: int) -> int | None:
        """What to send it. None leaves the field out."""
        return self.priority_sign * priority if self.needs_priority else self.priority_sign * priority or None


VLLM = Dialect("vllm", hides_aborts=True)
SGLANG = Dialect("sglang", priority_sign=-1, needs_priority=True, program="sglang", key_flag="--api-key")
TENSORRT_LLM = Dialect(
    "tensorrt_llm",
    priority_sign=0,
    salts_only_chats=True,
    continues_chats=False,
    needs_model=True,
    shortens_paths=True,
)
_OWN = Dialect("tailcut-simulated"), Dialect("tailcut-torch")
DIALECTS = {each.owner: each for each in (VLLM, SGLANG, TENSORRT_LLM, *_OWN)}
LIVE_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "sglang:realtime_tokens_total")
"""Metrics that move while a request runs. SGLang's other counters move only when one ends."""
