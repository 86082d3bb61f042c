"""The read-only page on the admin port."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tailcut.core.tiers import FLEX
from tailcut.core.timeline import Timeline
from tailcut.router.explain.diagnosis import diagnose
from tailcut.router.explain.page import render
from tailcut.router.fleet.catalog import Catalog
from tailcut.router.telemetry.overview import Overview
from tailcut.router.telemetry.requestlog import RequestLog

_LATEST = 5000
_RECENT_S = 60
_SLICE = 200
_decode = msgspec.json.Decoder(Timeline).decode_lines


class LivePage:
    """Made at most once a second, and in pieces, so that watching it does not slow the streams."""

    def __init__(self, overview: Overview, catalog: Catalog, log: RequestLog) -> None:
        self._overview = overview
        self._catalog = catalog
        self._log = log
        self._turn = asyncio.Lock()
        self._html = b""
        self._made_at = -1.0

    def _pools(self, timelines: list[Timeline]) -> Iterator[dict[str, Any]]:
        config, stats = self._overview.config, self._overview.stats()
        stage = config.objective[0].removesuffix("_wait")
        since = time.time() - _RECENT_S
        timelines = [t for t in timelines if t.tier != FLEX]
        for pool in config.pools:
            replicas = [replica for replica in stats.replicas if replica.pool == pool.name]
            recent = (t.timings_ms[stage] for t in timelines if t.home == pool.name and t.timestamp > since)
            known_s = [ms / 1000 for ms in recent if ms is not None]
            yield {
                "route": pool,
                "serving": sum(replica.serving for replica in replicas),
                "in_use": sum(replica.in_flight for replica in replicas),
                "waiting": sum(stats.pools[pool.name].waiting_ages.values()),
                "p95_s": float(np.quantile(known_s, 0.95)) if known_s else None,
            }

    async def html(self) -> bytes:
        async with self._turn:
            if time.monotonic() - self._made_at > 1:
                lines, timelines = list(self._log.recent)[-_LATEST:], []
                for start in range(0, len(lines), _SLICE):
                    timelines += _decode(b"".join(lines[start : start + _SLICE]))
                    await asyncio.sleep(0.001)
                measure, objective_s = self._overview.config.objective
                facts: dict[str, Any] = {
                    "title": f"Tailcut: {', '.join(self._catalog.cards)}",
                    "measure": measure,
                    "objective_s": objective_s,
                    "recent_s": _RECENT_S,
                    "pools": list(self._pools(timelines)),
                    "predictor": self._overview.predictor.stats(time.monotonic()),
                }
                text = await asyncio.to_thread(lambda: render("live.html", *diagnose(timelines), **facts))
                self._html = text.encode()
                self._made_at = time.monotonic()
        return self._html
