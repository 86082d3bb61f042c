"""One request to a worker, answered in the shapes that vLLM uses."""

import asyncio
import functools
import os
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailcut.core import handoff
from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.server import EVENT_STREAM, JSON, Connection
from tailcut.core.prompt import prompts_of, read_prompt
from tailcut.workers.engine import Engine, Job

_encode = msgspec.json.encode


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Options(msgspec.Struct):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    stop: str | list[str] | None = None
    n: int | None = None


@dataclass(slots=True)
class Progress:
    """The tokens that an engine has given, which the router watches for a hang."""

    tokens: int = 0


@dataclass(slots=True)
class _Choice:
    index: int
    job: Job = field(init=False)
    parts: list[str] = field(default_factory=list)
    held: str = ""
    """Text that may turn out to be the start of a stop string."""
    tokens: int = 0
    begun: bool = False
    finish: str | None = None


def _until_stop(text: str, stops: list[str]) -> tuple[str, str, bool]:
    """The text to send, the text to hold, and whether a stop string was met."""
    if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
        return text[: min(found)], "", True
    start = max(0, len(text) - max(map(len, stops)))
    at = next(i for i in range(start, len(text) + 1) if any(stop.startswith(text[i:]) for stop in stops))
    return text[:at], text[at:], False


def room_for_answer(engine: Engine, prompt_tokens: int, max_tokens: int | None) -> int:
    room = engine.context_tokens - prompt_tokens
    if room < (max_tokens or 1):
        raise RequestError(
            Ending.INVALID,
            f"This model's maximum context length is {engine.context_tokens} tokens, and the "
            f"request has {prompt_tokens} tokens of prompt and asks for {max_tokens or 1} of output.",
        )
    return max_tokens or room


class Answer:
    """Starts a job for each choice, and writes what they emit."""

    def __init__(
        self,
        engine: Engine,
        model: str,
        request: dict[str, Any],
        chat: bool,
        client: Connection,
        progress: Progress,
    ) -> None:
        self._progress = progress
        prompt = read_prompt(request, chat=chat)
        try:
            options = msgspec.convert(request, _Options, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(Ending.INVALID, str(error)) from None
        if prompt.max_tokens == 0:
            raise RequestError(Ending.INVALID, "max_tokens must be at least 1")
        self._engine, self._chat, self._client, self._stream = engine, chat, client, bool(options.stream)
        self._usage = options.stream_options or _StreamOptions()
        self._stops = list(
            filter(None, [options.stop] if isinstance(options.stop, str) else options.stop or [])
        )
        kind = ("chat.completion" + ".chunk" * self._stream) if chat else "text_completion"
        identity = f"{'chatcmpl' if chat else 'cmpl'}-{os.urandom(8).hex()}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._chunk_head = b"data: " + _encode(self._head)[:-1]
        self._choices: list[_Choice] = []
        self._prompt_tokens = 0
        for one in [request] if chat else [request | {"prompt": p} for p in prompts_of(request)]:
            self._add(one, prompt.max_tokens, options.n or 1)
        self._left = len(self._choices)
        self._first_token_at = 0.0
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def _add(self, request: dict[str, Any], max_tokens: int | None, choices: int) -> None:
        prepared, tokens = self._engine.prepare(request, self._chat)
        room = room_for_answer(self._engine, tokens, max_tokens)
        self._prompt_tokens += tokens
        for _ in range(choices):
            choice = _Choice(len(self._choices))
            choice.job = Job(prepared, tokens, room, request, functools.partial(self._emit, choice))
            self._choices.append(choice)

    async def send(self) -> None:
        started_at = time.monotonic()
        if self._stream:
            self._client.start(EVENT_STREAM)
        try:
            for choice in self._choices:
                self._engine.start(choice.job)
            await self._ended
        finally:
            for choice in self._choices:
                self._engine.abort(choice.job)
        tokens, queued_s = sum(choice.tokens for choice in self._choices), self._choices[0].job.queued_s
        prompt = self._prompt_tokens
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "total_tokens": prompt + tokens,
            "completion_tokens": tokens,
        }
        if (cached := self._choices[0].job.cached_tokens) is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        last = self._head | {
            "choices": [] if self._stream else [self._unstreamed(choice) for choice in self._choices],
            "usage": usage,
            "system_fingerprint": self._engine.fingerprint,
            "metrics": {
                "time_to_first_token_ms": (self._first_token_at - started_at - (queued_s or 0)) * 1000,
                "generation_time_ms": (time.monotonic() - self._first_token_at) * 1000,
                "queue_time_ms": None if queued_s is None else queued_s * 1000,
            },
        }
        if kept_kv := self._choices[0].job.kept_kv:
            last[handoff.FIELD] = kept_kv
        if self._stream:
            self._client.write(
                b"data: %b\n\n" % _encode(last) * bool(self._usage.include_usage) + b"data: [DONE]\n\n"
            )
            self._client.end()
        else:
            self._client.send(200, JSON, _encode(last))

    def _unstreamed(self, choice: _Choice) -> dict[str, Any]:
        text = "".join(choice.parts)
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return {"index": choice.index, **content, "logprobs": None, "finish_reason": choice.finish}

    def _emit(self, choice: _Choice, text: str, tokens: int, finish: str | None) -> None:
        if choice.finish or self._ended.done():
            return
        if finish == "error":
            self._ended.set_exception(RequestError(Ending.INTERNAL, f"the engine failed: {text}"))
            return
        if not choice.begun:
            choice.begun, self._first_token_at = True, self._first_token_at or time.monotonic()
            if self._stream and self._chat:
                self._write(choice, b'"delta":{"role":"assistant","content":""}')
        if self._stops:
            text, choice.held, stopped = _until_stop(choice.held + text, self._stops)
            text, finish = (text, "stop") if stopped else (text + choice.held * bool(finish), finish)
        self._progress.tokens += tokens - choice.tokens
        choice.tokens, choice.finish = tokens, finish
        if self._stream:
            self._write(choice, (b'"delta":{"content":%b}' if self._chat else b'"text":%b') % _encode(text))
        else:
            choice.parts.append(text)
        if finish:
            self._engine.abort(choice.job)
            self._left -= 1
            if not self._left:
                self._ended.set_result(None)

    def _write(self, choice: _Choice, content: bytes) -> None:
        usage = b""
        if self._usage.continuous_usage_stats and self._usage.include_usage:
            counts = (choice.job.prompt_tokens, choice.job.prompt_tokens + choice.tokens, choice.tokens)
            usage = b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}' % counts
        self._client.write(
            b'%b,"choices":[{"index":%d,%b,"logprobs":null,"finish_reason":%b}]%b}\n\n'
            % (self._chunk_head, choice.index, content, _encode(choice.finish), usage)
        )
