"""Keys anywhere mean keys at every address of a model."""

import json

import pytest

from tailcut.core.kube.resources import (
    DEPLOYMENTS,
    INFERENCE_ENDPOINTS,
    ROSTER,
    SECRETS,
    SERVICES,
    annotation,
)

ONE_WORKER = [{"name": "all", "minReplicas": 1, "maxReplicas": 1}]
KEYED = {"apiKeysSecret": "clients"}


def pod_of(cluster, deployment):
    return cluster.of(DEPLOYMENTS)[deployment]["spec"]["template"]["spec"]


def secret_at(pod, path):
    """The Secret that a file in a pod comes from."""
    [container] = pod["containers"]
    [name] = [each["name"] for each in container["volumeMounts"] if path.startswith(each["mountPath"] + "/")]
    return next(volume["secret"]["secretName"] for volume in pod["volumes"] if volume["name"] == name)


def clients_keys(cluster, deployment):
    pod = pod_of(cluster, deployment)
    [container] = pod["containers"]
    words = [*container.get("command", ()), *container.get("args", ())]
    return [secret_at(pod, word.partition("=")[2]) for word in words if word.startswith("--api-keys=")]


def secrets_in(cluster, deployment):
    """By the variables that they fill."""
    [container] = pod_of(cluster, deployment)["containers"]
    sources = {each["name"]: each.get("valueFrom", {}) for each in container["env"]}
    return {
        name: source["secretKeyRef"]["name"] for name, source in sources.items() if "secretKeyRef" in source
    }


def workers_keys(cluster):
    groups = cluster.lineup().revisions[0].groups.values()
    return [secrets_in(cluster, group).get("VLLM_API_KEY") for group in groups]


async def test_an_endpoints_keys_guard_its_services_router_and_workers_for_as_long_as_it_has_them(empty):
    empty.apply(model="m", pools=ONE_WORKER)
    await empty.settles("Done")
    assert (clients_keys(empty, "chat-router"), workers_keys(empty), empty.of(SECRETS)) == ([], [None], {})

    empty.apply("all", INFERENCE_ENDPOINTS, selector={}, router=KEYED)
    await empty.until(lambda: workers_keys(empty) == ["tailcut-worker-key"])
    assert clients_keys(empty, "chat-router") == ["clients"]
    assert secrets_in(empty, "chat-router")["TAILCUT_WORKER_KEY"] == "tailcut-worker-key"
    secret = empty.of(SECRETS)["tailcut-worker-key"]
    assert sorted(owner["name"] for owner in secret["metadata"]["ownerReferences"]) == ["all", "chat"]

    empty.restart_operator()
    await empty.tick()
    assert empty.of(SECRETS)["tailcut-worker-key"]["stringData"] == secret["stringData"]

    empty.apply("all", INFERENCE_ENDPOINTS, router={})
    await empty.until(lambda: workers_keys(empty) == [None])
    assert clients_keys(empty, "chat-router") == []


async def test_an_endpoint_with_no_keys_asks_for_those_of_each_service(empty):
    empty.apply(model="m", pools=ONE_WORKER, router=KEYED)
    empty.apply("open", model="n", pools=ONE_WORKER)
    empty.apply("all", INFERENCE_ENDPOINTS, selector={})
    await empty.settles("Done")
    [(routers, roster)] = [
        (name, told) for name, body in empty.of(SERVICES).items() if (told := annotation(body, ROSTER))
    ]
    guards = {
        member["service"]: [secret_at(pod_of(empty, routers), path) for path in member["keys"]]
        for member in json.loads(roster)["members"]
    }
    assert guards == {"chat": ["clients"], "open": []}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({}, "WorkersExposed"),
        ({"networkPolicy": True}, "Enforced"),
        ({"engine": {"type": "sim"}}, "Enforced"),
    ],
)
async def test_status_says_what_only_a_network_policy_can_close(empty, spec, reason):
    empty.apply(model="m", pools=ONE_WORKER, router=KEYED, **spec)
    empty.apply("all", INFERENCE_ENDPOINTS, selector={})
    await empty.until(lambda: empty.condition("KeysEnforced").get("reason") == reason)
    await empty.tick()
    at_the_endpoint = empty.condition("KeysEnforced", "all", INFERENCE_ENDPOINTS)
    assert at_the_endpoint["status"] == str(reason == "Enforced")


async def test_a_mistake_in_the_keys_is_a_condition_and_one_event(empty):
    empty.apply(model="m", pools=ONE_WORKER, router=KEYED)
    await empty.settles("Done")
    empty.keys_problem = "keys.0.maxToken: there is no such field"
    await empty.until(lambda: empty.condition("KeysValid")["status"] == "False")
    await empty.tick()
    assert empty.condition("KeysValid")["message"] == f"Secret clients: {empty.keys_problem}"
    assert empty.events().count("BadKeys") == 1
    empty.keys_problem = ""
    await empty.until(lambda: empty.condition("KeysValid")["status"] == "True")


async def test_a_service_is_still_written_and_reported_on_while_the_secret_is_refused(empty):
    empty.kube.refuses = "Secret"
    empty.apply(model="m", pools=ONE_WORKER, router=KEYED)
    await empty.until(lambda: empty.condition("Ready"), most_s=10)
    empty.kube.refuses = None
    await empty.until(lambda: empty.of(SECRETS), most_s=10)
