"""The metrics, for Prometheus and OTLP alike. No label holds a caller's string."""

import asyncio
import gc
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Histogram, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from tailcut.core.endings import Ending
from tailcut.core.tiers import FLEX
from tailcut.core.timeline import STAGES, Timeline
from tailcut.router.telemetry import otlp, readings
from tailcut.router.telemetry.overview import Overview

# Wider than the GenAI conventions advise, whose last bucket ends before overload begins.
_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.3,
    0.5,
    1,
    2,
    3,
    5,
    10,
    20,
    30,
    60,
    120,
    300,
    600,
)
_COUNTED_TOGETHER = 16
"""The SDK's code is slow to run from a cold processor cache, so requests cost far less counted in a row."""
_TICK_S = 0.1
_Reading = tuple[float | None, Mapping[str, str]]
_COUNTERS = {
    "tailcut.requests": "Requests by home pool and ending.",
    "tailcut.retries": "Times that a request was sent to a further worker.",
    "tailcut.hand_offs": "Requests begun in two legs, by outcome: moved, stayed, failed or cancelled.",
    "tailcut.demand.slot_seconds": "Work done or shed, by home pool.",
    "tailcut.demand.replica_seconds": "Work offered, in a replica's time, by home pool.",
    "tailcut.replica.seconds": "The replicas' time, by pool and by tier: standard, flex or idle.",
    "tailcut.flex.requests": "Flex requests by ending. They count in no other metric of requests.",
    "tailcut.flex.recalls": "Times that a flex request had to give way.",
    "tailcut.prompt.tokens": "Prompt tokens, where the engine said what it had: cached or computed.",
    "tailcut.session.turns": "Later turns, by what became of their cache: kept, moved or evicted.",
    "tailcut.stage.seconds": "Time that whole answers have spent in each stage.",
    "tailcut.predictor.answers": "Answers by the pool predicted and the pool of their true length.",
}
_GAUGES = {
    "tailcut.waiting_requests": "Requests in the queue, by home pool.",
    "tailcut.busy_slots": "Slots in use, by home pool.",
    "tailcut.flex.waiting_requests": "Flex requests that wait for spare time.",
    "tailcut.flex.running_requests": "Flex requests on replicas.",
    "tailcut.start_time.seconds": "When this router started, in seconds since 1970.",
    "tailcut.sessions": "Sessions that are not yet over.",
    "tailcut.host_cache.tokens": "What the median replica is found to keep beyond its GPUs, by pool.",
    "tailcut.slots": "Slots of the replicas that are given work.",
    "tailcut.replicas": "Replicas that are given work.",
    "tailcut.costs.error": "Median relative error of the learned times of steps and prefills, by pool.",
    "tailcut.costs.step_seconds": "The learned time of a step with one answer of 1,000 tokens, by pool.",
    "tailcut.costs.prefill_seconds": "The learned time that a prompt of 1,000 tokens adds, by pool.",
    "tailcut.costs.transfer_seconds": "The learned time to move the KV of 1,000 tokens, by decode pool.",
    "tailcut.prompt_size.error": "Median relative error of the estimated tokens of recent prompts.",
    "tailcut.peers.disagreeing": "Routers that were given other workers, slots or pool bounds than this one.",
    "tailcut.peers.cut_off": "1 while this router reaches far fewer workers than another does.",
    "tailcut.slow_replicas": "Replicas that are avoided for being far slower than the others of their pool.",
    "tailcut.peers.apart": "Routers that answer, but cannot share a queue with this one.",
    "tailcut.objective.seconds": "The p95 objective, by what it measures.",
    "tailcut.predictor.tau": "Kendall tau of recent predictions.",
    "tailcut.predictor.p90_coverage": "Share of recent answers within their predicted p90.",
    "tailcut.predictor.drift": "True lengths over the model's, before recalibration.",
    "tailcut.predictor.healthy": "0 when the predictor's files cannot be read or written.",
}


def _labels(service: str, revision: str, **others: str) -> dict[str, str]:
    """Prometheus' operator sets a label `service` of its own."""
    ours = {"inference_service": service, "revision": revision}
    return {name: value for name, value in ours.items() if value} | others


