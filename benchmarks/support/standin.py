"""An engine whose timing can take any form, and can change while it runs. It shares no code with the router's
cost model or with the sim engine.

It serves /v1/completions. A prompt begins with the length of its answer, and has a token for every 4 bytes.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailcut.core.http.listener import Server
from tailcut.core.http.server import EVENT_STREAM, JSON, TEXT, Connection, Request

_STEP_TOKENS = 2048


@dataclass(frozen=True)
class Form:
    """How long an engine's work takes."""

    step_s: Callable[[int, int], float]
    """The time of a step, given the answers that advance in it and the prompt tokens that it computes."""
    prompt_token_s: float = 0.0
    """Above zero, each prompt is computed on its own, outside the steps, and delays no other request."""


FORMS = {
    "additive": Form(lambda answers, prompt: 0.02 + 1e-4 * answers + 6e-5 * prompt),
    "roofline, padded": Form(
        lambda answers, prompt: max(0.024, 1e-4 * (prompt + 64 * math.ceil(answers / 16)))
    ),
    "prompts in parallel": Form(lambda answers, _: 0.02 * (1 + (answers / 64) ** 2), prompt_token_s=4e-4),
}


@dataclass(eq=False)
class _Sequence:
    index: int
    prompt_tokens: int
    length: int
    to_prefill: int
    output: "asyncio.Queue[tuple[_Sequence, int]]"
    tokens: int = 0
    decodes_from: float = 0.0


@dataclass
class StandIn:
    """Any field may be changed while it serves."""

    form: Form
    slots: int = 256
    kv_tokens: int = 400_000
    speed: float = 1.0
    tokens_at_once: int = 4
    """In one chunk of a stream. Except for a short answer, the first chunk has a single token."""
    holds_first_chunk: bool = False
    """The first chunk is as large as the others, as behind a proxy that buffers."""
    delay_s: float = 0.0
    """Before a request reaches the engine, as when a picture is fetched."""
    paused_until: float = 0.0
    has_metrics: bool = True
    url: str = ""
    _waiting: deque[_Sequence] = field(default_factory=deque)
    _running: list[_Sequence] = field(default_factory=list)
    _generated: int = 0

    @property
    def _kv_used(self) -> int:
        return sum(each.prompt_tokens + each.tokens for each in self._running)

    def _start_next(self) -> _Sequence | None:
        if not self._waiting or len(self._running) >= self.slots:
            return None
        if self._running and self._kv_used + self._waiting[0].prompt_tokens > 0.95 * self.kv_tokens:
            return None
        self._running.append(sequence := self._waiting.popleft())
        if self.form.prompt_token_s:
            prefill_s = self.form.prompt_token_s * sequence.prompt_tokens / self.speed
            sequence.decodes_from = time.monotonic() + prefill_s
            sequence.to_prefill = 0
        return sequence

    def _compute_prompts(self) -> int:
        """Returns the prompt tokens of the next step."""
        left, begun = _STEP_TOKENS, iter([each for each in self._running if each.to_prefill])
        while left and (sequence := next(begun, None) or self._start_next()):
            tokens = min(left, sequence.to_prefill)
            sequence.to_prefill -= tokens
            left -= tokens
        return _STEP_TOKENS - left

    async def _keep_stepping(self) -> None:
        while True:
            await asyncio.sleep(max(0.0, self.paused_until - time.monotonic()))
            prompt_tokens, now = self._compute_prompts(), time.monotonic()
            answers = [each for each in self._running if not each.to_prefill and each.decodes_from <= now]
            step_s = self.form.step_s(len(answers), prompt_tokens) / self.speed
            await asyncio.sleep(step_s if self._running else 0.01)
            self._generated += len(answers) + prompt_tokens
            for sequence in answers:
                sequence.tokens += 1
                is_first = sequence.tokens == 1 and not self.holds_first_chunk
                if (
                    is_first
                    or sequence.tokens == sequence.length
                    or not sequence.tokens % self.tokens_at_once
                ):
                    sequence.output.put_nowait((sequence, sequence.tokens))
            self._running = [each for each in self._running if each.tokens < each.length]

    async def _answer(self, body: dict[str, Any], client: Connection) -> None:
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        output: asyncio.Queue[tuple[_Sequence, int]] = asyncio.Queue()
        sequences = [
            _Sequence(index, len(text) // 4, int(text.split()[0]), len(text) // 4, output)
            for index, text in enumerate(prompts)
        ]
        if body.get("stream"):
            client.start(EVENT_STREAM)
        await asyncio.sleep(self.delay_s)
        self._waiting += sequences
        finished: list[dict[str, object]] = []
        try:
            while len(finished) < len(sequences):
                sequence, tokens = await output.get()
                finish = "stop" if tokens == sequence.length else None
                choice = {"index": sequence.index, "text": " word", "finish_reason": finish}
                if finish:
                    finished.append(choice)
                if body.get("stream"):
                    client.write(b"data: %b\n\n" % msgspec.json.encode({"choices": [choice]}))
        finally:
            self._waiting = deque(each for each in self._waiting if each.output is not output)
            self._running = [each for each in self._running if each.output is not output]
        usage = {
            "prompt_tokens": sum(each.prompt_tokens for each in sequences),
            "completion_tokens": sum(each.length for each in sequences),
        }
        if body.get("stream"):
            last = msgspec.json.encode({"choices": [], "usage": usage})
            client.write(b"data: %b\n\ndata: [DONE]\n\n" % last)
            client.end()
        else:
            client.send(200, JSON, msgspec.json.encode({"choices": finished, "usage": usage}))

    def _metrics(self) -> str:
        return (
            f"vllm:num_requests_running {len(self._running)}\n"
            f"vllm:num_requests_waiting {len(self._waiting)}\n"
            f'vllm:cache_config_info{{kv_cache_size_tokens="{self.kv_tokens}"}} 1\n'
            f"vllm:kv_cache_usage_perc {min(1, self._kv_used / self.kv_tokens)}\n"
            f"vllm:generation_tokens_total {self._generated}\n"
        )

    async def _handle(self, request: Request, client: Connection) -> None:
        if request.path == b"/v1/completions":
            await self._answer(msgspec.json.decode(b"".join(request.body)), client)
        elif request.path == b"/metrics":
            client.send(200, TEXT, self._metrics().encode() * self.has_metrics)
        else:  # this satisfies the router's probes, and lists the model
            client.send(200, JSON, b'{"data": [{"id": "m"}]}')

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        server = Server(self._handle)
        self.url = f"http://127.0.0.1:{await server.listen('127.0.0.1', 0)}"
        stepping = asyncio.create_task(self._keep_stepping())
        try:
            yield
        finally:
            stepping.cancel()
            await server.close(0)
