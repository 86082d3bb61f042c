"""The reconciler, with its writer and status, against a fake API server, fake routers and a fake clock."""

import json
import time

import msgspec
import pytest
from fakekube import FakeKube

from tailcut.core.kube.client import KubeError
from tailcut.core.kube.resources import (
    COMPONENT_LABEL,
    DEPLOYMENTS,
    INFERENCE_SERVICES,
    LINEUP,
    PODS,
    SERVICE_LABEL,
    SERVICES,
    annotation,
)
from tailcut.core.spec import service
from tailcut.core.stats import Offered, PoolStats, ReplicaStats, RouterStats
from tailcut.operator.cluster import signals
from tailcut.operator.cluster.cache import Cache
from tailcut.operator.cluster.neighbours import Neighbours
from tailcut.operator.cluster.writer import OwnerGoneError
from tailcut.operator.reconciler import Reconciler
from tailcut.operator.render.installation import Installation

PATH = INFERENCE_SERVICES.path("ns", "chat")


def pools(least, most):
    return [{"name": "all", "minReplicas": least, "maxReplicas": most}]


class Cluster:
    def __init__(self):
        self.kube, self.cache, self.now = FakeKube(), Cache(lambda _: None), 1000.0
        self.replicas, self.unreadable = [], None
        self.figures = lambda now: {}
        self.tenants = None
        metadata = {"namespace": "ns", "name": "chat", "uid": "1"}
        body = self.kube.store(PATH, {"metadata": metadata, "spec": {"model": "m", "pools": pools(3, 3)}})
        self.reconciler = Reconciler(self.kube, self.cache, Neighbours(), Installation("a", "b", "c"), body)

    async def report(self, pod, service):
        pool = msgspec.structs.replace(PoolStats.at_start(), **self.figures(self.now))
        [stable, *_] = json.loads(annotation(self.get(SERVICES, "chat-router"), LINEUP))["revisions"]
        stats = RouterStats(
            "r", self.now, {"all": pool}, self.replicas, revision=stable["name"], tenants=self.tenants
        )
        return self.unreadable or [stats]

    async def reconcile(self, after_s=2):
        """Returns what was written."""
        self.now += after_s
        self.kube.writes.clear()
        self.reconciler.wake()
        await self.reconciler.reconcile()
        return self.kube.writes

    def edit(self, **spec):
        body = self.kube.objects[PATH]
        body["spec"] = body["spec"] | spec
        body["metadata"]["generation"] += 1
        self.reconciler.update(body)

    def get(self, resource, name):
        return self.kube.objects.get(resource.path("ns", name))

    def put(self, resource, body):
        body["metadata"].setdefault("uid", body["metadata"]["name"])
        self.cache.put(resource, self.kube.store(resource.path("ns", body["metadata"]["name"]), body))

    def pod(self, name, address, labels):
        metadata = {"namespace": "ns", "name": name, "labels": {SERVICE_LABEL: "chat"} | labels}
        status = {"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
        self.put(PODS, {"metadata": metadata, "status": status})

    @property
    def worker_labels(self):
        return self.get(DEPLOYMENTS, "chat-all")["spec"]["selector"]["matchLabels"]

    async def serve(self, in_flight=(0, 0, 0)):
        await self.reconcile()
        self.pod("router", "127.0.0.9", {COMPONENT_LABEL: "router"})
        for number, count in enumerate(in_flight, 1):
            self.pod(f"worker-{number}", f"127.0.0.{number}", self.worker_labels)
            self.replicas.append(ReplicaStats(f"http://127.0.0.{number}:8000", "all", 8, count, True))
        for name, ready in (("chat-router", 1), ("chat-all", 3)):
            self.put(
                DEPLOYMENTS,
                self.get(DEPLOYMENTS, name)
                | {
                    "status": {
                        "readyReplicas": ready,
                        "updatedReplicas": ready,
                        "replicas": ready,
                        "observedGeneration": 1,
                    }
                },
            )
        await self.reconcile()

    def condition(self, kind):
        [found] = [c for c in self.kube.objects[PATH]["status"]["conditions"] if c["type"] == kind]
        return found["status"], found["reason"]


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(time, "monotonic", lambda: cluster.now)
    monkeypatch.setattr(signals, "_report", cluster.report)
    return cluster


async def test_a_service_starts_serves_and_then_gets_only_new_measurements_and_those_seldom(cluster):
    await cluster.reconcile()
    assert cluster.get(DEPLOYMENTS, "chat-all")["spec"]["replicas"] == 3
    assert cluster.condition("Ready") == ("False", "Starting")
    await cluster.serve()
    assert cluster.condition("Ready") == ("True", "Serving")
    await cluster.reconcile(after_s=20)
    cluster.figures = lambda now: {"tier_seconds": {"standard": now, "flex": 2 * now, "idle": now}}
    assert await cluster.reconcile(after_s=20) == [("PATCH", "inferenceservices/chat/status")]
    assert cluster.kube.objects[PATH]["status"]["gpuTime"] == {"standard": 0.25, "flex": 0.5, "idle": 0.25}
    cluster.figures = lambda now: {"tier_seconds": {"standard": 9 * now, "flex": 2 * now, "idle": now}}
    assert await cluster.reconcile(after_s=10) == []
    assert await cluster.reconcile(after_s=10) == [("PATCH", "inferenceservices/chat/status")]


async def test_status_says_when_no_number_of_replicas_would_meet_the_objective(cluster):
    cluster.edit(objective={"timePerOutputToken": "5ms"})
    await cluster.serve()
    assert cluster.condition("ObjectiveReachable") == ("True", "Reachable")
    cluster.figures = lambda now: {"offered": Offered(least_token_s=0.02)}
    for _ in range(3):
        await cluster.reconcile(after_s=60)
    assert cluster.condition("ObjectiveReachable") == ("False", "Unreachable")
    assert "a token takes 20.0 ms, over 5 ms" in json.dumps(cluster.kube.objects[PATH]["status"])


async def test_status_has_the_share_on_time_of_the_tenants_that_fare_worst(cluster):
    cluster.tenants = {f"good-{number}": (5, 0) for number in range(60)} | {"web": (3, 1)}
    await cluster.serve()
    await cluster.reconcile(after_s=20)
    tenants = cluster.kube.objects[PATH]["status"]["tenants"]
    assert (len(tenants), tenants[-1]) == (50, {"name": "web", "onTime": 0.75})


async def test_a_pod_that_gets_no_gpu_is_not_taken_for_one_that_loads(cluster):
    await cluster.serve(in_flight=(0, 0))
    cluster.put(DEPLOYMENTS, cluster.get(DEPLOYMENTS, "chat-all") | {"status": {"readyReplicas": 2}})
    metadata = {"namespace": "ns", "name": "p", "labels": cluster.worker_labels}
    unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    cluster.put(PODS, {"metadata": metadata, "status": {"conditions": [unplaced]}})
    cluster.figures = lambda now: {"offered": Offered(seconds=2.5 * now, load={96: int(now)})}
    for _ in range(9):
        await cluster.reconcile()
    assert "all is held by a lack of GPUs" in json.dumps(cluster.kube.objects[PATH]["status"])


async def test_a_child_that_was_edited_is_restored_and_keeps_what_others_may_add(cluster):
    await cluster.serve()
    edited = cluster.get(SERVICES, "chat")
    edited["spec"]["type"] = "LoadBalancer"
    edited["metadata"]["annotations"] = {"team": "search"}
    cluster.put(SERVICES, edited)
    assert ("PUT", "services/chat") in await cluster.reconcile()
    assert cluster.get(SERVICES, "chat")["spec"]["type"] == "ClusterIP"
    assert cluster.get(SERVICES, "chat")["metadata"]["annotations"] == {"team": "search"}


async def test_a_pool_that_leaves_the_spec_is_deleted(cluster):
    await cluster.reconcile()
    cluster.edit(pools=[{"name": "other"}])
    await cluster.reconcile()
    assert cluster.get(DEPLOYMENTS, "chat-all") is None
    assert cluster.get(DEPLOYMENTS, "chat-other")


async def test_someone_elses_object_is_left_alone_and_named_in_status(cluster):
    theirs = cluster.kube.store(SERVICES.path("ns", "chat"), {"metadata": {"name": "chat"}, "spec": {}})
    await cluster.reconcile()
    assert cluster.condition("Ready") == ("False", "NameTaken")
    assert cluster.get(SERVICES, "chat") == theirs


async def test_a_refused_child_is_named_in_status_until_it_is_accepted(cluster):
    cluster.kube.refuses = "Deployment"
    await cluster.reconcile()
    assert cluster.condition("Ready") == ("False", "ChildRefused")
    cluster.kube.refuses = None
    await cluster.serve()
    assert cluster.condition("Ready") == ("True", "Serving")


async def test_a_bad_edit_is_named_and_changes_no_child(cluster):
    await cluster.serve()
    cluster.edit(pools=pools(4, 3))
    assert await cluster.reconcile() == [("PATCH", "inferenceservices/chat/status")]
    assert (cluster.condition("Ready"), cluster.condition("Progressing")) == (
        ("True", "Serving"),
        ("False", "Failed"),
    )


async def test_nothing_is_made_for_a_service_that_was_deleted_and_applied_again(cluster):
    cluster.kube.objects[PATH]["metadata"]["uid"] = "2"
    with pytest.raises(OwnerGoneError):
        await cluster.reconcile()
    assert cluster.kube.writes == []


async def test_a_ready_worker_that_no_router_can_use_is_named_once_a_warm_up_would_be_over(cluster):
    await cluster.serve()
    cluster.replicas[1].serving = False
    await cluster.reconcile()
    await cluster.reconcile(after_s=100)
    assert cluster.condition("WorkersHealthy") == ("True", "Healthy")
    await cluster.reconcile(after_s=100)
    assert cluster.condition("WorkersHealthy") == ("False", "NotAnswering")


async def test_a_hung_engine_is_restarted_and_then_ever_more_seldom(cluster):
    await cluster.serve()
    cluster.replicas[1].serving = False
    deleted_at = []
    for minute in range(25):
        cluster.pod("worker-2", "127.0.0.2", cluster.worker_labels)
        deletions = [path for method, path in await cluster.reconcile(after_s=60) if method == "DELETE"]
        deleted_at += [(minute, path) for path in deletions]
    assert deleted_at == [(minute, "pods/worker-2") for minute in (3, 8, 18)]


async def test_before_a_scale_down_each_pod_costs_its_requests_to_delete(cluster):
    await cluster.serve(in_flight=(5, 0, 2))
    cluster.edit(pools=pools(2, 2))
    writes = await cluster.reconcile()
    notes = [cluster.get(PODS, f"worker-{number}")["metadata"].get("annotations", {}) for number in (1, 2, 3)]
    assert [note.get("controller.kubernetes.io/pod-deletion-cost", "0") for note in notes] == ["5", "0", "2"]
    assert writes.index(("PATCH", "pods/worker-3")) < writes.index(("PUT", "deployments/chat-all"))


async def test_replicas_hold_while_a_router_cannot_be_read_and_fall_once_it_can(cluster):
    await cluster.serve()
    cluster.edit(pools=pools(1, 3))
    cluster.unreadable = "a figure is missing"
    for _ in range(20):
        await cluster.reconcile(after_s=60)
    assert cluster.condition("ScalingActive") == ("False", "SignalMissing")
    assert cluster.get(DEPLOYMENTS, "chat-all")["spec"]["replicas"] == 3
    cluster.unreadable = None
    for _ in range(20):
        await cluster.reconcile(after_s=60)
    assert cluster.get(DEPLOYMENTS, "chat-all")["spec"]["replicas"] == 1


async def test_routers_are_told_the_slots_that_an_engine_of_an_earlier_release_runs_with(
    cluster, monkeypatch
):
    def slots():
        lineup = json.loads(annotation(cluster.get(SERVICES, "chat-router"), LINEUP))
        return [revision["config"]["pools"][0]["slots"] for revision in lineup["revisions"]]

    with monkeypatch.context() as earlier:
        earlier.setattr(service, "SLOTS", 64)
        await cluster.serve()
    upgraded = Installation("new", "b", "c")
    cluster.reconciler = Reconciler(
        cluster.kube, cluster.cache, Neighbours(), upgraded, cluster.kube.objects[PATH]
    )
    await cluster.reconcile()
    assert slots() == [64]
    cluster.edit(engine={"env": {"NEW": "1"}})
    await cluster.reconcile()
    assert slots() == [64, 256]


async def test_one_unreadable_router_of_two_gives_no_demand_rather_than_half(cluster, monkeypatch):
    async def report(pod, service):
        return "no answer" if pod["metadata"]["name"] == "other" else await cluster.report(pod, service)

    await cluster.serve()
    cluster.pod("other", "127.0.0.8", {COMPONENT_LABEL: "router"})
    monkeypatch.setattr(signals, "_report", report)
    cluster.edit(pools=pools(1, 3))
    for _ in range(20):
        await cluster.reconcile(after_s=60)
    assert cluster.get(DEPLOYMENTS, "chat-all")["spec"]["replicas"] == 3


@pytest.mark.parametrize("method", ["POST", "DELETE"])
async def test_a_failure_of_the_api_server_is_raised_for_a_retry_and_not_taken_for_a_refusal(cluster, method):
    cluster.edit(networkPolicy=method == "DELETE")
    await cluster.serve()
    working = cluster.kube.call

    async def call(given, *arguments, **options):
        if given == method:
            raise KubeError(500, "etcd is down")
        return await working(given, *arguments, **options)

    cluster.kube.call = call
    cluster.edit(networkPolicy=method == "POST")
    with pytest.raises(KubeError, match="etcd"):
        await cluster.reconcile()


async def test_a_custom_engine_with_no_image_is_refused(cluster):
    cluster.edit(engine={"type": "custom", "command": ["serve"]})
    await cluster.reconcile()
    assert "a custom engine needs engine.image" in json.dumps(cluster.kube.objects[PATH]["status"])


async def test_the_slots_of_every_data_parallel_rank_are_still_counted_once_the_engine_runs(cluster):
    cluster.edit(engine={"slots": 16, "args": ["--data-parallel-size", "2"]})
    await cluster.serve()
    [revision] = json.loads(annotation(cluster.get(SERVICES, "chat-router"), LINEUP))["revisions"]
    assert revision["config"]["pools"][0]["slots"] == 16
