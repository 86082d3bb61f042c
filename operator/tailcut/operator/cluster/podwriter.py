"""What the operator does to workers' pods themselves. All else goes through their Deployments."""

import contextlib
from collections.abc import Mapping, Sequence

from tailcut.core.kube import resources
from tailcut.core.kube.client import Kube, KubeError
from tailcut.core.kube.resources import REPLICA_LABEL, Json, annotation
from tailcut.core.spec.service import GROUP
from tailcut.operator.cluster.cache import Cache
from tailcut.operator.cluster.podstates import is_leaving
from tailcut.operator.cluster.replicas import Replica
from tailcut.operator.render.workerpods import AWAITS_FOLLOWERS

FOLLOWERS = f"{GROUP}/followers"
"""This annotation of a leader has the mark of the followers that it began with."""
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def _path(pod: Json) -> str:
    return resources.PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"])


class PodWriter:
    """It puts each change into the cache, so that the next round does not make it again."""

    def __init__(self, kube: Kube, cache: Cache) -> None:
        self._kube = kube
        self._cache = cache

    async def _change(self, method: str, pod: Json, body: Json) -> None:
        try:
            self._cache.put(resources.PODS, await self._kube.call(method, _path(pod), body))
        except KubeError as error:
            if error.status != 404:
                raise

    async def delete(self, pod: Json, grace_s: int) -> None:
        """A node does not shorten the grace of a pod once it is leaving."""
        if not is_leaving(pod):
            await self._change("DELETE", pod, {"gracePeriodSeconds": grace_s})

    async def admit(self, replica: Replica) -> None:
        """Lets a leader be scheduled, and gives it the label by which its followers find it."""
        leader = replica.pods[0]
        metadata = {
            "resourceVersion": leader["metadata"]["resourceVersion"],  # others may have gates of their own
            "labels": {REPLICA_LABEL: replica.identity},
            "annotations": {FOLLOWERS: replica.followers_mark},
        }
        gates = [gate for gate in leader["spec"]["schedulingGates"] if gate != AWAITS_FOLLOWERS]
        await self._change("PATCH", leader, {"metadata": metadata, "spec": {"schedulingGates": gates}})

    async def rank(self, replicas: Sequence[Replica], in_use: Mapping[str, int], now: float) -> None:
        """Call it before a group shrinks. Kubernetes removes pods that are not ready first, and then those
        with the lowest cost."""
        for replica in replicas:
            cost = str(-1 if replica.half_placed_s(now) else in_use.get(replica.url, 0))
            if (annotation(replica.pods[0], _DELETION_COST) or "0") != cost:
                with contextlib.suppress(KubeError):  # any choice is still drained
                    await self._change(
                        "PATCH", replica.pods[0], {"metadata": {"annotations": {_DELETION_COST: cost}}}
                    )
