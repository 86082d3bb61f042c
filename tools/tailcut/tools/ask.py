"""One streamed answer over gRPC."""

from collections.abc import Callable

import grpc

from tailcut.core.errors import InputError
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc


async def ask(
    address: str,
    request: pb.GenerateRequest,
    show: Callable[[str], object],
    key: str | None = None,
    roots: bytes | None = None,
) -> pb.GenerateReply:
    """The last reply, with the whole text. With `roots`, the certificates to trust, it uses TLS."""
    pieces, reply, options = [], pb.GenerateReply(), [("grpc.enable_http_proxy", 0)]
    tls = grpc.ssl_channel_credentials(roots) if roots else None
    metadata = [("authorization", f"Bearer {key.strip()}")] if key else []
    async with (
        grpc.aio.secure_channel(address, tls, options)
        if tls
        else grpc.aio.insecure_channel(address, options) as channel
    ):
        try:
            async for reply in pb_grpc.InferenceStub(channel).Generate(request, metadata=metadata):  # type: ignore[no-untyped-call]
                pieces.append(reply.text)
                show(reply.text)
        except grpc.aio.AioRpcError as error:
            if "failed to connect" in (error.details() or ""):
                advice = (
                    "does it use TLS, with that certificate?"
                    if tls
                    else "start one with `tailcut up`, or give --ca if it uses TLS"
                )
                raise InputError(f"no gRPC server answers at {address}: {advice}") from None
            raise InputError(f"{error.code().name}: {error.details()}") from None
    reply.text = "".join(pieces)
    return reply


def stages(timings: pb.Timings) -> dict[str, float]:
    names = "predict", "queue", "first_token", "decode", "total"
    return {name.replace("_", " "): getattr(timings, f"{name}_ms") for name in names}
