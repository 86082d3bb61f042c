"""The text that a model reads in a message's parts, in the shapes of chat, responses and messages.

A part is a picture, a sound or a file only if it says so. Any other counts as the words in it, however they
are nested, so a kind of part that is not known here still comes out near its size.
"""

import zlib
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError

BYTES_PER_TOKEN = 4
"""Where nothing better has been learned."""
MEDIA_TOKENS = 768
MAX_MEDIA = 4096
_MEDIA_FIELDS = (
    "image_url",
    "image_pil",
    "image_embeds",
    "audio_url",
    "input_audio",
    "audio_embeds",
    "video_url",
)
_MEDIA_TYPES = frozenset(
    (*_MEDIA_FIELDS, "image", "input_image", "computer_screenshot", "file", "input_file")
)
_UNREAD = {"type", "id", "call_id", "tool_use_id", "status", "role", "media_type", "annotations", "citations"}
_UNREAD |= {"cache_control", "signature", "encrypted_content", "logprobs"}
"""Fields that no model reads. Some of them change from turn to turn."""
_UNREAD_TEXT = "x-anthropic-billing-header"
"""Claude Code opens its system prompt with such a part, new each time, and vLLM drops it."""


def is_media(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind, source = part.get("type"), part.get("source")
    if kind == "document":
        return isinstance(source, dict) and source.get("type") not in ("text", "content")
    if isinstance(kind, str):
        return kind in _MEDIA_TYPES
    return any(field in part for field in _MEDIA_FIELDS)


class Parts:
    """Reads one request. What is not text stands as filler of its nominal size, and is counted."""

    def __init__(self) -> None:
        self.media = 0
        self.token_ids = 0

    def text_of(self, content: Any) -> str:
        """Of a message's content, or of a prompt."""
        if not (content is None or isinstance(content, str | list)):
            raise RequestError(Ending.INVALID, "a prompt or a message's content must be a string or a list")
        return self._words(content)

    def _words(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, dict):
            return self._filler(value) if is_media(value) else self._words_of_part(value)
        if not isinstance(value, list):
            return ""
        if value and type(value[0]) is int:
            if set(map(type, value)) != {int}:
                raise RequestError(Ending.INVALID, "a prompt of token ids must hold only whole numbers")
            self.token_ids += len(value)
            return "".join([f"{token % 4096:03x} " for token in value])
        return "\n".join(filter(None, map(self._words, value)))

    def _words_of_part(self, part: dict[str, Any]) -> str:
        if isinstance(text := part.get("text"), str):
            return "" if text.startswith(_UNREAD_TEXT) else text
        if part.get("type") == "redacted_thinking":
            return ""
        # A tool's arguments are the caller's own JSON, in which no name means anything here.
        words = [
            msgspec.json.encode(value).decode() if name == "input" else self._words(value)
            for name, value in part.items()
            if name not in _UNREAD
        ]
        return "\n".join(filter(None, words))

    def _filler(self, part: dict[str, Any]) -> str:
        self.media += 1
        if self.media > MAX_MEDIA:  # or a small body could grow without bound
            raise RequestError(
                Ending.INVALID, f"the images and other media are over the limit of {MAX_MEDIA}"
            )
        read = {name: value for name, value in part.items() if name not in _UNREAD}
        return f"{zlib.crc32(msgspec.json.encode(read)):08x}".ljust(MEDIA_TOKENS * BYTES_PER_TOKEN)


def text_of(content: Any) -> str:
    return Parts().text_of(content)
