import asyncio
import gc
import json
import logging

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb
from stack import SHORT, chat, message

from tailcut.core.lifetime import _JsonLines

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture(params=["grpc", "http/protobuf"])
async def received(request, monkeypatch):
    """What an OTLP receiver has been sent, by signal."""
    got = {"traces": [], "metrics": []}

    async def over_http(call):
        got[call.match_info["signal"]].append(await call.read())
        return web.Response()

    class Anything(grpc.GenericRpcHandler):
        def service(self, call):
            async def export(body, _):
                got["traces" if "Trace" in call.method else "metrics"].append(body)
                return b""

            return grpc.unary_unary_rpc_method_handler(export)

    app, server = web.Application(), grpc.aio.server(handlers=[Anything()])
    app.router.add_post("/v1/{signal}", over_http)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    ports = {"grpc": server.add_insecure_port("127.0.0.1:0"), "http/protobuf": runner.addresses[0][1]}
    await server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{ports[request.param]}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield got
    await server.stop(0)
    await runner.cleanup()


async def test_traces_and_metrics_reach_an_otlp_receiver(received, stack):
    worker = await stack.scripted()
    router = await stack.router({"short": worker})
    await router.post(chat("a confidence", stream=True), headers=TRACEPARENT)
    router.task.cancel()
    await asyncio.wait([router.task])
    [traces] = trace_pb.ExportTraceServiceRequest.FromString(received["traces"][0]).resource_spans
    spans = {span.name: span for span in traces.scope_spans[0].spans}
    assert (spans["chat"].trace_id.hex(), spans["chat"].parent_span_id.hex()) == (TRACE, PARENT)
    assert worker.headers[0]["traceparent"] == f"00-{TRACE}-{spans['chat'].span_id.hex()}-01"
    assert (spans["queue"].parent_span_id, "prefill" in spans) == (spans["chat"].span_id, False)
    assert {a.key: a.value.string_value for a in traces.resource.attributes}["service.name"] == "chat"
    exports = map(metrics_pb.ExportMetricsServiceRequest.FromString, received["metrics"])
    names = {m.name for each in exports for m in each.resource_metrics[0].scope_metrics[0].metrics}
    assert {"gen_ai.server.time_to_first_token", "tailcut.requests", "tailcut.tenant.tokens"} <= names
    assert b"confidence" not in b"".join(received["traces"] + received["metrics"])


async def test_with_no_exporter_the_callers_trace_still_reaches_the_worker(stack):
    worker = await stack.scripted()
    call = (await stack.router({"short": worker})).grpc.Generate(
        message(SHORT), metadata=[*TRACEPARENT.items()]
    )
    assert [reply async for reply in call]
    assert worker.headers[0]["traceparent"] == TRACEPARENT["traceparent"]


async def test_loop_lag_and_collections_are_measured(stack):
    router = await stack.three_pools()
    gc.collect()
    while "tailcut_gc_pause_seconds_count" not in (text := await router.admin("/metrics")):
        await asyncio.sleep(0.05)
    assert "tailcut_event_loop_lag_seconds_count" in text


def test_a_log_line_is_json():
    record = logging.LogRecord("tailcut.x", logging.ERROR, "", 0, "two\n%s", ("lines",), None)
    assert json.loads(_JsonLines().format(record))["message"] == "two\nlines"
