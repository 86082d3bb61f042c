import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from scripted import DONE, event, streams
from stack import LONG, SHORT, is_whole, message

from tailcut.core.errors import InputError
from tailcut.router.api.grpc import GrpcServer
from tailcut.v1 import inference_pb2 as pb


async def test_generate_streams_text_and_ends_with_the_summary(stack):
    router = await stack.three_pools(speed=200)
    *pieces, last = [reply async for reply in router.grpc.Generate(message("Yes or no, in 20 tokens?"))]
    assert is_whole("".join(reply.text for reply in [*pieces, last]), 20)
    assert pieces
    assert not any(reply.finish_reason or reply.pool for reply in pieces)
    assert (last.finish_reason, last.pool, last.usage.completion_tokens) == ("stop", "short", 20)
    assert last.predicted_tokens > 0
    assert last.timings.total_ms >= last.timings.decode_ms > 0


async def test_complete_returns_one_reply_for_a_plain_prompt(stack):
    router = await stack.three_pools()
    reply = await router.grpc.Complete(pb.GenerateRequest(prompt="Say 30 tokens.", max_tokens=6))
    assert is_whole(reply.text, 6)
    assert (reply.finish_reason, reply.model) == ("length", "m")


async def test_predict_names_the_home_pool_and_generates_nothing(stack):
    worker = await stack.scripted()
    router = await stack.router({"short": worker})
    short, long = [await router.grpc.Predict(message(text)) for text in (SHORT, LONG)]
    assert (short.pool, long.pool) == ("short", "long")
    assert short.tokens <= short.p90 < long.tokens
    assert not worker.bodies


async def test_other_engine_fields_pass_in_both_directions(stack):
    worker = await stack.scripted(streams(event("a", novel=1, choice={"odd": "x"}), event("b", "stop"), DONE))
    router = await stack.router({"short": worker})
    request = message("Hi", temperature=0, stop=["x"], extra={"top_k": 5, "novel": {"a": [0.5]}})
    replies = [reply async for reply in router.grpc.Generate(request)]
    assert MessageToDict(replies[0].extra) == {"novel": 1, "choices": [{"odd": "x"}]}
    [seen] = worker.bodies
    assert (repr(seen["top_k"]), seen["novel"]) == ("5", {"a": [0.5]})
    assert (seen["temperature"], seen["stop"], "max_tokens" in seen) == (0, ["x"], False)


async def test_several_choices_keep_their_index(stack):
    router = await stack.three_pools()
    replies = [reply async for reply in router.grpc.Generate(message("Say 12 tokens.", extra={"n": 2}))]
    for index in (0, 1):
        assert is_whole("".join(reply.text for reply in replies if reply.index == index), 12)


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (pb.GenerateRequest(), "INVALID_ARGUMENT"),
        (message("Hi", prompt="too"), "INVALID_ARGUMENT"),
        (message("Hi", max_tokens=-3), "INVALID_ARGUMENT"),
        (message("Hi", model="other"), "NOT_FOUND"),
    ],
)
async def test_a_bad_request_gets_the_matching_code(stack, bad, code):
    router = await stack.three_pools()
    for call in (router.grpc.Complete(bad), router.grpc.Generate(bad), router.grpc.Predict(bad)):
        assert (await call.code()).name == code


async def test_health_and_reflection_are_the_standard_ones(stack):
    router = await stack.three_pools()
    health = await health_pb2_grpc.HealthStub(router.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    ask = reflection_pb2.ServerReflectionRequest(list_services="")
    listing = (
        await reflection_pb2_grpc.ServerReflectionStub(router.channel).ServerReflectionInfo([ask]).read()
    )
    assert "tailcut.v1.Inference" in [service.name for service in listing.list_services_response.service]


async def test_a_second_router_cannot_share_the_port(stack):
    router = await stack.three_pools()
    with pytest.raises(InputError, match="in use"):
        await GrpcServer(router.whole.path, None).listen("127.0.0.1", router.ports.grpc)


async def test_a_message_over_grpcs_default_limit_is_taken(stack):
    router = await stack.router({"short": await stack.scripted()})
    call = router.grpc.Generate(message("x" * 5_000_000))
    assert "".join([reply.text async for reply in call]) == "hi"
    assert await call.code() == grpc.StatusCode.OK
