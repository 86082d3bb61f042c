"""tailcut.v1.Inference, with the standard health and reflection services."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tailcut.core.endings import Ending, RequestError
from tailcut.core.errors import InputError
from tailcut.core.http.events import payloads
from tailcut.core.http.server import MAX_BODY_BYTES, MAX_CONNECTIONS
from tailcut.core.spec.section import seconds
from tailcut.router.admit.bodies import COUNTED_FROM_BYTES
from tailcut.router.admit.grpcbody import GrpcCall
from tailcut.router.api.grpc_messages import Replies
from tailcut.router.api.keepalive import KeepAlive
from tailcut.router.api.tls import Tls
from tailcut.router.relay.backpressure import Backpressure
from tailcut.router.request.client import Client
from tailcut.router.request.path import RequestPath
from tailcut.router.telemetry.record import Record
from tailcut.v1 import inference_pb2 as pb

SERVICE_NAME = "tailcut.v1.Inference"
MAX_CONNECTION_AGE_S = 30
_MAX_BUFFERED_BYTES = 256 << 10
_MAX_ERROR_BYTES = 1000
"""Each may be sent as three, and a client drops a status of over 8 KiB, code and all."""
_BETWEEN_MESSAGES_S = 0.025
"""A gRPC message costs several times an HTTP chunk, so tokens after the first may share one."""
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second router would share the port in silence
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # Or a burst of over 1,000 calls is cancelled at random before the queue has seen it.
    ("grpc.server.max_pending_requests", MAX_CONNECTIONS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CONNECTIONS),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    # A queued Complete is silent, so clients' keepalives must be allowed.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Clients reconnect, and so find new routers. There is no limit on the grace: running calls finish.
    ("grpc.max_connection_age_ms", MAX_CONNECTION_AGE_S * 1000),
]

Context = grpc.aio.ServicerContext[Any, Any]


async def _abort(context: Context, record: Record, error: RequestError) -> NoReturn:
    hint = [("retry-after", str(error.retry_after_s))] if error.retry_after_s else []
    hint += [("x-should-retry", "false")] * error.forbids_retry
    message = str(error).encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[error.ending.grpc_code], message, (*hint, *record.allowance))
    raise error


class _Outbox:
    """Events on their way from the relay, which does not wait, to the call, which does."""

    def __init__(self, backpressure: Backpressure) -> None:
        self._backpressure = backpressure
        self._events = bytearray()
        self._ready = asyncio.Event()
        self._resting = False
        self.has_written = False
        self.is_nudged = False
        self.wake = self._ready.set
        self.wait = self._ready.wait

    def write(self, events: bytes) -> None:
        self._events += events
        if not self._resting:
            self._ready.set()
        if len(self._events) > _MAX_BUFFERED_BYTES:
            self._backpressure.set_paused(True)

    def nudge(self) -> None:
        self.is_nudged = True
        self._ready.set()

    def rest(self) -> None:
        """Gathers what comes in the next moment. The end of the answer cuts it short."""
        self._resting = True
        asyncio.get_running_loop().call_later(_BETWEEN_MESSAGES_S, self._rested)

    def _rested(self) -> None:
        self._resting = False
        if self._events:
            self._ready.set()

    def take(self) -> bytes:
        events = bytes(self._events)
        self._events.clear()
        self._ready.clear()
        self._backpressure.set_paused(False)
        return events


class _Inference:
    """Each method reads its own message, so a key is checked first, and a large message is parsed
    elsewhere."""

    def __init__(self, path: RequestPath) -> None:
        self._path = path
        self._client_timeout_s = seconds(path.routing.client_timeout)
        self._keep_alive = KeepAlive()

    def handler(self) -> grpc.GenericRpcHandler:
        streamed, whole = grpc.stream_stream_rpc_method_handler, grpc.stream_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": streamed(self._generate, None, pb.GenerateReply.SerializeToString),
            "Complete": whole(self._complete, None, pb.GenerateReply.SerializeToString),
            "Predict": whole(self._predict, None, pb.Prediction.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    @contextlib.asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[tuple[Record, list[bytes]]]:
        """Gives the record and the message, and turns an error into the call's status."""
        metadata = {
            key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)
        }
        address = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        record = Record("grpc", metadata, address, time.monotonic())
        caller, size = None, 0
        try:
            with contextlib.suppress(RequestError):  # the path refuses it, unread, and records that
                caller = self._path.access.authenticate(metadata)
            body = [await self._message(context) if caller else b""]
            if caller and len(body[0]) > COUNTED_FROM_BYTES:
                self._path.bodies.charge(caller.key, len(body[0]))
                size = len(body[0])
            yield record, body
            if record.allowance:
                context.set_trailing_metadata(tuple(record.allowance))
        except RequestError as error:
            await _abort(context, record, error)
        finally:
            if caller:
                self._path.bodies.charge(caller.key, -size)

    async def _message(self, context: Context) -> bytes:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._client_timeout_s):
                if isinstance(message := await context.read(), bytes):
                    return message
        raise RequestError(Ending.INVALID, "the call had no message")

    def _shape(self, *, stream: bool) -> GrpcCall:
        access = self._path.access
        if access.has_keys:  # the path then finds the default of the caller's key
            return GrpcCall(stream, "")
        return GrpcCall(stream, self._path.directory.default_name(access.authenticate({})))

    async def _generate(self, _: object, context: Context) -> None:
        async with self._call(context) as (record, body):
            backpressure = Backpressure(self._client_timeout_s)
            outbox = _Outbox(backpressure)
            client = Client(backpressure, context.time_remaining(), outbox.write)
            running = asyncio.create_task(self._path.serve(record, body, self._shape(stream=True), client))
            self._keep_alive.watch(outbox, outbox.nudge)
            try:
                await self._stream(running, outbox, Replies(record), context)
            finally:
                self._keep_alive.forget(outbox)

    async def _stream(
        self, running: asyncio.Task[bytes], outbox: _Outbox, replies: Replies, context: Context
    ) -> None:
        call, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert call is not None
        timers = []

        def over(_: object) -> None:
            outbox.wake()
            if not running.cancelled() and not call.done():
                running.exception()  # read, in case the client never lets us report it
                timers.append(loop.call_later(self._client_timeout_s, call.cancel))

        running.add_done_callback(over)
        try:
            ended = False
            while not ended:
                await outbox.wait()
                ended = running.done()
                if written := replies.add(payloads(outbox.take())):
                    outbox.has_written = True
                    outbox.rest()
                elif outbox.is_nudged:
                    written = [pb.GenerateReply()]
                outbox.is_nudged = False
                for reply in written:
                    await context.write(reply)
                if running.done():
                    outbox.wake()
            running.result()
            await context.write(replies.last())
        except grpc.aio.InternalError:  # how a write fails when the client has just left
            return
        finally:
            running.remove_done_callback(over)
            running.cancel()
            for timer in timers:
                timer.cancel()

    async def _complete(self, _: object, context: Context) -> pb.GenerateReply:
        async with self._call(context) as (record, body):
            client = Client(Backpressure(self._client_timeout_s), context.time_remaining())
            answer = await self._path.serve(record, body, self._shape(stream=False), client)
            return Replies(record).unstreamed(answer)

    async def _predict(self, _: object, context: Context) -> pb.Prediction:
        async with self._call(context) as (record, body):
            ticket = await self._path.predict(record, body, self._shape(stream=False))
            return pb.Prediction(tokens=ticket.predicted, p90=ticket.p90, pool=record.home)


class GrpcServer:
    """The gRPC port."""

    def __init__(self, path: RequestPath, tls: Tls | None) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._tls = tls
        self._health = health.aio.HealthServicer()
        self._server.add_generic_rpc_handlers([_Inference(path).handler()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def listen(self, host: str, port: int) -> int:
        try:
            address, server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}", self._server
            port = (
                server.add_secure_port(address, self._tls.for_grpc())
                if self._tls
                else server.add_insecure_port(address)
            )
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
