"""A worker that does what a test tells it to. It runs on aiohttp, and so shares no code with the router."""

import asyncio
import contextlib
import json

from aiohttp import web


def event(text=None, finish=None, tokens=None, **fields):
    choice = {"index": 0, "delta": {} if text is None else {"content": text}, "finish_reason": finish}
    chunk = {"id": "c1", "created": 1, "model": "m", "choices": [choice | fields.pop("choice", {})], **fields}
    if tokens is not None:
        chunk["usage"] = {"prompt_tokens": 5, "completion_tokens": tokens, "total_tokens": 5 + tokens}
    return b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":"), ensure_ascii=False).encode()


DONE = b"data: [DONE]\n\n"


def streams(*pieces, then_die=False):
    """A script that sends each piece in a read of its own."""

    async def script(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for piece in pieces:
            await reply.write(piece)
            await asyncio.sleep(0.002)
        if then_die:
            request.transport.abort()
        return reply

    return script


def answers(body, status=200):
    async def script(request):
        return web.json_response(body, status=status)

    return script


async def hangs(request):
    await asyncio.Future()


class Scripted:
    def __init__(self, script):
        self.script = script or streams(event("hi", tokens=1), event(finish="stop", tokens=1), DONE)
        self.own_script = answers({})
        """For the router's own requests."""
        self.bodies, self.headers, self.paths = [], [], []
        self.open = self.warm_ups = 0
        self.generating = asyncio.Event()
        self.generating.set()
        self.healthy = self.lists_models = True
        self.metrics = ""
        self.owner = "vllm"
        self.root = "team/m"

    def metrics_text(self):
        return self.metrics

    async def _handle(self, request):
        if request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        if request.path == "/v1/models" and not self.lists_models:
            return web.Response(status=502)
        if request.path == "/v1/models":
            return web.json_response(
                {
                    "object": "list",
                    "data": [{"id": "m", "object": "model", "owned_by": self.owner, "root": self.root}],
                }
            )
        if request.path == "/metrics":
            return web.Response(text=self.metrics_text())
        is_json = request.content_type == "application/json"
        body = await request.json() if is_json else dict(await request.post())
        if str(body.get("messages")).startswith("[{'role': 'user', 'content': 'hi "):  # the router's own
            self.warm_ups += 1
            await self.generating.wait()
            return await self.own_script(request)
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.paths.append(request.path)
        self.open += 1
        try:
            return await self.script(request)
        finally:
            self.open -= 1

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=1 << 27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        self.stop = runner.cleanup
        try:
            yield self
        finally:
            await runner.cleanup()
