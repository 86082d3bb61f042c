"""Joins the rest of an answer to what its client already has, as if one worker had sent it all.

The first words are held back until two things are clear: that the model is not starting over, and that they
do not complete a stop string which began before the break.
"""

from typing import Any

from tailcut.core.http.client import TransportError
from tailcut.router.relay.transcript import Transcript

Chunk = dict[str, Any]

_OPENING_CHARACTERS = 16
_LEAST_OPENING = 3
"""A shorter one may well come twice, as in ** or 11."""
_LEAST_WHEN_CUT_SHORT = 8


def _opening(text: str) -> str:
    """What the answer would say if it started over. Empty where it repeats itself anyway."""
    text = text.strip()
    opening = text[:_OPENING_CHARACTERS]
    repeats = any(f"{text}{gap}{opening}".find(opening, 1) < len(text) for gap in ("", " "))
    return "" if repeats or len(opening) < _LEAST_OPENING else opening


class Seam:
    """For one continuation. Make it once the transcript's count of tokens is final."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._tokens_before = transcript.tokens
        self._prompt_tokens = transcript.prompt_tokens
        text = transcript.text
        self._unsent_space = text[len(transcript.text_to_send) :]
        self._opening = _opening(text)
        self._rests_of_stops = [
            stop[at:] for stop in transcript.stops for at in range(1, len(stop)) if text.endswith(stop[:at])
        ]
        self._held: list[Chunk] | None = []
        self._new_text = ""
        self.has_stopped = False

    def finish(self, reason: str, usage: Chunk | None = None) -> Chunk:
        """A last chunk, for an answer that needs no more text."""
        first, chat = self._transcript.first, self._transcript.chat
        assert first is not None
        nothing: Chunk = {"delta": {}} if chat else {"text": ""}
        chunk = {
            "object": "chat.completion.chunk" if chat else "text_completion",
            "model": first.model,
            "choices": [{"index": 0, "finish_reason": reason} | nothing],
        }
        return self._as_first_worker(chunk | {"usage": {"prompt_tokens": 0}}) | (
            {"usage": usage} if usage else {}
        )

    def joined(self, chunk: Chunk) -> list[Chunk]:
        """The chunks that may now be sent."""
        try:
            chunk = self._as_first_worker(chunk)
            if self._held is None:
                return [chunk]
            choices = chunk.get("choices") or ()
            for choice in choices:
                self._new_text += (choice.get("delta") or {}).get("content") or choice.get("text") or ""
            is_last = any(choice.get("finish_reason") for choice in choices)
        except (AttributeError, TypeError):
            raise TransportError("an event does not have OpenAI's shape") from None
        self._held.append(chunk)
        if any(self._new_text.startswith(rest) for rest in self._rests_of_stops):
            self.has_stopped = True
            return [self.finish("stop", chunk.get("usage"))]
        may_stop = any(rest.startswith(self._new_text) for rest in self._rests_of_stops)
        if (self._may_start_over(is_last=is_last) or may_stop) and not is_last:
            return []
        held, self._held = self._held, None
        return held

    def _may_start_over(self, *, is_last: bool) -> bool:
        """Raises once it is sure."""
        new, opening = self._new_text.lstrip(), self._opening
        if not (opening and opening.startswith(new[: len(opening)])):
            return False
        if len(new) >= len(opening) or (is_last and len(new) >= _LEAST_WHEN_CUT_SHORT):
            self._transcript.is_faithful = False
            raise TransportError("the model started the answer over")
        return True

    def _without_repeated_space(self, text: str) -> str:
        while text and self._unsent_space:
            if not text[0].isspace():
                self._unsent_space = ""
            else:
                text, self._unsent_space = text[1:], self._unsent_space[1:]
        return text

    def _as_first_worker(self, chunk: Chunk) -> Chunk:
        first = self._transcript.first
        assert first is not None
        chunk |= {"id": first.id, "created": first.created}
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
            if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
        return chunk
