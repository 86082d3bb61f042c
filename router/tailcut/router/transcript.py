"""An answer so far, kept so that another worker can continue it."""

from typing import Any

import msgspec

from tailcut.core.http.events import payloads

FOLD_EVERY = 48
"""Raw events are about 80 times the size of their text, so they are parsed in batches and dropped."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    refusal: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    id: str = ""
    created: int = 0
    choices: list[_Choice] = []
    usage: Usage | None = None


_chunk = msgspec.json.Decoder(_Chunk)


class Transcript:
    def __init__(self) -> None:
        self.raw: list[bytes] = []
        self._text: list[str] = []
        self._first: _Chunk | None = None
        self._usage = Usage()
        self._faithful = True

    def fold(self) -> None:
        text = []
        try:
            for chunk in map(_chunk.decode, payloads(b"".join(self.raw))):
                self._first = self._first or chunk
                self._usage = chunk.usage or Usage()
                for choice in chunk.choices:
                    delta = choice.delta or _Delta(choice.text)
                    text.append(delta.content or "")
                    hidden = delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.refusal
                    if hidden or choice.finish_reason:
                        self._faithful = False
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._faithful = False
        self._text.append("".join(text))
        self.raw.clear()

    def can_continue(self, max_tokens: int | None) -> bool:
        self.fold()
        tokens = self._usage.completion_tokens
        # A chat template may trim the end of a message, and the engine would then repeat the space.
        text = "".join(self._text)
        return bool(self._faithful and tokens and tokens != max_tokens and text and not text[-1].isspace())

    def continuation(self, body: bytes, *, chat: bool) -> bytes:
        """The request for the rest of the answer to `body`."""
        request, text = msgspec.json.decode(body), "".join(self._text)
        self._before = self._usage
        if chat:
            request["messages"].append({"role": "assistant", "content": text})
            request |= {"continue_final_message": True, "add_generation_prompt": False}
        else:
            request["prompt"] += text
        for name in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if request.get(name):
                request[name] = max(name != "min_tokens", request[name] - self._before.completion_tokens)
        return msgspec.json.encode(request)

    def as_one_answer(self, chunk: dict[str, Any]) -> bytes:
        """An event of the continuation, as the first worker would have sent it."""
        assert self._first is not None
        chunk |= {"id": self._first.id, "created": self._first.created}
        for choice in chunk.get("choices") or ():
            (choice.get("delta") or {}).pop("role", None)
        if usage := chunk.get("usage"):
            usage["prompt_tokens"] = self._before.prompt_tokens
            usage["completion_tokens"] += self._before.completion_tokens
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        return b"data: " + msgspec.json.encode(chunk)
