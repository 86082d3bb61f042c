"""An answer so far, kept so that another worker can continue it."""

from typing import Any

import msgspec

from tailcut.core.http.events import payloads

_USUAL_COMPLETION_CAP = 16
_THINKING = ("<think>", "</think>")
"""Chat templates rewrite a message that has these."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    refusal: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    text: str | None = None


class Usage(msgspec.Struct):
    """The running counts in a chunk."""

    prompt_tokens: int = 0
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    id: str = ""
    created: int = 0
    model: str = ""
    choices: list[_Choice] = []
    usage: Usage | None = None


_chunk = msgspec.json.Decoder(_Chunk)


class Transcript:
    """Keeps events as they came, and parses them only when it must."""

    def __init__(self, *, chat: bool, max_tokens: int | None, streams: int = 0) -> None:
        self.chat = chat
        self._max_tokens = max_tokens
        self.raw: list[bytes] = []
        self.fold_at = 512 if streams < 128 else 96
        """Raw events are 80 times the size of their text. Most answers end unparsed, unless memory is
        short."""
        self._text: list[str] = []
        self.first: _Chunk | None = None
        self.is_faithful = True
        """Whether the text says all that a worker needs to go on."""
        self.prompt_tokens = 0
        """As the first worker counted them."""
        self.stops: list[str] = []
        self.tokens = 0
        """The engine's own count where it gives one, and otherwise one for each piece of text."""

    def fold(self) -> None:
        text = []
        try:
            for chunk in map(_chunk.decode, payloads(b"".join(self.raw))):
                self.first = self.first or chunk
                for choice in chunk.choices:
                    delta = choice.delta or _Delta(choice.text)
                    if delta.content:
                        text.append(delta.content)
                        self.tokens += 1
                    if delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.refusal:
                        self.is_faithful = False
                if chunk.usage and chunk.usage.completion_tokens:
                    self.prompt_tokens = chunk.usage.prompt_tokens
                    self.tokens = chunk.usage.completion_tokens
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.is_faithful = False
        if text:
            self._text.append("".join(text))
        self.raw.clear()

    def can_continue(self) -> bool:
        self.fold()
        # Without max_tokens, a completion may be capped by a default that only the engine knows.
        cap_is_known = self.chat or self._max_tokens or self.tokens > _USUAL_COMPLETION_CAP
        is_rewritten = self.chat and any(tag in self.text for tag in _THINKING)
        return bool(self.is_faithful and self.first and cap_is_known and not is_rewritten)

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def text_to_send(self) -> str:
        """A chat template may trim the end of a message, so the engine is left to say that space again."""
        return self.text.rstrip() if self.chat else self.text

    @property
    def is_at_cap(self) -> bool:
        return bool(self._max_tokens and self.tokens >= self._max_tokens)

    def continuation(self, body: bytes) -> dict[str, Any]:
        """The request for the rest of the answer to `body`."""
        request: dict[str, Any] = msgspec.json.decode(body)
        stops = request.get("stop")
        self.stops = [
            stop for stop in (stops if type(stops) is list else [stops]) if type(stop) is str and stop
        ]
        if not self.chat:
            request["prompt"] += self.text
        elif text := self.text_to_send:
            request["messages"].append({"role": "assistant", "content": text})
            request |= {"continue_final_message": True, "add_generation_prompt": False}
        for name in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if type(request.get(name)) in (int, float):
                request[name] = max(int(name != "min_tokens"), int(request[name]) - self.tokens)
        return request
