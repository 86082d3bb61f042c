"""Reads a service's routers."""

import asyncio
from collections import Counter
from collections.abc import Iterable

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.core.ports import ADMIN_PORT, url_of
from tailcut.core.resources import Json
from tailcut.core.stats import RouterStats, Window, Windows
from tailcut.operator.status import pod_is_ready

_TIMEOUT_S = 3.0


async def _report(pod: Json) -> RouterStats | str | None:
    """A string says why there is no report. None is a leaving router that has already stopped."""
    origin = Origin(url_of(pod["status"]["podIP"], ADMIN_PORT))
    try:
        return msgspec.json.decode(
            (await origin.fetch(b"/stats", timeout_s=_TIMEOUT_S)).body, type=RouterStats
        )
    except (TransportError, ValueError) as error:
        leaving = "deletionTimestamp" in pod["metadata"]
        return None if leaving else f"cannot read router {pod['metadata']['name']}: {error}"
    finally:
        origin.close()


class Signals:
    def __init__(self) -> None:
        self._windows = Windows()
        self.in_flight: Counter[str] = Counter()
        """By worker URL."""

    async def read(self, routers: Iterable[Json]) -> tuple[dict[str, Window] | None, str | None]:
        """The windows since the last call, and why a router could not be read."""
        pods = [p for p in routers if pod_is_ready(p) or "deletionTimestamp" in p["metadata"]]
        results = await asyncio.gather(*(_report(pod) for pod in pods if pod.get("status", {}).get("podIP")))
        reports = [result for result in results if isinstance(result, RouterStats)]
        failure = next((r for r in results if isinstance(r, str)), None if reports else "no router is ready")
        self.in_flight = Counter()
        for replica in (replica for report in reports for replica in report.replicas):
            self.in_flight[replica.url] += replica.in_flight
        return self._windows.advance([] if failure else reports), failure
