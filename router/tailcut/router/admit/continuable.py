"""Whether another worker could finish a request's answer from the text so far.

Only fields that are known to be safe may be there. An unknown one may hold a grammar, which would begin
again.
"""

from typing import Any

from tailcut.core.prompt import Prompt

_SAFE = frozenset(
    """
    model messages prompt stream stream_options n max_tokens max_completion_tokens min_tokens
    temperature top_p top_k min_p seed repetition_penalty presence_penalty frequency_penalty logit_bias
    stop stop_token_ids ignore_eos parallel_tool_calls
    priority service_tier user safety_identifier metadata store
    request_id session_id prompt_cache_key cache_salt
    """.split()
)
_SAFE_WHEN: dict[str, list[Any]] = {
    "logprobs": [False],
    "echo": [False],
    "best_of": [1],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "skip_special_tokens": [True],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
}
"""Clients often spell out a default."""


def _is_safe(name: str, value: Any) -> bool:
    if name in _SAFE or value is None:
        return True
    # With its type, since `logprobs: 0` asks for them and equals False.
    return any(type(value) is type(safe) and value == safe for safe in _SAFE_WHEN.get(name, ()))


def is_continuable(request: dict[str, Any], prompt: Prompt) -> bool:
    has_text_prompt = prompt.chat or isinstance(request["prompt"], str)
    return prompt.choices == 1 and has_text_prompt and all(map(_is_safe, request, request.values()))
