"""Finds a service's workers and routers on Kubernetes, by watching EndpointSlices."""

from collections.abc import Callable, Iterable

from tailcut.core.kube.client import Kube
from tailcut.core.kube.resources import COMPONENT_LABEL, POOL_LABEL, Json, label
from tailcut.core.ports import WORKER_PORT, url_of
from tailcut.router.fleet.workers import Address

RESYNC_S = 60


def workers_in(slices: Iterable[Json]) -> list[Address]:
    """Workers that may be sent work. A pod can be in two slices at once, and leaving in only one of them."""
    found: dict[str, Address] = {}
    leaving = set()
    for piece in sorted(slices, key=lambda piece: piece["addressType"]):
        pool, group = label(piece, POOL_LABEL), label(piece, "kubernetes.io/service-name")
        port = next((each["port"] for each in piece.get("ports") or ()), WORKER_PORT)
        for entry in (piece.get("endpoints") or ()) if pool else ():
            url = url_of(entry["addresses"][0], port)
            pod, conditions = entry.get("targetRef", {}).get("uid", url), entry.get("conditions", {})
            if conditions.get("terminating"):
                leaving.add(pod)
            elif conditions.get("ready") is not False:
                found.setdefault(pod, Address(url, pool, entry.get("zone", ""), group=group))
    return [address for pod, address in found.items() if pod not in leaving]


def routers_in(slices: Iterable[Json]) -> dict[str, str]:
    """The zone of each router's address. One that is starting or leaving still shares the queue."""
    ours = (piece for piece in slices if label(piece, COMPONENT_LABEL) in ("router", "peers"))
    return {e["addresses"][0]: e.get("zone", "") for piece in ours for e in piece.get("endpoints") or ()}


async def watch(kube: Kube, path: str, selector: str, update: Callable[[list[Json]], None]) -> None:
    """Calls `update` with all that is selected, for ever. With no API server, the last call stands."""
    known: dict[str, Json] = {}

    def listed(items: list[Json]) -> None:
        known.clear()
        known.update((body["metadata"]["name"], body) for body in items)
        update(items)

    def changed(body: Json, gone: bool) -> None:
        known[body["metadata"]["name"]] = body
        if gone:
            del known[body["metadata"]["name"]]
        update(list(known.values()))

    await kube.follow(path, selector, RESYNC_S, listed, changed)
