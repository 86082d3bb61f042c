"""From the OpenAI JSON of an answer to gRPC replies."""

from collections.abc import Iterable
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.router.telemetry.record import Record
from tailcut.v1 import inference_pb2 as pb

_SKIPPED = msgspec.Raw()
_KNOWN = frozenset(("id", "object", "created", "model", "choices", "usage", "system_fingerprint"))
_KNOWN_IN_CHOICE = frozenset(("index", "delta", "message", "text", "finish_reason"))
_KNOWN_IN_MESSAGE = frozenset(("role", "content"))
_KNOWN_IN_USAGE = frozenset(("prompt_tokens", "completion_tokens", "total_tokens"))


def _unknown(fields: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    return {
        key: value for key, value in fields.items() if value is not None and key not in known and value != []
    }


class _PlainDelta(msgspec.Struct, forbid_unknown_fields=True):
    content: str = ""


class _PlainChoice(msgspec.Struct, forbid_unknown_fields=True):
    index: int = 0
    delta: _PlainDelta | None = None
    text: str = ""
    logprobs: None = None
    finish_reason: None = None
    stop_reason: None = None
    token_ids: None = None
    prompt_token_ids: None = None


class _PlainChunk(msgspec.Struct, forbid_unknown_fields=True):
    choices: tuple[_PlainChoice]
    id: msgspec.Raw = _SKIPPED
    object: msgspec.Raw = _SKIPPED
    created: msgspec.Raw = _SKIPPED
    model: msgspec.Raw = _SKIPPED
    usage: msgspec.Raw = _SKIPPED


_plain_chunk = msgspec.json.Decoder(_PlainChunk).decode


def _plain_text(data: bytes) -> str | None:
    """The text of a chunk that has nothing else to tell, as nearly all have not."""
    try:
        (choice,) = _plain_chunk(data).choices
    except ValueError:
        return None
    return choice.delta.content if choice.delta else choice.text


class Replies:
    """Builds one call's replies. Plain text that is there at the same time becomes one reply."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._chunk: dict[str, Any] = {}
        self._last = pb.GenerateReply()

    def _reply(self, chunk: dict[str, Any], choice: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        kind = "message" if "message" in choice else "delta"
        message = choice.get(kind) or {}
        extra, of_choice = _unknown(chunk, _KNOWN), _unknown(choice, _KNOWN_IN_CHOICE)
        if of_message := _unknown(message, _KNOWN_IN_MESSAGE):
            of_choice[kind] = of_message
        if of_choice:
            extra["choices"] = [of_choice]
        return str(message.get("content") or choice.get("text") or ""), extra

    def add(self, chunks: Iterable[bytes]) -> list[pb.GenerateReply]:
        replies: list[pb.GenerateReply] = []
        plain = False
        several = self._record.choices > 1
        for data in chunks:
            if (text := _plain_text(data)) is not None and not several:
                if plain:
                    replies[-1].text += text
                elif text:
                    replies.append(pb.GenerateReply(text=text))
                    plain = True
                continue
            chunk = self._note(data)
            if not chunk.get("choices"):
                self._last.extra.update(_unknown(chunk, _KNOWN))
            for choice in chunk.get("choices") or ():
                text, extra = self._reply(chunk, choice)
                index, finish = choice.get("index") or 0, choice.get("finish_reason") or ""
                self._last.finish_reason = finish or self._last.finish_reason
                finish = finish if several else ""
                if plain and not (extra or finish) and replies[-1].index == index:
                    replies[-1].text += text
                elif text or extra or finish:
                    replies.append(pb.GenerateReply(text=text, index=index, finish_reason=finish))
                    if extra:
                        replies[-1].extra.update(extra)
                    plain = not (extra or finish)
        return replies

    def _note(self, data: bytes) -> dict[str, Any]:
        try:
            chunk: dict[str, Any] = msgspec.json.decode(data, type=dict)
        except ValueError:
            raise RequestError(Ending.WORKER_FAILED, "the worker's answer is not a JSON object") from None
        self._chunk = chunk
        return chunk

    def unstreamed(self, body: bytes) -> pb.GenerateReply:
        chunk = self._note(body)
        choices = chunk.get("choices") or [{}]
        self._last.text, extra = self._reply(chunk, choices[0])
        self._last.finish_reason = choices[0].get("finish_reason") or ""
        self._last.extra.update(extra | ({"choices": choices} if len(choices) > 1 else {}))
        return self.last()

    def last(self) -> pb.GenerateReply:
        record, reply, chunk = self._record, self._last, self._chunk
        reply.pool, reply.request_id, reply.model = record.pool, record.id, str(chunk.get("model") or "")
        reply.revision = record.revision
        reply.predicted_tokens = record.prediction.tokens if record.prediction else 0
        reply.timings.CopyFrom(pb.Timings(**{f"{stage}_ms": ms for stage, ms in record.timings_ms().items()}))
        if usage := chunk.get("usage"):
            reply.usage.CopyFrom(pb.Usage(**{name: usage.get(name) for name in _KNOWN_IN_USAGE}))
            if details := _unknown(usage, _KNOWN_IN_USAGE):
                reply.extra.update({"usage": details})
        if fingerprint := chunk.get("system_fingerprint"):
            reply.extra.update({"system_fingerprint": fingerprint})
        return reply
