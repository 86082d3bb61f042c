"""An engine behind the OpenAI API, with the metrics that the router reads under vLLM's names."""

import contextlib
import hmac
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.listener import Server
from tailcut.core.http.server import JSON, TEXT, Connection, Request
from tailcut.workers.answer import Answer, Progress
from tailcut.workers.engine import Engine
from tailcut.workers.named import SHAPES, NamedAnswer
from tailcut.workers.sim.connector import SIDE_CHANNEL, params_for


def _json(request: Request) -> dict[str, Any]:
    try:
        return msgspec.json.decode(b"".join(request.body), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RequestError(Ending.INVALID, f"the body is not a JSON object: {error}") from None


class _Routes:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model, self._created = engine, model, int(time.time())
        self._progress = Progress()
        self._adapters: dict[str, str] = {}
        self._key = os.environ.get("VLLM_API_KEY", "").strip().encode()

    def _answer(self, path: bytes, body: dict[str, Any], client: Connection) -> Answer | NamedAnswer:
        model = body.get("model") or self._model
        if model not in (self._model, *self._adapters):
            raise RequestError(Ending.NOT_FOUND, f"The model `{model}` does not exist.")
        if shape := SHAPES.get(path):
            return shape(self._engine, model, body, client, self._progress)
        return Answer(self._engine, model, body, b"chat" in path, client, self._progress)

    async def _generate(self, path: bytes, body: dict[str, Any], client: Connection) -> None:
        try:
            answer = self._answer(path, body, client)
        except RequestError:
            if self._engine.connector and (params := params_for(body, "do_remote_prefill")):
                self._engine.connector.release(params)
            raise
        await answer.send()

    def _metrics(self) -> str:
        load, connector = self._engine.load(), self._engine.connector
        values = {
            "num_requests_running": load.running,
            "num_requests_waiting": load.waiting,
            'num_requests_waiting_by_reason{reason="capacity"}': load.waiting - load.receiving,
            f'cache_config_info{{kv_cache_size_tokens="{load.kv_tokens}"}}': 1,
            "generation_tokens_total": self._progress.tokens,
            "kv_cache_usage_perc": load.kv_used,
            "nixl_xfer_time_seconds_count": connector and connector.transfers,
        }
        if load.host_loads:
            values['prompt_tokens_cached_by_source_total{source="host"}'] = load.host_loads[0]
            values["kv_offload_load_time_total"] = load.host_loads[1]
        return "".join(f"vllm:{name} {value}\n" for name, value in values.items() if value is not None)

    async def _load_adapter(self, body: dict[str, Any]) -> None:
        """Only its name has any effect. As in vLLM, a path must exist."""
        name, source = str(body.get("lora_name")), str(body.get("lora_path"))
        if name in self._adapters:
            raise RequestError(Ending.INVALID, f"The adapter {name} has already been loaded.")
        if source.startswith("/") and not Path(source).exists():
            raise RequestError(Ending.NOT_FOUND, f"No adapter found for {source}")
        await self._engine.load_adapter()
        self._adapters[name] = source

    def _cards(self) -> list[dict[str, Any]]:
        common = {"object": "model", "created": self._created, "owned_by": self._engine.fingerprint}
        own = {"id": self._model, **common, "max_model_len": self._engine.context_tokens}
        adapters = self._adapters.items()
        return [
            own,
            *({"id": name, **common, "root": source, "parent": self._model} for name, source in adapters),
        ]

    async def handle(self, request: Request, client: Connection) -> None:
        path, given = request.path, request.headers.get(b"authorization", b"").removeprefix(b"Bearer ")
        if self._key and path.startswith(b"/v1") and not hmac.compare_digest(given, self._key):
            raise RequestError(Ending.UNAUTHENTICATED, "Unauthorized")
        if path in (b"/v1/chat/completions", b"/v1/completions", *SHAPES):
            await self._generate(path, _json(request), client)
        elif path == b"/v1/load_lora_adapter":
            await self._load_adapter(_json(request))
            client.send(200, b"", b"")
        elif path == b"/v1/unload_lora_adapter":
            self._adapters.pop(str(_json(request).get("lora_name")), None)
            client.send(200, b"", b"")
        elif path == b"/health":
            client.send(200 if self._engine.healthy() else 503, b"", b"")
        elif path == b"/v1/models":
            client.send(200, JSON, msgspec.json.encode({"object": "list", "data": self._cards()}))
        elif path == b"/metrics":
            client.send(200, TEXT, self._metrics().encode())
        elif path == SIDE_CHANNEL and self._engine.connector:
            client.send(200, TEXT, self._engine.connector.answer(_json(request)).encode())
        else:
            raise RequestError(
                Ending.NOT_FOUND, f"{request.no_route()} in the engine {self._engine.fingerprint}"
            )


@contextlib.asynccontextmanager
async def serving(engine: Engine, model: str, host: str, port: int, drain_s: float) -> AsyncIterator[int]:
    """Serves inside the block, which gets the port. After it, running answers get `drain_s` to finish."""
    server = Server(_Routes(engine, model).handle)
    try:
        port = await server.listen(host, port)
        if engine.connector:
            engine.connector.port = port
        try:
            yield port
            await server.close(drain_s)
        finally:
            await server.close(0)
    finally:
        engine.close()
