"""Reads the routers that serve a service: its own, and those of its endpoints."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable

import msgspec

from tailcut.core.http.client import Origin, TransportError
from tailcut.core.kube.resources import Json
from tailcut.core.ports import ADMIN_PORT, url_of
from tailcut.core.stats import Outcomes, PredictorStats, ReplicaStats, RouterStats, merged
from tailcut.operator.cluster.podstates import is_leaving, pod_is_ready

_TIMEOUT_S = 3.0
_LONGER_THAN_A_WARM_UP_S = 150
"""A ready worker that no router has used for this long has hung, since no warm-up takes as long."""


async def _report(pod: Json, service: str) -> list[RouterStats] | str:
    """Returns a router's report on each revision, or a string that says why there is none."""
    origin = Origin(url_of(pod["status"]["podIP"], ADMIN_PORT))
    try:
        reply = await origin.fetch(b"/revisions?service=%b" % service.encode(), timeout_s=_TIMEOUT_S)
        return msgspec.json.decode(reply.body, type=list[RouterStats])
    except (TransportError, ValueError) as error:
        return [] if is_leaving(pod) else f"cannot read router {pod['metadata']['name']}: {error}"
    finally:
        origin.close()


async def _keys_problem_at(pod: Json) -> str | None:
    origin = Origin(url_of(pod["status"]["podIP"], ADMIN_PORT))
    try:
        reply = await origin.fetch(b"/keys", timeout_s=_TIMEOUT_S)
        return msgspec.json.decode(reply.body, type=dict[str, str])["problem"]
    except (TransportError, ValueError, KeyError):
        return None
    finally:
        origin.close()


async def keys_problem(routers: Iterable[Json]) -> str | None:
    """What is wrong with the API keys: empty if nothing is, and None if no router has said."""
    ready = [pod for pod in routers if pod_is_ready(pod) and not is_leaving(pod)]
    said = await asyncio.gather(*map(_keys_problem_at, ready))
    return max((problem for problem in said if problem is not None), default=None)


class Signals:
    """What the routers last said of demand, workers, revisions and the predictor."""

    def __init__(self) -> None:
        self.reports: list[RouterStats] = []
        self.in_use: Counter[str] = Counter()
        """The requests and live sessions on each worker, by its URL."""
        self._unused_since: dict[str, float] = {}
        self.predictor: PredictorStats | None = None

    def unused_s(self, url: str) -> float:
        """For how long Kubernetes has called a worker ready, while no router could use it."""
        return time.monotonic() - self._unused_since[url] if url in self._unused_since else 0.0

    @property
    def shunned(self) -> str | None:
        return min(
            (url for url in self._unused_since if self.unused_s(url) > _LONGER_THAN_A_WARM_UP_S), default=None
        )

    def _replicas(self, revision: str) -> list[ReplicaStats]:
        return [each for report in self.reports if report.revision == revision for each in report.replicas]

    def replica(self, url: str, revision: str) -> ReplicaStats | None:
        """One worker, as it is seen by the router that has used it longest."""
        seen = [each for each in self._replicas(revision) if each.url == url]
        longest = max(seen, key=lambda each: (each.serving, each.serving_s or 0), default=None)
        # Only the router that tried to load an adapter knows that it failed.
        adapters = {name: state for each in seen for name, state in each.adapters.items()}
        return longest and msgspec.structs.replace(longest, adapters=adapters)

    def adapter(self, name: str, revision: str) -> tuple[int, str | None]:
        """How many replicas have it, and why one could not load it."""
        states = [(each.url, each.adapters.get(name)) for each in self._replicas(revision) if each.serving]
        having = {url for url, state in states if state == ""}
        return len(having), next((state for url, state in states if state and url not in having), None)

    def outcomes(self, revision: str) -> Outcomes:
        each = [report.outcomes for report in self.reports if report.revision == revision and report.outcomes]
        counts = ("answers", "errors", "output_tokens", "recent", "recent_errors")
        total = Outcomes(first_token=merged(o.first_token for o in each), total=merged(o.total for o in each))
        return msgspec.structs.replace(
            total, **{name: sum(getattr(o, name) for o in each) for name in counts}
        )

    def shares_on_time(self) -> dict[str, float]:
        """By tenant, over all routers and revisions."""
        sums: dict[str, tuple[float, float]] = {}
        for report in self.reports:
            for tenant, (met, missed) in (report.tenants or {}).items():
                all_met, judged = sums.get(tenant, (0.0, 0.0))
                sums[tenant] = all_met + met, judged + met + missed
        return {tenant: met / judged for tenant, (met, judged) in sums.items() if judged}

    async def read(self, routers: Iterable[Json], service: str) -> str | None:
        """Asks every router for its reports. Returns why one could not be read, if that is so."""
        pods = [p for p in routers if (pod_is_ready(p) or is_leaving(p)) and p.get("status", {}).get("podIP")]
        results = await asyncio.gather(*(_report(pod, service) for pod in pods))
        reports = self.reports = [
            report for result in results if isinstance(result, list) for report in result
        ]
        failure = next((r for r in results if isinstance(r, str)), None if reports else "no router is ready")
        self.in_use = Counter()
        for replica in (replica for report in reports for replica in report.replicas):
            self.in_use[replica.url] += replica.worth_keeping
        used = {replica.url for report in reports for replica in report.replicas if replica.serving}
        self._unused_since = {
            url: self._unused_since.get(url, time.monotonic()) for url in self.in_use.keys() - used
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
        return failure
