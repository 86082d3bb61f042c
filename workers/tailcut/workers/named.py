"""/v1/messages and /v1/responses, for plain text: a chat in another shape, with named events."""

import asyncio
import os
from typing import Any

import msgspec

from tailcut.core import handoff
from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.server import EVENT_STREAM, JSON, Connection
from tailcut.core.prompt import led_by, read_prompt
from tailcut.workers.answer import Progress, room_for_answer
from tailcut.workers.engine import Engine, Job

Json = dict[str, Any]


class NamedAnswer:
    """One job. A subclass gives the shapes."""

    def __init__(
        self, engine: Engine, model: str, request: Json, client: Connection, progress: Progress
    ) -> None:
        self._engine = engine
        self._client = client
        self._progress = progress
        self._is_streamed = bool(request.get("stream"))
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.head = {"id": os.urandom(8).hex(), "model": model}
        self.text = ""
        self.tokens = 0
        self.finish: str | None = None
        chat = request | self.as_chat(request)
        max_tokens = read_prompt(chat, chat=True).max_tokens
        prepared, tokens = engine.prepare(chat, True)
        self.job = Job(prepared, tokens, room_for_answer(engine, tokens, max_tokens), chat, self._emit)

    def as_chat(self, request: Json) -> Json:
        raise NotImplementedError

    def reply(self) -> Json:
        """As it stands."""
        raise NotImplementedError

    def opening(self) -> list[Json]:
        raise NotImplementedError

    def delta(self, text: str) -> Json:
        raise NotImplementedError

    def closing(self) -> list[Json]:
        raise NotImplementedError

    @property
    def usage(self) -> Json:
        return {"input_tokens": self.job.prompt_tokens, "output_tokens": self.tokens}

    def _write(self, events: list[Json]) -> None:
        if self._is_streamed:
            lines = [
                b"event: %b\ndata: %b\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events
            ]
            self._client.write(b"".join(lines))

    def _emit(self, text: str, tokens: int, finish: str | None) -> None:
        if self._ended.done():
            return
        if finish == "error":
            self._ended.set_exception(RequestError(Ending.INTERNAL, f"the engine failed: {text}"))
            return
        if not self.tokens:
            self._write(self.opening())
        self._progress.tokens += tokens - self.tokens
        self.text += text
        self.tokens, self.finish = tokens, finish
        self._write([self.delta(text)])
        if finish:
            self._ended.set_result(None)

    async def send(self) -> None:
        if self._is_streamed:
            self._client.start(EVENT_STREAM)
        try:
            self._engine.start(self.job)
            await self._ended
        finally:
            self._engine.abort(self.job)
        self._write(self.closing())
        if self._is_streamed:
            self._client.end()
        else:
            kept_kv = {handoff.FIELD: self.job.kept_kv} if self.job.kept_kv else {}
            self._client.send(200, JSON, msgspec.json.encode(self.reply() | kept_kv))


class Message(NamedAnswer):
    """Anthropic's shape."""

    def as_chat(self, request: Json) -> Json:
        return {"messages": led_by(request.get("system"), request.get("messages"))}

    @property
    def _stop(self) -> Json:
        return {"stop_reason": self.finish and ("max_tokens" if self.finish == "length" else "end_turn")}

    def reply(self) -> Json:
        content = [{"type": "text", "text": self.text}] if self.finish else []
        message = {"type": "message", "role": "assistant", "content": content, "usage": self.usage}
        return self.head | message | self._stop

    def opening(self) -> list[Json]:
        block = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        return [{"type": "message_start", "message": self.reply()}, block]

    def delta(self, text: str) -> Json:
        return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}

    def closing(self) -> list[Json]:
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": self._stop, "usage": self.usage},
            {"type": "message_stop"},
        ]


class Response(NamedAnswer):
    """OpenAI's Responses."""

    def as_chat(self, request: Json) -> Json:
        given = request.get("input")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        led = led_by(request.get("instructions"), messages)
        return {"messages": led, "max_tokens": request.get("max_output_tokens")}

    def reply(self) -> Json:
        status = {None: "in_progress", "length": "incomplete"}.get(self.finish, "completed")
        message = {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": self.text}],
        }
        output = [message] if self.finish else []
        return self.head | {"object": "response", "status": status, "output": output, "usage": self.usage}

    def opening(self) -> list[Json]:
        return [{"type": "response.created", "response": self.reply()}]

    def delta(self, text: str) -> Json:
        return {"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": text}

    def closing(self) -> list[Json]:
        reply = self.reply()
        return [{"type": f"response.{reply['status']}", "response": reply}]


SHAPES = {b"/v1/messages": Message, b"/v1/responses": Response}
