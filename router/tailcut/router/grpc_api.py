"""tailcut.v1.Inference, with the standard health and reflection services."""

import asyncio
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tailcut.core.endings import RequestError
from tailcut.core.errors import InputError
from tailcut.core.http.events import payloads
from tailcut.core.http.server import MAX_BODY_BYTES
from tailcut.router.exchange import Exchange, request_id
from tailcut.router.grpc_messages import Replies, body_of
from tailcut.router.service import Service
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc

SERVICE_NAME = "tailcut.v1.Inference"
MAX_CONNECTION_AGE_S = 30
_MAX_BUFFERED_BYTES = 256 << 10
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second router would share the port in silence
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # A queued call is silent, so clients' keepalives must be allowed.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Clients reconnect, and so find new routers. There is no limit on the grace: running calls finish.
    ("grpc.max_connection_age_ms", MAX_CONNECTION_AGE_S * 1000),
]

Context = grpc.aio.ServicerContext[Any, Any]


async def _abort(context: Context, error: RequestError) -> NoReturn:
    hint = [("retry-after", str(error.retry_after_s))] if error.retry_after_s else []
    await context.abort(grpc.StatusCode[error.ending.grpc_code], str(error)[:1000], tuple(hint))
    raise error


class _Outbox:
    """Events on their way from the relay, which does not wait, to the call, which does."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._events = bytearray()
        self._ready = asyncio.Event()
        self.wake = self._ready.set

    def write(self, events: bytes) -> None:
        self._events += events
        self._ready.set()
        if len(self._events) > _MAX_BUFFERED_BYTES:
            self._exchange.backpressure(True)

    async def wait(self) -> None:
        await self._ready.wait()

    def take(self) -> bytes:
        events = bytes(self._events)
        self._events.clear()
        self._ready.clear()
        if len(events) > _MAX_BUFFERED_BYTES:
            self._exchange.backpressure(False)
        return events


class _Inference(pb_grpc.InferenceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    def _exchange(self, context: Context) -> Exchange:
        metadata = {entry[0]: entry[1] for entry in context.invocation_metadata() or ()}
        return Exchange(self._service, request_id(str(metadata.get("x-request-id", ""))), "grpc")

    def _body(self, request: pb.GenerateRequest, stream: bool) -> tuple[bytes, bool]:
        return body_of(request, stream=stream, default_model=next(iter(self._service.workers.models), ""))

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        exchange = self._exchange(context)
        outbox, replies = _Outbox(exchange), Replies(exchange)
        try:
            body, chat = self._body(request, stream=True)
            timeout_s = context.time_remaining()
            run = exchange.run(
                [body], chat=chat, opened=lambda: None, write=outbox.write, timeout_s=timeout_s
            )
            running = asyncio.create_task(run)
            running.add_done_callback(lambda _: outbox.wake())
            try:
                ended = False
                while not ended:
                    await outbox.wait()
                    ended = running.done()
                    for reply in replies.add(payloads(outbox.take())):
                        await context.write(reply)
                    if running.done():
                        outbox.wake()
                running.result()
            finally:
                running.cancel()
            await context.write(replies.last())
        except RequestError as error:
            await _abort(context, error)

    async def Complete(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateReply:
        exchange = self._exchange(context)
        try:
            body, chat = self._body(request, stream=False)
            whole = await exchange.run(
                [body],
                chat=chat,
                opened=lambda: None,
                write=lambda _: None,
                timeout_s=context.time_remaining(),
            )
            return Replies(exchange).whole(whole)
        except RequestError as error:
            await _abort(context, error)

    async def Predict(self, request: pb.GenerateRequest, context: Context) -> pb.Prediction:
        try:
            body, chat = self._body(request, stream=False)
            admitted, _ = await self._service.admit([body], chat=chat)
        except RequestError as error:
            await _abort(context, error)
        config, prediction = self._service.config, self._service.predictor.predict(admitted.prompt)
        pool = config.pools[config.home(prediction.tokens)].name
        return pb.Prediction(tokens=prediction.tokens, p90=prediction.p90, pool=pool)


class GrpcServer:
    def __init__(self, service: Service) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        pb_grpc.add_InferenceServicer_to_server(_Inference(service), self._server)  # type: ignore[no-untyped-call]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def listen(self, host: str, port: int) -> int:
        try:
            port = self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError:
            raise InputError(
                f"cannot listen on {host}:{port}: the address is in use or not available"
            ) from None
        await self.set_serving(False)
        await self._server.start()
        return port

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def close(self, grace_s: float) -> None:
        await self.set_serving(False)
        await self._server.stop(grace_s)
