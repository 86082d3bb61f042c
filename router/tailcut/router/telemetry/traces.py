"""A span for each request, with a child for each stage. The caller's trace goes on into the worker."""

import re
import time

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tailcut.core.timeline import STAGES, Timeline
from tailcut.router.telemetry import otlp
from tailcut.router.telemetry.record import Record

_W3C = TraceContextTextMapPropagator()
_printable = re.compile(r"[ -~]{1,512}").fullmatch


def _ns(monotonic_s: float) -> int:
    return time.time_ns() + round((monotonic_s - time.monotonic()) * 1e9)


class Traces:
    """Does nothing unless an exporter is configured."""

    def __init__(self) -> None:
        self._provider: TracerProvider | None = None
        self._open: dict[int, tuple[trace.Span, int]] = {}
        if exporter := otlp.exporter("TRACES"):
            self._provider = TracerProvider(resource=otlp.resource(), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=16_384))
            self._tracer = self._provider.get_tracer("tailcut")

    def began(self, record: Record) -> bytes:
        """Returns the header lines for the worker."""
        carrier = {name: record.headers[name] for name in _W3C.fields if name in record.headers}
        if self._provider:
            start = _ns(record.received_at)
            span = self._tracer.start_span(
                record.route.operation, _W3C.extract(carrier), trace.SpanKind.SERVER, start_time=start
            )
            self._open[id(record)] = span, start
            _W3C.inject(carrier, trace.set_span_in_context(span))
        return "".join(
            [f"{name}: {value}\r\n" for name, value in carrier.items() if _printable(value)]
        ).encode()

    def ended(self, record: Record, timeline: Timeline) -> None:
        span, at = self._open.pop(id(record), (trace.INVALID_SPAN, 0))
        if not span.is_recording():
            return
        attributes = {
            "gen_ai.operation.name": timeline.operation,
            "gen_ai.provider.name": "tailcut",
            "gen_ai.usage.input_tokens": timeline.prompt_tokens,
            "gen_ai.usage.output_tokens": timeline.output_tokens,
            "tailcut.request_id": timeline.id,
            "gen_ai.request.model": timeline.model or None,
            "tailcut.revision": timeline.revision or None,
            "tailcut.ending": timeline.ending,
            "tailcut.home": timeline.home,
            "tailcut.pool": timeline.pool,
            "tailcut.worker": timeline.worker,
            "tailcut.hand_off": timeline.hand_off,
            "tailcut.prefill_pool": timeline.prefill_pool,
            "tailcut.prefill_worker": timeline.prefill_worker,
            "tailcut.attempts": timeline.attempts,
            "tailcut.predicted_tokens": timeline.predicted_tokens,
            "tailcut.stalls_ms": timeline.timings_ms["stalls"],
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if record.ending.status >= 500:
            span.set_attribute("error.type", timeline.ending)
            span.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(span)
        # End to end, as durations: the engine's stages come with no times of day.
        for stage in STAGES:
            if ms := timeline.timings_ms[stage]:
                self._tracer.start_span(stage, parent, start_time=at).end(at := at + round(ms * 1e6))
        span.end(at)

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()
