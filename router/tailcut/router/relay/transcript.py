"""An answer so far, kept so that another worker can continue it."""

from typing import Any

import msgspec

from tailcut.core.http.events import payloads

_USUAL_COMPLETION_CAP = 16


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
        self._chat, self._max_tokens = chat, max_tokens
        self.raw: list[bytes] = []
        self.fold_at = 512 if streams < 128 else 96
        """Raw events are 80 times the size of their text. Most answers end unparsed, unless memory is
        short."""
        self._text: list[str] = []
        self._first: _Chunk | None = None
        self._faithful = True
        self._prompt_tokens = self._tokens_before = 0
        self._unsent_space = ""
        self.tokens = 0
        """The engine's own count where it gives one, and otherwise one for each piece of text."""

    def fold(self) -> None:
        text = []
        try:
            for chunk in map(_chunk.decode, payloads(b"".join(self.raw))):
                self._first = self._first or chunk
                for choice in chunk.choices:
                    delta = choice.delta or _Delta(choice.text)
                    if delta.content:
                        text.append(delta.content)
                        self.tokens += 1
                    if delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.refusal:
                        self._faithful = False
                if chunk.usage and chunk.usage.completion_tokens:
                    self._prompt_tokens, self.tokens = (
                        chunk.usage.prompt_tokens,
                        chunk.usage.completion_tokens,
                    )
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._faithful = False
        if text:
            self._text.append("".join(text))
        self.raw.clear()

    def can_continue(self) -> bool:
        self.fold()
        # Without max_tokens, a completion may be capped by a default that only the engine knows.
        cap_is_known = self._chat or self._max_tokens or self.tokens > _USUAL_COMPLETION_CAP
        return bool(self._faithful and self._first and cap_is_known)

    @property
    def has_text(self) -> bool:
        return bool(self._text)

    @property
    def is_at_cap(self) -> bool:
        return bool(self._max_tokens and self.tokens >= self._max_tokens)

    def last_event(self) -> bytes:
        """For an answer that broke off with all its tokens given, and only its finish_reason missing."""
        assert self._first is not None
        nothing: dict[str, Any] = {"delta": {}} if self._chat else {"text": ""}
        choice = {"index": 0, "finish_reason": "length"} | nothing
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._tokens_before = self.tokens
        usage = {"prompt_tokens": 0, "completion_tokens": 0}
        return self.as_one_answer(
            {"object": kind, "model": self._first.model, "choices": [choice], "usage": usage}
        )

    def continuation(self, body: bytes) -> bytes:
        """The request for the rest of the answer to `body`."""
        request, said = msgspec.json.decode(body), "".join(self._text)
        # A chat template may trim the end of a message, so the engine is left to say that space again.
        text = said.rstrip() if self._chat else said
        self._unsent_space, self._tokens_before = said[len(text) :], self.tokens
        if not self._chat:
            request["prompt"] += text
        elif text:
            request["messages"].append({"role": "assistant", "content": text})
            request |= {"continue_final_message": True, "add_generation_prompt": False}
        for name in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if type(request.get(name)) in (int, float):
                request[name] = max(int(name != "min_tokens"), int(request[name]) - self.tokens)
        return msgspec.json.encode(request)

    def _without_repeated_space(self, text: str) -> str:
        while text and self._unsent_space:
            if not text[0].isspace():
                self._unsent_space = ""
            else:
                text, self._unsent_space = text[1:], self._unsent_space[1:]
        return text

    def as_one_answer(self, chunk: dict[str, Any]) -> bytes:
        """An event of the continuation, as the first worker would have sent it."""
        assert self._first is not None
        chunk |= {"id": self._first.id, "created": self._first.created}
        for choice in chunk.get("choices") or ():
            if delta := choice.get("delta"):
                delta.pop("role", None)
                if delta.get("content"):
                    delta["content"] = self._without_repeated_space(delta["content"])
        if usage := chunk.get("usage"):
            given = max(0, usage.get("prompt_tokens", 0) - self._tokens_before)
            usage["prompt_tokens"] = self._prompt_tokens or given
            usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + self._tokens_before
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        return b"data: " + msgspec.json.encode(chunk)
