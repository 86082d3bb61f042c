"""Reads a service's routers."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.core.kube.resources import Json
from tailcut.core.ports import ADMIN_PORT, url_of
from tailcut.core.scaling.windows import Window, Windows
from tailcut.core.stats import PredictorStats, RouterStats
from tailcut.operator.status import pod_is_ready

_TIMEOUT_S = 3.0
_LONGER_THAN_A_WARM_UP_S = 150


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
    """What the routers last said of demand, workers and the predictor."""

    def __init__(self) -> None:
        self._windows = Windows()
        self.in_flight: Counter[str] = Counter()
        """By worker URL."""
        self._unused_since: dict[str, float] = {}
        self.predictor: PredictorStats | None = None

    @property
    def shunned(self) -> str | None:
        """A worker that Kubernetes calls ready, and that no router has been able to use for long."""
        limit = time.monotonic() - _LONGER_THAN_A_WARM_UP_S
        return min((url for url, since in self._unused_since.items() if since < limit), default=None)

    async def read(self, routers: Iterable[Json]) -> tuple[dict[str, Window] | None, str | None]:
        """The windows since the last call, and why a router could not be read."""
        pods = [p for p in routers if pod_is_ready(p) or "deletionTimestamp" in p["metadata"]]
        results = await asyncio.gather(*(_report(pod) for pod in pods if pod.get("status", {}).get("podIP")))
        reports = [result for result in results if isinstance(result, RouterStats)]
        failure = next((r for r in results if isinstance(r, str)), None if reports else "no router is ready")
        self.in_flight = Counter()
        for replica in (replica for report in reports for replica in report.replicas):
            self.in_flight[replica.url] += replica.in_flight
        used = {replica.url for report in reports for replica in report.replicas if replica.serving}
        self._unused_since = {
            url: self._unused_since.get(url, time.monotonic()) for url in self.in_flight.keys() - used
        }
        # The one with a problem if there is one, and otherwise the one that has seen most.
        ranked = sorted(
            reports,
            key=lambda r: (
                bool(r.predictor and r.predictor.problem),
                sum(p.requests for p in r.pools.values()),
            ),
        )
        self.predictor = ranked[-1].predictor if ranked else self.predictor
        return self._windows.advance([] if failure else reports), failure
