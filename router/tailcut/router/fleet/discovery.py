"""Finds a service's workers on Kubernetes, by watching the EndpointSlices of its pools."""

from collections.abc import Callable, Iterable

from tailcut.core.kube.client import Kube
from tailcut.core.kube.resources import COMPONENT_LABEL, ENDPOINT_SLICES, POOL_LABEL, SERVICE_LABEL, Json
from tailcut.core.ports import WORKER_PORT, url_of
from tailcut.router.fleet.workers import Address

RESYNC_S = 60


def workers_in(slices: Iterable[Json]) -> list[Address]:
    """Workers that may be sent work. A pod can be in two slices at once, and leaving in only one of them."""
    found: dict[str, Address] = {}
    leaving = set()
    for piece in sorted(slices, key=lambda piece: piece["addressType"]):
        pool = piece["metadata"].get("labels", {}).get(POOL_LABEL)
        for entry in (piece.get("endpoints") or ()) if pool else ():
            url = url_of(entry["addresses"][0], WORKER_PORT)
            pod, conditions = entry.get("targetRef", {}).get("uid", url), entry.get("conditions", {})
            if conditions.get("terminating"):
                leaving.add(pod)
            elif conditions.get("ready") is not False:
                found.setdefault(pod, Address(url, pool, entry.get("zone", "")))
    return [address for pod, address in found.items() if pod not in leaving]


def routers_in(slices: Iterable[Json]) -> dict[str, str]:
    """The zone of each router's address. One that is starting or leaving still shares the queue."""
    ours = (piece for piece in slices if piece["metadata"].get("labels", {}).get(COMPONENT_LABEL) == "router")
    return {e["addresses"][0]: e.get("zone", "") for piece in ours for e in piece.get("endpoints") or ()}


async def watch_slices(
    kube: Kube, namespace: str, service: str, update: Callable[[list[Json]], None]
) -> None:
    """Calls `update` with all of a service's slices, for ever. With no API server, the last call stands."""
    slices: dict[str, Json] = {}

    def listed(items: list[Json]) -> None:
        slices.clear()
        slices.update((piece["metadata"]["name"], piece) for piece in items)
        update(items)

    def changed(piece: Json, gone: bool) -> None:
        slices[piece["metadata"]["name"]] = piece
        if gone:
            del slices[piece["metadata"]["name"]]
        update(list(slices.values()))

    await kube.follow(
        ENDPOINT_SLICES.path(namespace), f"{SERVICE_LABEL}={service}", RESYNC_S, listed, changed
    )