class Metrics:
    """Counters and gauges are read when they are asked for. Every request that has ended by then counts."""

    def __init__(self, overviews: Callable[[], list[Overview]]) -> None:
        self._overviews = overviews
        self._registry = CollectorRegistry()
        self.endings: Counter[tuple[str, str, str, str]] = Counter({("", "", "", Ending.NOT_FOUND.label): 0})
        """By service, revision, home pool and ending. An alert sees a burst only in a series that began
        at zero."""
        self._uncounted: list[Timeline] = []
        self._prompt_tokens: Counter[tuple[str, str]] = Counter()
        self._flex_endings: Counter[tuple[str, str]] = Counter()
        self._hand_offs: Counter[tuple[str, str, str]] = Counter()
        """By service, revision and outcome."""
        readers: list[MetricReader] = [
            PrometheusMetricReader(scope_info_enabled=False, registry=self._registry)
        ]
        if exporter := otlp.exporter("METRICS"):
            readers.append(PeriodicExportingMetricReader(exporter))
        self._exports = bool(exporter)
        self._provider = MeterProvider(
            readers, otlp.resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        meter = self._provider.get_meter("tailcut")
        self._stage_s = dict.fromkeys((*STAGES, "stalls"), 0.0)
        self._retries = 0
        self._started_at = time.time()
        self._readings: dict[str, list[_Reading]] = {}
        """Taken on the event loop, since an exporter's thread may not read the router's state."""

        def observer(name: str) -> Callable[[object], Iterable[Observation]]:
            return lambda _: [
                Observation(v, labels) for v, labels in self._readings.get(name, ()) if v is not None
            ]

        for name, description in _COUNTERS.items():
            meter.create_observable_counter(name, [observer(name)], description=description)
        for name, description in _GAUGES.items():
            meter.create_observable_gauge(name, [observer(name)], description=description)

        def histogram(name: str, description: str) -> Histogram:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
            )

        self._duration = histogram("gen_ai.server.request.duration", "From arrival to the end.")
        self._first_token = histogram("gen_ai.server.time_to_first_token", "From arrival to the first token.")
        self._per_token = histogram("gen_ai.server.time_per_output_token", "For each token after the first.")
        self._queue_wait = histogram(
            "tailcut.queue_wait", "The wait in the router and the engine, by home pool."
        )
        self._transfer = histogram(
            "tailcut.transfer", "From the end of a first leg to the first token, by the pool that answers."
        )
        self._lag = histogram("tailcut.event_loop.lag", "How late the event loop runs a timer.")
        self._gc_pause = histogram("tailcut.gc.pause", "Garbage collections of the oldest generation.")

    def ended(self, timeline: Timeline) -> None:
        self._uncounted.append(timeline)
        if len(self._uncounted) >= _COUNTED_TOGETHER:
            self.catch_up()

    def catch_up(self) -> None:
        """Counts the requests that have ended since the last call."""
        timelines, self._uncounted = self._uncounted, []
        for timeline in timelines:
            self._count(timeline)

    def _count(self, timeline: Timeline) -> None:
        if timeline.tier == FLEX:
            self._flex_endings[timeline.service, timeline.ending] += 1
            return
        times = timeline.timings_ms
        pool = _labels(timeline.service, timeline.revision, pool=timeline.home or "")
        labels = {"gen_ai.operation.name": timeline.operation, "gen_ai.provider.name": "tailcut"} | pool
        if timeline.model:
            labels["gen_ai.request.model"] = timeline.model
        self.endings[timeline.service, timeline.revision, pool["pool"], timeline.ending] += 1
        whole = timeline.ending == "completed"
        self._duration.record(
            (times["total"] or 0) / 1000, labels if whole else labels | {"error.type": timeline.ending}
        )
        self._retries += max(0, timeline.attempts - 1)
        if timeline.attempts or (times["queue"] or 0) > 20:  # a refusal at once is no short wait
            self._queue_wait.record(((times["queue"] or 0) + (times["engine_queue"] or 0)) / 1000, pool)
        if timeline.hand_off:
            self._hand_offs[timeline.service, timeline.revision, timeline.hand_off] += 1
        if timeline.hand_off == "moved" and times["transfer"]:
            self._transfer.record(times["transfer"] / 1000, pool | {"pool": timeline.pool or ""})
        if whole and timeline.cached_tokens is not None:
            computed = max(0, (timeline.prompt_tokens or 0) - timeline.cached_tokens)
            self._prompt_tokens[timeline.service, "cached"] += timeline.cached_tokens
            self._prompt_tokens[timeline.service, "computed"] += computed
        if whole:
            for stage in self._stage_s:
                self._stage_s[stage] += (times[stage] or 0) / 1000
            if times["first_token"]:
                self._first_token.record(times["first_token"] / 1000, labels)
            if times["decode"] and (steps := (timeline.output_tokens or 0) // timeline.choices - 1) > 0:
                self._per_token.record(times["decode"] / 1000 / steps, labels)

    def _read(self) -> Iterator[readings.Reading]:
        overviews = self._overviews()
        for overview in overviews:
            for name, value, labels in readings.of_revision(overview):
                yield name, value, _labels(overview.service, overview.revision, **labels)
        for service, predictor in {overview.service: overview.predictor for overview in overviews}.items():
            for name, value, labels in readings.of_predictor(predictor):
                yield name, value, _labels(service, "", **labels)
        for (service, revision, home, ending), count in self.endings.items():
            yield "requests", count, _labels(service, revision, pool=home, ending=ending)
        for (service, ending), count in self._flex_endings.items():
            yield "flex.requests", count, _labels(service, "", ending=ending)
        for (service, revision, outcome), count in self._hand_offs.items():
            yield "hand_offs", count, _labels(service, revision, outcome=outcome)
        for (service, source), count in self._prompt_tokens.items():
            yield "prompt.tokens", count, _labels(service, "", source=source)
        for stage, total_s in self._stage_s.items():
            yield "stage.seconds", total_s, {"stage": stage}
        yield "retries", self._retries, {}
        yield "start_time.seconds", self._started_at, {}

    def _refresh(self) -> None:
        self.catch_up()
        by_name: dict[str, list[_Reading]] = {}
        for name, value, labels in self._read():
            by_name.setdefault(f"tailcut.{name}", []).append((value, labels))
        self._readings = by_name

    def text(self) -> bytes:
        self._refresh()
        return generate_latest(self._registry)

    async def watch_process(self) -> None:
        marks: deque[float] = deque()

        def mark(_: str, info: dict[str, int]) -> None:
            """Only notes the time: a collection can begin while the SDK holds a lock."""
            if info["generation"] == 2:
                marks.append(time.monotonic())

        gc.callbacks.append(mark)
        try:
            for tick in range(1 << 62):
                due = time.monotonic() + _TICK_S
                await asyncio.sleep(_TICK_S)
                self._lag.record(max(0.0, time.monotonic() - due))
                while len(marks) > 1:
                    self._gc_pause.record(abs(marks.popleft() - marks.popleft()))
                if self._exports and tick % 10 == 0:
                    self._refresh()
        finally:
            gc.callbacks.remove(mark)
            self._refresh()

    def close(self) -> None:
        self._provider.shutdown(timeout_millis=3000)
