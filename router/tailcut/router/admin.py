"""The admin port: statistics for the autoscaler, metrics for Prometheus, and probes for Kubernetes."""

from collections import Counter
from collections.abc import Iterator

import msgspec
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tailcut.core.http.server import JSON, TEXT, Connection, Request
from tailcut.core.stats import BUCKETS_PER_DOUBLING, bound_s
from tailcut.router.service import Service

_DOUBLINGS = 20
"""From 1 ms to nine minutes."""


class Admin:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = CollectorRegistry()
        self._registry.register(self)

    async def handle(self, request: Request, client: Connection) -> None:
        if request.path == b"/stats":
            client.send(200, JSON, msgspec.json.encode(self._service.stats()))
        elif request.path == b"/metrics":
            client.send(200, TEXT, generate_latest(self._registry))
        elif request.path == b"/health":
            client.send(200, JSON, b'{"status":"ok"}')
        else:
            raise request.no_route()

    def collect(self) -> Iterator[Metric]:
        stats, by = self._service.stats(), ["pool"]
        ended = CounterMetricFamily(
            "tailcut_requests", "Requests by home pool and ending.", labels=[*by, "ending"]
        )
        demand = CounterMetricFamily(
            "tailcut_demand_slot_seconds", "Work done or shed, by home pool.", labels=by
        )
        wait = HistogramMetricFamily("tailcut_queue_wait_seconds", "Queue wait, by home pool.", labels=by)
        waiting = GaugeMetricFamily(
            "tailcut_waiting_requests", "Requests in the queue, by home pool.", labels=by
        )
        busy = GaugeMetricFamily("tailcut_busy_slots", "Slots in use, by home pool.", labels=by)
        replicas = GaugeMetricFamily("tailcut_replicas", "Replicas that are given work.", labels=by)
        serving = Counter(replica.pool for replica in stats.replicas if replica.serving)
        for labels, count in self._service.endings.items():
            ended.add_metric(labels, count)
        for name, pool in stats.pools.items():
            edges = range(0, _DOUBLINGS * BUCKETS_PER_DOUBLING, BUCKETS_PER_DOUBLING)
            buckets = [
                (f"{bound_s(e):g}", sum(n for b, n in pool.queue_wait.items() if b <= e)) for e in edges
            ]
            wait.add_metric(
                [name], [*buckets, ("+Inf", sum(pool.queue_wait.values()))], pool.queue_wait_seconds
            )
            demand.add_metric([name], pool.slot_seconds + pool.shed_slot_seconds)
            waiting.add_metric([name], sum(pool.waiting_ages.values()))
            busy.add_metric([name], pool.running)
            replicas.add_metric([name], serving[name])
        yield from (ended, demand, wait, waiting, busy, replicas)
