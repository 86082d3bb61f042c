"""Discovery against an API server that misbehaves, through the real Kubernetes client."""

import asyncio
import json

import pytest
from aiohttp import web
from stack import until

from tailcut.core.kube import client as kube
from tailcut.core.kube.resources import POOL_LABEL
from tailcut.router.fleet import discovery


def piece(*endpoints, name="a"):
    listed = [{"addresses": [address], "conditions": conditions} for address, conditions in endpoints]
    return {
        "metadata": {"name": name, "labels": {POOL_LABEL: "short"}},
        "addressType": "IPv4",
        "endpoints": listed,
    }


def test_unset_means_ready_and_leaving_in_one_slice_means_leaving():
    first = piece(("10.0.0.1", {}), ("10.0.0.2", {"ready": False}), ("10.0.0.3", {}))
    second = piece(("10.0.0.1", {}), ("10.0.0.3", {"ready": False, "serving": True, "terminating": True}))
    assert [address.url for address in discovery.workers_in([first, second])] == ["http://10.0.0.1:8000"]


@pytest.mark.parametrize("fault", ["410 Gone", "cut", "silent", "down"])
async def test_a_pod_deleted_while_the_watch_is_broken_is_gone_after_one_resync(fault, tmp_path, monkeypatch):
    lists, seen = [[piece(("10.0.0.1", {}))], *[None] * 2 * (fault == "down"), [piece()]], []

    async def api(request):
        if "watch" not in request.query:
            items = lists.pop(0) if len(lists) > 1 else lists[0]
            return web.json_response(
                {"items": items, "metadata": {"resourceVersion": "1"}}, status=200 if items else 503
            )
        if fault == "silent":
            await asyncio.Future()
        if fault == "cut":
            request.transport.abort()
        return web.Response(
            text=json.dumps({"type": "ERROR", "object": {"code": 410, "message": "Gone"}}) + "\n"
        )

    app = web.Application()
    app.router.add_get("/{path:.*}", api)
    await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    cluster = {"name": "c", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}
    contexts = [{"name": "c", "context": {"cluster": "c"}}]
    (tmp_path / "config").write_text(
        json.dumps({"clusters": [cluster], "contexts": contexts, "current-context": "c"})
    )
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setattr(kube, "_RETRY_S", 0.01)
    monkeypatch.setattr(discovery, "RESYNC_S", 1)
    async with kube.Kube.connect() as client:
        watch = discovery.watch(
            client, "/slices", "chat", lambda slices: seen.append(len(discovery.workers_in(slices)))
        )
        watching = asyncio.create_task(watch)
        await until(lambda: len(seen) > 1)
        watching.cancel()
        await asyncio.wait([watching])
    await runner.cleanup()
    assert seen[:2] == [1, 0]
