"""One streamed answer over gRPC."""

from collections.abc import Callable

import grpc

from tailcut.core.errors import InputError
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc


async def ask(address: str, request: pb.GenerateRequest, show: Callable[[str], object]) -> pb.GenerateReply:
    """Passes each piece of text to `show`, and returns the last reply with the whole text in it."""
    pieces, reply = [], pb.GenerateReply()
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            async for reply in pb_grpc.InferenceStub(channel).Generate(request):  # type: ignore[no-untyped-call]
                pieces.append(reply.text)
                show(reply.text)
        except grpc.aio.AioRpcError as error:
            if "failed to connect" in (error.details() or ""):
                raise InputError(
                    f"no gRPC server answers at {address}: start one with `tailcut up`"
                ) from None
            raise InputError(f"{error.code().name}: {error.details()}") from None
    reply.text = "".join(pieces)
    return reply


def stages(timings: pb.Timings) -> dict[str, float]:
    names = "predict", "queue", "first_token", "decode", "total"
    return {name.replace("_", " "): getattr(timings, f"{name}_ms") for name in names}
