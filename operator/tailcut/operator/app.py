"""The kopf operator. Its one handler passes each InferenceService to a reconciler of its own.

kopf's timers and daemons would add a finalizer, and deletion would then hang while the operator is down.
Children carry owner references instead, so deletion needs no operator at all.
"""

import asyncio
from typing import Any

import kopf

from tailcut.core.kube.client import Kube, KubeError
from tailcut.core.kube.resources import INFERENCE_SERVICES, Json
from tailcut.core.lifetime import background
from tailcut.core.spec.service import GROUP, PLURAL, VERSION
from tailcut.operator.cache import Cache, Key
from tailcut.operator.installation import Installation
from tailcut.operator.reconciler import Reconciler

WATCH_FOR_S = 60
"""A watch that has gone silent is replaced ten seconds after this."""


class _Services:
    def __init__(self, kube: Kube, installation: Installation) -> None:
        self._kube, self._installation = kube, installation
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._by_key: dict[Key, Reconciler] = {}
        self.cache = Cache(self._wake)

    def _wake(self, key: Key) -> None:
        if reconciler := self._by_key.get(key):
            reconciler.wake()

    def seen(self, body: Json, gone: bool) -> None:
        uid = body["metadata"]["uid"]
        if gone or "deletionTimestamp" in body["metadata"]:
            self._forget(uid)
        elif uid in self._running:
            self._running[uid][0].update(body)
        else:
            reconciler = Reconciler(self._kube, self.cache, self._installation, body)
            task = asyncio.create_task(reconciler.run())
            task.add_done_callback(lambda _: self._forget(uid))
            self._running[uid], self._by_key[reconciler.key] = (reconciler, task), reconciler

    def _forget(self, uid: str) -> None:
        if entry := self._running.pop(uid, None):
            entry[1].cancel()
            if self._by_key.get(entry[0].key) is entry[0]:
                del self._by_key[entry[0].key]


async def run(installation: Installation, namespace: str, liveness: str | None) -> None:
    """Watches `namespace`, or every namespace when it is empty."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # so that no right to list namespaces or CRDs is needed
    settings.watching.server_timeout = WATCH_FOR_S
    settings.watching.client_timeout = WATCH_FOR_S + 10
    settings.watching.connect_timeout = 10

    async with Kube.connect() as kube:
        services = _Services(kube, installation)

        @kopf.on.login(registry=registry)
        def login(**kwargs: Any) -> kopf.ConnectionInfo | None:
            return kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)

        # By group and plural: KServe's resource has the same kind.
        @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
        async def on_event(event: Any, **_: Any) -> None:
            services.seen(event["object"], event["type"] == "DELETED")

        @kopf.on.probe(id="api", registry=registry)
        async def probe(**_: Any) -> str:
            try:
                await kube.call("GET", INFERENCE_SERVICES.path(namespace), limit=1, timeout_s=4)
            except KubeError as error:
                raise kopf.PermanentError(str(error)) from None  # any other error leaves /healthz at 200
            return "ok"

        async with background(services.cache.follow(kube, namespace)):
            await kopf.operator(
                registry=registry,
                settings=settings,
                standalone=True,
                clusterwide=not namespace,
                namespaces=[namespace] if namespace else [],
                liveness_endpoint=liveness,
            )
