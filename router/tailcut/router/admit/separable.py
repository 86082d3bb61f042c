"""Whether one worker could compute a request's prompt, and another answer from that KV.

Both must make the very same tokens of the request, and the second must need nothing of the prompt but its KV.
"""

from typing import Any

from tailcut.core.prompt import Prompt

_NOT_SEPARABLE = (
    # These need more of the prompt than its KV, or several sequences.
    "prompt_logprobs",
    "echo",
    "use_beam_search",
    # These are no text, so the router cannot tell what the engine makes of them.
    "prompt_embeds",
    "features",
    "content_parts",
)
_CLIENTS_TOOLS = (None, "function", "custom")
"""An engine runs any other kind of tool itself, with a new prompt after each call."""


def _asks_for(fields: Any, name: str) -> bool:
    """`prompt_logprobs: 0` asks for them, and equals False."""
    return isinstance(fields, dict) and fields.get(name) is not None and fields[name] is not False


def is_separable(request: dict[str, Any], prompt: Prompt) -> bool:
    sampling, tools = request.get("sampling_params"), request.get("tools")
    if any(_asks_for(request, name) or _asks_for(sampling, name) for name in _NOT_SEPARABLE):
        return False
    kinds = (tool.get("type") for tool in tools if isinstance(tool, dict)) if isinstance(tools, list) else ()
    # Each worker would fetch a picture for itself, and might get another.
    return (
        not prompt.makeup.media and prompt.max_tokens != 1 and all(kind in _CLIENTS_TOOLS for kind in kinds)
    )
