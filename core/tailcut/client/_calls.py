"""The two clients, and when they try again."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, Self, Unpack

import grpc

from tailcut.client._messages import Error, Messages, Options, Reply, reply_of, request_of
from tailcut.v1.inference_pb2_grpc import InferenceStub

_CHANNEL = [("grpc.max_receive_message_length", 256 << 20), ("grpc.initial_reconnect_backoff_ms", 200)]
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 8.0


class _Tries:
    """Of one call. Its timeout covers them all."""

    def __init__(self, retries: int, timeout_s: float | None) -> None:
        self._retries, self._failures = retries, 0
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self.answered = False

    @property
    def left_s(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def backoff_s(self, error: Any) -> float:
        """Raises Error when there is to be no further try."""
        hints = {entry[0]: entry[1] for entry in error.trailing_metadata() or ()}
        passing = "retry-after" in hints or error.code() == grpc.StatusCode.UNAVAILABLE
        wait_s = min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2.0**self._failures)
        wait_s = float(hints.get("retry-after", 0)) + random.uniform(wait_s / 2, wait_s)
        self._failures += 1
        spent = self._failures > self._retries or wait_s > (60 if self.left_s is None else self.left_s)
        if self.answered or spent or not passing or hints.get("x-should-retry") == "false":
            raise Error(error.code(), error.details()) from None
        return wait_s


class _Base:
    _grpc: Any

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: grpc.ChannelCredentials | None = None,
        retries: int = 3,
        timeout_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`tls` is what grpc.ssl_channel_credentials returns."""
        self._channel = (
            self._grpc.secure_channel(address, tls, _CHANNEL)
            if tls
            else self._grpc.insecure_channel(address, _CHANNEL)
        )
        self._stub = InferenceStub(self._channel)  # type: ignore[no-untyped-call]
        given = {**(headers or {}), **({"authorization": f"Bearer {api_key}"} if api_key else {})}
        self._metadata = [(name.lower(), value) for name, value in given.items()]
        self._limits = retries, timeout_s


class Client(_Base):
    """Calls a router's gRPC port, and waits for the reply."""

    _grpc = grpc

    def complete(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        request, tries = request_of(messages, options), _Tries(*self._limits)
        while True:
            try:
                return reply_of(self._stub.Complete(request, timeout=tries.left_s, metadata=self._metadata))
            except grpc.RpcError as error:
                time.sleep(tries.backoff_s(error))

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Iterator[Reply]:
        request, tries = request_of(messages, options), _Tries(*self._limits)
        while True:
            call = self._stub.Generate(request, timeout=tries.left_s, metadata=self._metadata)
            try:
                for message in call:
                    if message.ByteSize():  # an empty one only keeps the stream alive
                        tries.answered = True
                        yield reply_of(message)
                return
            except grpc.RpcError as error:
                time.sleep(tries.backoff_s(error))
            finally:
                call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """Make it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def complete(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        request, tries = request_of(messages, options), _Tries(*self._limits)
        while True:
            try:
                return reply_of(
                    await self._stub.Complete(request, timeout=tries.left_s, metadata=self._metadata)
                )
            except grpc.RpcError as error:
                await asyncio.sleep(tries.backoff_s(error))

    async def stream(self, messages: Messages, **options: Unpack[Options]) -> AsyncIterator[Reply]:
        request, tries = request_of(messages, options), _Tries(*self._limits)
        while True:
            call = self._stub.Generate(request, timeout=tries.left_s, metadata=self._metadata)
            try:
                async for message in call:
                    if message.ByteSize():  # an empty one only keeps the stream alive
                        tries.answered = True
                        yield reply_of(message)
                return
            except grpc.RpcError as error:
                await asyncio.sleep(tries.backoff_s(error))
            finally:
                call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
