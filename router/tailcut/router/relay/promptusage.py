"""Puts a first leg's counts of the prompt into the second leg's usage.

To the second leg the whole prompt looks cached, which the client would be told, and perhaps billed by.
"""

import re

import msgspec

# As each API spells them. Inside a JSON string quotes are escaped, so this matches no text of an answer.
_COUNT = re.compile(
    rb'"(cached_tokens|created_cache_tokens|cache_write_tokens|input_tokens|'
    rb'cache_read_input_tokens|cache_creation_input_tokens)": ?[\d.]+'
)
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class PromptUsage:
    """Made from the usage of a first leg, as JSON."""

    def __init__(self, usage: bytes) -> None:
        self._counts = {found[1]: found[0] for found in _COUNT.finditer(usage)}

    def _true_count(self, found: re.Match[bytes]) -> bytes:
        return self._counts.get(found[1], found[0])

    def events(self, events: bytes) -> bytes:
        return _COUNT.sub(self._true_count, events) if b'"usage"' in events else events

    def unstreamed(self, body: bytes) -> bytes:
        """Only at the top: a tool's input is JSON too."""
        fields = _fields(body)
        if "usage" not in fields:
            return body
        usage = _COUNT.sub(self._true_count, bytes(fields["usage"]))
        return msgspec.json.encode(fields | {"usage": msgspec.Raw(usage)})
