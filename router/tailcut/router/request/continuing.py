"""Asks a worker what a continuation depends on. It reads only the usage of one-token answers, so an engine
needs no /tokenize."""

import asyncio
from typing import Any

import msgspec

from tailcut.core.http.client import TransportError
from tailcut.core.target import Target
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.summary import summary_of
from tailcut.router.relay.transcript import Transcript

_TIMEOUT_S = 30.0
_QUESTION = {"role": "user", "content": "hi there"}
_ONE_TOKEN = {"role": "assistant", "content": "The"}


class Continuing:
    """Remembers, for each model, whether it goes on from an unfinished message."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._findings: dict[Target, asyncio.Task[bool | None]] = {}

    async def _prompt_tokens(self, url: str, path: bytes, request: dict[str, Any]) -> int | None:
        """0 where the worker answers without saying, and None where it does not answer."""
        own = self._workers.dialect_at(url).own_fields | {"model": self._workers.name_at(url)}
        asked = own | request | {"max_tokens": 1}
        try:
            reply = await self._workers.origin(url).fetch(path, [msgspec.json.encode(asked)], _TIMEOUT_S)
        except TransportError:
            return None
        return None if reply.status >= 429 else summary_of([reply.body]).prompt_tokens or 0

    async def _find_out(self, url: str) -> bool | None:
        """Some chat templates close the message whatever they are told, and give no error."""
        begun = {"messages": [_QUESTION, _ONE_TOKEN], "add_generation_prompt": False}
        requests = {"messages": [_QUESTION]}, begun | {"continue_final_message": True}, begun
        question, left_open, closed = [
            await self._prompt_tokens(url, b"/v1/chat/completions", request) for request in requests
        ]
        if question is None or left_open is None or closed is None:
            return None
        return not question or left_open <= question + 1 or left_open < closed

    async def model_continues(self, url: str, target: Target) -> bool | None:
        """None if the worker does not answer. One that counts no tokens is believed, and watched for a start
        over."""
        if not self._workers.dialect_at(url).continues_chats:
            return False
        if (finding := self._findings.get(target)) is None:
            finding = self._findings[target] = asyncio.create_task(self._find_out(url))
        if (found := await asyncio.shield(finding)) is None:
            self._findings.pop(target, None)
        return found

    async def rest_of(self, url: str, path: bytes, transcript: Transcript, body: bytes) -> list[bytes]:
        """The request for the rest of the answer.

        An engine holds back text that may begin a stop string, but counts it. So where there are stop
        strings, the text that did come is counted again.
        """
        request = transcript.continuation(body)
        if transcript.stops and transcript.prompt_tokens:
            left_out = ("stream", "stream_options", "max_completion_tokens", "min_tokens")
            unstreamed = {name: value for name, value in request.items() if name not in left_out}
            said = (await self._prompt_tokens(url, path, unstreamed) or 0) - transcript.prompt_tokens
            if 0 <= said < transcript.tokens <= said + max(map(len, transcript.stops)):
                transcript.tokens = said
                request = transcript.continuation(body)
        return [msgspec.json.encode(request)]
