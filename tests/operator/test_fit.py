"""Users' own flags, and what a locked-down cluster asks of pods."""

import json

import pytest

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.launch import worker_command
from tailcut.core.spec.lineup import RevisionRoute
from tailcut.operator.cluster import writer
from tailcut.operator.render import front, workersets
from tailcut.operator.render.children import Owner
from tailcut.operator.render.installation import Installation

OWNER = Owner("ns", "chat", "uid")
USUAL = Installation("a", "b", "c")


def spec_of(args="", **fields):
    engine = {"args": args.split()} | fields.pop("engine", {})
    return parse_spec({"model": "m", "engine": engine, "pools": [{"name": "all"}]} | fields)


def command(spec):
    return " ".join(worker_command(spec, spec.pools[0], "::", 8000))


def worker(spec, installation=USUAL):
    return workersets.build(OWNER, "chat-all", spec, spec.pools[0], installation).template


def front_of(spec, installation=USUAL):
    return {(c.resource.kind, c.name): c.body for c in front.of_service(OWNER, spec, installation, {}, [])}


def test_the_step_size_is_the_one_that_is_measured_unless_the_user_or_the_model_decides():
    assert "--max-num-batched-tokens 2048" in command(spec_of())
    assert "--max-num-batched-tokens 3000" in command(spec_of(engine={"slots": 3000}))
    assert "--max-num-batched-tokens" not in command(spec_of("--runner pooling"))
    assert "--max-num-batched-tokens 512" in command(spec_of(engine={"batchTokens": 512}))


@pytest.mark.parametrize("args", ["--data-parallel-size 4", "--data_parallel_size=4", "-dp 4"])
@pytest.mark.parametrize("engine", [{}, {"gpus": 4}])
def test_data_parallel_ranks_each_get_a_gpu_and_slots(args, engine):
    spec = spec_of(args, engine=engine)
    assert ("--tensor-parallel-size 1" in command(spec), "--max-num-seqs 256" in command(spec)) == (
        True,
        True,
    )
    assert (spec.gpus_of(spec.pools[0]), RevisionRoute.of(spec).config.longest.slots) == (4, 1024)


def test_a_users_flag_wins_and_is_understood():
    spec = spec_of("--served-model-name a b --disable-log-stats --max-num-seqs 9 -tp 2 --max-model-len 4096")
    route = RevisionRoute.of(spec)
    assert (route.config.target.weights, route.names) == ("a", ["m", "a", "b"])
    assert (route.config.longest.slots, route.config.longest.context_tokens, spec.gpus_of(spec.pools[0])) == (
        9,
        4096,
        2,
    )
    counts = [command(spec).count(each) for each in ("--served", "--max-num-seqs", "per-request", "--tensor")]
    assert counts == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("args", "fields", "instead"),
    [
        ("--port 9", {}, "cannot set --port"),
        ("--api-key x", {}, "engine.apiKeySecret"),
        ("--lora-modules a=b", {"adapters": []}, "list those in adapters"),
        (
            "--served-model-name a",
            {"pools": [{"name": "s", "upToTokens": 9, "model": "n"}, {"name": "l"}]},
            "servedNames",
        ),
    ],
)
def test_a_flag_that_cannot_win_is_refused_with_what_to_use(args, fields, instead):
    with pytest.raises(InputError, match=instead):
        spec_of(args, **fields)


def test_sglang_is_given_the_workers_key():
    engine = {
        "type": "custom",
        "image": "i",
        "command": ["python3", "-m", "sglang.launch_server"],
        "apiKeySecret": "s",
    }
    assert worker(spec_of(engine=engine))["spec"]["containers"][0]["command"][-2:] == [
        "--api-key",
        "$(VLLM_API_KEY)",
    ]


def test_vllm_is_not_root_and_on_openshift_no_pod_names_a_user_or_a_group():
    spec, openshift = spec_of(), Installation("a", "b", "c", assigns_users=True)
    assert (
        worker(spec)["spec"]["securityContext"].items() >= {"runAsUser": 2000, "runAsNonRoot": True}.items()
    )
    rendered = json.dumps([worker(spec, openshift), *front_of(spec, openshift).values()])
    assert ("runAsUser" in rendered, "fsGroup" in rendered, "0.0.0.0" in rendered) == (False, False, False)


def test_quantities_are_as_kubernetes_takes_them_and_a_request_is_never_over_a_default_limit():
    spec = spec_of(pod={"cpu": 4, "resources": {"limits": {"cpu": 4.5}}}, router={"pod": {"memory": "8Gi"}})
    assert worker(spec)["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "4"},
        "limits": {"nvidia.com/gpu": "1", "cpu": "4.5"},
    }
    [router] = front_of(spec)["Deployment", "chat-router"]["spec"]["template"]["spec"]["containers"]
    assert router["resources"] == {"requests": {"cpu": "250m", "memory": "8Gi"}, "limits": {"cpu": "2"}}


def test_the_client_service_follows_tls_and_loses_an_annotation_that_the_spec_has_lost():
    before = front_of(spec_of(router={"service": {"type": "NodePort", "annotations": {"a": "1"}}}))[
        "Service", "chat"
    ]
    before["metadata"]["annotations"]["theirs"] = "2"
    after = writer.replacement(front_of(spec_of(router={"tlsSecret": "t"}))["Service", "chat"], before)
    assert (after["metadata"]["annotations"], after["spec"]["type"]) == ({"theirs": "2"}, "ClusterIP")
    assert [each["spec"]["ports"][0]["appProtocol"] for each in (before, after)] == [
        "kubernetes.io/h2c",
        "https",
    ]


def test_ranks_start_beside_adapters_which_all_stay_in_memory_and_may_download_for_long():
    spec = spec_of("-dp 2", adapters=[], rollout={"readyWithin": "3h"})
    assert "--max-cpu-loras 128 --api-server-count 1" in command(spec)
    [engine] = worker(spec)["spec"]["containers"]
    assert {"name": "VLLM_ENGINE_READY_TIMEOUT_S", "value": "10800"} in engine["env"]
    assert engine["startupProbe"]["periodSeconds"] * engine["startupProbe"]["failureThreshold"] == 10800
    with pytest.raises(InputError, match="api-server-count of 1"):
        spec_of("-dp 2 -asc 2", adapters=[])


@pytest.mark.parametrize(("kind", "kept"), [("LoadBalancer", "service.k8s.aws/nlb"), ("ClusterIP", None)])
def test_a_load_balancer_keeps_the_class_that_the_cloud_gave_it(kind, kept):
    before = front_of(spec_of(router={"service": {"type": "LoadBalancer"}}))["Service", "chat"]
    before["spec"]["loadBalancerClass"] = "service.k8s.aws/nlb"
    after = writer.replacement(
        front_of(spec_of(router={"service": {"type": kind}}))["Service", "chat"], before
    )
    assert after["spec"].get("loadBalancerClass") == kept
