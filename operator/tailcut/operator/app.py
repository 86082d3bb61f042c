"""The kopf operator. Its one handler passes each service and each endpoint to a loop of its own.

kopf's timers and daemons would add a finalizer, and deletion would then hang while the operator is down.
Children carry owner references instead, so deletion needs no operator at all.
"""

import asyncio
from collections import defaultdict
from typing import Any

import kopf

from tailcut.core.kube.client import Kube, KubeError
from tailcut.core.kube.resources import INFERENCE_SERVICES, Json
from tailcut.core.lifetime import background
from tailcut.core.spec.endpoint import ENDPOINT_KIND, ENDPOINT_PLURAL
from tailcut.core.spec.service import GROUP, PLURAL, VERSION
from tailcut.operator.cluster.cache import Cache, Key
from tailcut.operator.cluster.neighbours import Neighbours
from tailcut.operator.endpoint import EndpointReconciler
from tailcut.operator.loop import Loop
from tailcut.operator.reconciler import Reconciler
from tailcut.operator.render.installation import Installation

WATCH_FOR_S = 60
"""A watch that has gone silent is replaced ten seconds after this."""


class _Loops:
    def __init__(self, kube: Kube, installation: Installation) -> None:
        self._kube, self._installation = kube, installation
        self._running: dict[str, tuple[Loop, asyncio.Task[None]]] = {}
        """By uid."""
        self._by_key: defaultdict[Key, set[Loop]] = defaultdict(set)
        self.cache = Cache(self._wake)
        self.neighbours = Neighbours()

    def _wake(self, key: Key) -> None:
        for loop in self._by_key.get(key, ()):
            loop.wake()

    def seen(self, body: Json, gone: bool) -> None:
        uid = body["metadata"]["uid"]
        if gone or "deletionTimestamp" in body["metadata"]:
            self._forget(uid)
        elif uid in self._running:
            self._running[uid][0].update(body)
        else:
            kind = EndpointReconciler if body["kind"] == ENDPOINT_KIND else Reconciler
            loop = kind(self._kube, self.cache, self.neighbours, self._installation, body)
            task = asyncio.create_task(loop.run())
            task.add_done_callback(lambda _: self._forget(uid))
            self._running[uid] = loop, task
            self._by_key[loop.key].add(loop)

    def _forget(self, uid: str) -> None:
        if uid in self._running:
            loop, task = self._running.pop(uid)
            task.cancel()
            self._by_key[loop.key].remove(loop)
            if not self._by_key[loop.key]:
                del self._by_key[loop.key]


async def run(installation: Installation, namespace: str, liveness: str | None) -> None:
    """Watches `namespace`, or every namespace when it is empty."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # so that no right to list namespaces or CRDs is needed
    settings.watching.server_timeout = WATCH_FOR_S
    settings.watching.client_timeout = WATCH_FOR_S + 10
    settings.watching.connect_timeout = 10

    async with Kube.connect() as kube:
        loops = _Loops(kube, installation)

        @kopf.on.login(registry=registry)
        def login(**kwargs: Any) -> kopf.ConnectionInfo | None:
            return kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)

        # By group and plural: KServe's resource has the same kind.
        @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
        @kopf.on.event(GROUP, VERSION, ENDPOINT_PLURAL, registry=registry, id="endpoints")
        async def on_event(event: Any, **_: Any) -> None:
            loops.seen(event["object"], event["type"] == "DELETED")

        @kopf.on.probe(id="api", registry=registry)
        async def probe(**_: Any) -> str:
            try:
                await kube.call("GET", INFERENCE_SERVICES.path(namespace), limit=1, timeout_s=4)
            except KubeError as error:
                raise kopf.PermanentError(str(error)) from None  # any other error leaves /healthz at 200
            return "ok"

        async with background(loops.cache.follow(kube, namespace), loops.neighbours.follow(kube, namespace)):
            await kopf.operator(
                registry=registry,
                settings=settings,
                standalone=True,
                clusterwide=not namespace,
                namespaces=[namespace] if namespace else [],
                liveness_endpoint=liveness,
            )
