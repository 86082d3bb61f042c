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
from tailcut.router.request.service import Service
from tailcut.router.telemetry.overview import Overview

_LATEST = 5000
_RECENT_S = 60
_SLICE = 200
_decode = msgspec.json.Decoder(Timeline).decode_lines


class LivePage:
    """Made at most once a second, and in pieces, so that watching it does not slow the streams."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._html = b""
        self._made_at = -1.0
        self._made_for: Service | None = None

    def _pools(self, overview: Overview, timelines: list[Timeline]) -> Iterator[dict[str, Any]]:
        config, stats = overview.config, overview.stats()
        stage = config.goal.measure.removesuffix("_wait")
        since = time.time() - _RECENT_S
        timelines = [t for t in timelines if t.tier != FLEX and t.revision == overview.revision]
        for pool in config.pools:
            replicas = [replica for replica in stats.replicas if replica.pool == pool.name]
            recent = (t.timings_ms[stage] for t in timelines if t.home == pool.name and t.timestamp > since)
            known_s = [ms / 1000 for ms in recent if ms is not None]
            yield {
                "route": pool,
                "revision": overview.revision,
                "serving": sum(replica.serving for replica in replicas),
                "in_use": sum(replica.in_flight for replica in replicas),
                "waiting": stats.pools[pool.name].waiting,
                "p95_s": float(np.quantile(known_s, 0.95)) if known_s else None,
            }

    async def html(self, service: Service, lines: list[bytes]) -> bytes:
        """`lines` are the service's latest timelines."""
        overviews = [revision.overview for revision in service.revisions]
        async with self._turn:
            if time.monotonic() - self._made_at > 1 or service is not self._made_for:
                lines, timelines = lines[-_LATEST:], []
                for start in range(0, len(lines), _SLICE):
                    timelines += _decode(b"".join(lines[start : start + _SLICE]))
                    await asyncio.sleep(0.001)
                measure, objective_s = overviews[0].config.objective
                facts: dict[str, Any] = {
                    "title": f"Tailcut: {', '.join(service.cards)}",
                    "measure": measure,
                    "objective_s": objective_s,
                    "recent_s": _RECENT_S,
                    "pools": [pool for each in overviews for pool in self._pools(each, timelines)],
                    "predictor": overviews[0].predictor.stats(time.monotonic()),
                }
                text = await asyncio.to_thread(lambda: render("live.html", *diagnose(timelines), **facts))
                self._html = text.encode()
                self._made_at, self._made_for = time.monotonic(), service
        return self._html
