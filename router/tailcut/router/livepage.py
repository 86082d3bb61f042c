"""The read-only page on the admin port."""

import asyncio
import time
from collections.abc import Iterator
from html import escape

import msgspec
import numpy as np

from tailcut.core.stats import in_words
from tailcut.core.timeline import Timeline
from tailcut.router.explain.diagnosis import diagnose
from tailcut.router.explain.page import html_table, page
from tailcut.router.service import Service

REFRESH_S = 5
_LATEST = 5000
_RECENT_S = 60
_SLICE = 200
_decode = msgspec.json.Decoder(Timeline).decode_lines


class LivePage:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._turn = asyncio.Lock()
        self._html, self._made_at = b"", -1.0

    def _pools(self, timelines: list[Timeline]) -> Iterator[list[object]]:
        config, stats, since = self._service.config, self._service.stats(), time.time() - _RECENT_S
        measure, target_s = config.objective
        for pool in config.pools:
            own, serving = (
                stats.pools[pool.name],
                sum(r.serving and r.pool == pool.name for r in stats.replicas),
            )
            in_use = sum(r.in_flight for r in stats.replicas if r.pool == pool.name)
            recent = (t.timings_ms for t in timelines if t.home == pool.name and t.timestamp > since)
            values = [
                ms / 1000 for times in recent if (ms := times[measure.removesuffix("_wait")]) is not None
            ]
            p95 = float(np.quantile(values, 0.95)) if values else None
            verdict = "-" if p95 is None else f"{in_words(p95)} ({'over' if p95 > target_s else 'met'})"
            yield [
                pool.name,
                pool.up_to_tokens or "-",
                serving,
                f"{in_use} of {serving * pool.slots}",
                sum(own.waiting_ages.values()),
                verdict,
            ]

    def _status(self, timelines: list[Timeline]) -> str:
        (measure, target_s), seen = (
            self._service.config.objective,
            self._service.predictor.stats(time.monotonic()),
        )
        heads = "pool", "up to tokens", "replicas", "slots in use", "waiting", "p95"
        scores = [
            "-" if value is None else value
            for value in (seen.tau, seen.p90_coverage, seen.right_pool, seen.drift)
        ]
        return (
            "<p>This router's requests. The objective is a "
            f"{measure.replace('_', ' ')} p95 of {in_words(target_s)}; "
            f"p95 is over the last {_RECENT_S} "
            f"s.</p>{html_table(heads, self._pools(timelines))}<h2>Predictor</h2>"
            + html_table(
                ("model", "Kendall tau", "p90 coverage", "right pool", "drift"), [[seen.model, *scores]]
            )
            + f"<p>{escape(seen.problem)}</p>"
        )

    async def html(self) -> bytes:
        """Made at most once a second, and in pieces, so that watching it does not slow the streams."""
        async with self._turn:
            if time.monotonic() - self._made_at > 1:
                lines, timelines = list(self._service.log.recent)[-_LATEST:], []
                for start in range(0, len(lines), _SLICE):
                    timelines += _decode(b"".join(lines[start : start + _SLICE]))
                    await asyncio.sleep(0.001)
                title, status = f"Tailcut: {', '.join(self._service.workers.models)}", self._status(timelines)
                text = await asyncio.to_thread(lambda: page(title, *diagnose(timelines), status, REFRESH_S))
                self._html, self._made_at = text.encode(), time.monotonic()
        return self._html
