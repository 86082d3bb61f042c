"""A client that never stops asking loses no request, and waits for no pod, while models are shipped."""

import contextlib
import re

import pytest
from cluster import manifest, until
from stack import SHORT

PROMPT = "Say 20 tokens."
START_S = 8
"""No answer takes as long as a pod does to start."""
ENGINE = {"type": "sim", "sim": {"tokensPerSecond": 40, "startup": f"{START_S}s"}}
CRASHES = {"args": ["--profile", "no-such"]}


def service(name, replicas=1, gpus=0, **spec):
    pools = [{"name": "all", "minReplicas": replicas, "maxReplicas": replicas}]
    return manifest(name, **{"model": "v1", "engine": ENGINE | {"gpus": gpus}, "pools": pools} | spec)


@contextlib.contextmanager
def never_failing(cluster, address, model):
    with cluster.calling(address, PROMPT, streams=4, model=model) as answers:
        yield answers
    assert len(answers) > 20
    assert [each for each in answers if not each["whole"] or each["seconds"] >= START_S] == []


def revisions(cluster, name):
    return cluster.get("tcsvc", name)["status"]["revisions"]


@pytest.mark.timeout(400)
@pytest.mark.slow
@pytest.mark.parametrize("is_full", [False, True], ids=["with a spare GPU", "with every GPU taken"])
def test_crashing_weights_a_canary_rolled_back_and_one_promoted_across_an_operator_restart(cluster, is_full):
    gpus = cluster.gpus()
    if is_full and not (gpus and gpus % 2 == 0):
        pytest.skip("the cluster needs an even number of GPUs, real or pretended")
    name = "full" if is_full else "roomy"
    until(lambda: not cluster.get("pods", "-l", "app.kubernetes.io/component=worker")["items"])
    cluster.apply(service(name, 1 + is_full, gpus // 2 * is_full, servedNames=["chat"]))
    cluster.ready(name)
    routers = cluster.pods(name, "router").keys()
    with never_failing(cluster, name, "chat") as answers:
        cluster.patch(name, model="bad", engine=CRASHES)
        reason, message = cluster.settled(name)
        assert (reason, "no GPU profile" in message) == ("Failed", True)
        assert cluster.condition(name, "Ready")["status"] == "True"
        assert "RolloutFailed" in cluster.kubectl("get", "events")
        until(lambda: revisions(cluster, name)[0]["readyReplicas"] == 1 + is_full)

        cluster.patch(name, model="v2", engine={"args": None}, rollout={"canaryPercent": 30})
        assert cluster.settled(name)[0] == "Held"
        until(lambda: all(each["requests"] > 5 and each["totalP95"] for each in revisions(cluster, name)))
        cluster.patch(name, model="v1")
        assert cluster.settled(name)[0] == "Done"
        until(lambda: revisions(cluster, name)[0]["readyReplicas"] == 1 + is_full)

        cluster.patch(name, model="v3")
        until(lambda: len(revisions(cluster, name)) == 2)
        cluster.stop_operator()
        cluster.start_operator()
        assert cluster.settled(name)[0] == "Held"
        cluster.patch(name, rollout={"canaryPercent": 100})
        assert cluster.settled(name)[0] == "Done"
        until(lambda: [each["readyReplicas"] for each in revisions(cluster, name)] == [1 + is_full])
    assert len({each["revision"] for each in answers}) == 3
    # A new call, since the last of those may have begun before a promotion that took only a moment.
    assert cluster.call(name, PROMPT, model="chat")["revision"] == revisions(cluster, name)[0]["name"]
    assert cluster.pods(name, "router").keys() == routers


def test_models_join_and_leave_an_endpoint_while_one_gets_good_weights_and_adapters(cluster):
    def labelled(body):
        body["metadata"]["labels"] = {"team": "a"}
        return body

    spec = {"selector": {"matchLabels": {"team": "a"}}}
    endpoint = manifest("team") | {"kind": "InferenceEndpoint", "spec": spec}
    cluster.apply(labelled(service("first", servedNames=["one"], networkPolicy=True)), endpoint)
    cluster.ready("first")
    cluster.ready("team", "tcep")
    with never_failing(cluster, "team", "one"):
        adapters = [{"name": "sql", "source": "team/sql"}, {"name": "bad", "source": "/no/such"}]
        cluster.patch("first", model="v2")
        cluster.apply(labelled(service("second", servedNames=["two", "one"])))
        cluster.ready("second")
        assert cluster.call("team", SHORT, model="two")["whole"]
        assert "which first keeps" in cluster.condition("team", "NamesUnique", "tcep")["message"]

        workers = cluster.pods("second").keys()
        cluster.patch("second", adapters=adapters)
        until(
            lambda: (
                "bad: No adapter found" in cluster.condition("second", "AdaptersLoaded").get("message", "")
            )
        )
        assert (cluster.call("team", SHORT, model="sql")["whole"], cluster.pods("second").keys()) == (
            True,
            workers,
        )

        cluster.kubectl("label", "tcsvc", "second", "team-")
        until(lambda: "NOT_FOUND" in cluster.call("team", SHORT, model="two").get("error", ""))
        cluster.ready("first")
        [router] = cluster.pods("team", "router")
        [own] = cluster.pods("first", "router")
        assert "the queue is now run by the router at" in cluster.kubectl("logs", router) + cluster.kubectl(
            "logs", own
        )


def test_pods_hand_kv_over_by_their_own_addresses_while_new_weights_roll_out(cluster):
    pools = [
        {"name": role, "role": role, "minReplicas": 1, "maxReplicas": 1} for role in ("prefill", "decode")
    ]
    always = {"policy": "llm-d-pd", "pdThresholdTokens": 0}
    engine = {"type": "sim", "sim": {"tokensPerSecond": 40}}
    cluster.apply(service("split", pools=pools, router=always, engine=engine, servedNames=["chat"]))
    cluster.ready("split")
    cluster.settled("split")
    with never_failing(cluster, "split", "chat") as answers:
        cluster.patch("split", model="v2")
        assert cluster.settled("split")[0] == "Done"
        until(lambda: len(cluster.pods("split")) == 2)
        [consumer] = [name for name in cluster.pods("split") if "decode" in name]
        until(
            lambda: re.search(
                r"nixl_xfer_time_seconds_count [1-9]", cluster.fetch(consumer, 8000, "/metrics")
            )
        )
    assert len({each["revision"] for each in answers}) == 2
    assert not any("freed" in each["start"] for each in answers)
    assert cluster.get("networkpolicy", "split-workers")
