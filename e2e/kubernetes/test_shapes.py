"""Pools that differ, on real pods: a plan as it is printed, roles that scale apart, and spot."""

import pytest
from cluster import POOL, manifest, until
from commands import tailcut

LONG_PROMPT = "The tide came in. " * 4000 + "Say 5 tokens."
LONG_ANSWER = "Write a detailed essay of 450 words on lighthouses."
SOON = {"scaleDownAfter": "15s"}


def test_a_plan_is_applied_as_it_is_printed(cluster, tmp_path):
    rows = (f"{n / 4},{4000 if n % 3 else 300},{600 if n % 10 == 0 else 30}\n" for n in range(400))
    trace, printed = tmp_path / "trace.csv", tmp_path / "service.yaml"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n" + "".join(rows))
    flags = "--model", "Qwen/Qwen3-8B", "--gpu", "h100=2.50", "--total-p99", "3s"

    printed.write_text(tailcut("plan", trace, *flags).stdout)
    assert "created" in cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", printed)

    printed.write_text(tailcut("plan", trace, *flags, "--engine", "sim").stdout)
    cluster.kubectl("apply", "--validate=strict", "-f", printed)
    cluster.ready("qwen3-8b")
    pools = cluster.get("tcsvc", "qwen3-8b")["spec"]["pools"]
    assert cluster.replicas("qwen3-8b") == {pool["name"]: pool["minReplicas"] for pool in pools}
    assert cluster.call("qwen3-8b", LONG_ANSWER)["whole"]


@pytest.mark.slow
def test_long_prompts_raise_the_prefill_pool_alone_and_long_answers_the_decode_pool(cluster):
    sizes = {"minReplicas": 1, "maxReplicas": 4}
    pools = [{"name": role, "role": role} | sizes for role in ("prefill", "decode")]
    engine = {"type": "sim", "slots": 8, "prefixCaching": False}
    cluster.apply(manifest("roles", engine=engine, pools=pools, scaling=SOON))
    cluster.ready("roles")

    def raised():
        return [name for name, count in cluster.replicas("roles").items() if count > 1]

    with cluster.calling("roles", LONG_PROMPT, streams=2) as first:
        until(lambda: raised() == ["prefill"] and len(first) >= 40, 120)
    with cluster.calling("roles", LONG_ANSWER, streams=16) as second:
        until(lambda: raised() == ["decode"], 180)
    assert [answer for answer in first + second if not answer["whole"]] == []


@pytest.fixture
def spot_label(cluster):
    """The nodes are spot nodes for as long as they have this label."""
    label = f"example.test/{cluster.namespace}"
    cluster.kubectl("label", "nodes", "--all", f"{label}=spot")
    yield label
    cluster.kubectl("label", "nodes", "--all", f"{label}-")


@pytest.mark.slow
def test_when_spot_is_taken_its_answers_go_on_and_the_other_pool_stands_in_until_it_returns(
    cluster, spot_label
):
    spot = {"name": "spot", "spot": True, "gpuPricePerHour": 1, "minReplicas": 2, "maxReplicas": 2}
    pools = [spot | {"pod": {"nodeSelector": {spot_label: "spot"}}}, {"name": "on-demand", "minReplicas": 0}]
    engine = {"type": "sim", "slots": 8, "sim": {"tokensPerSecond": 50}}
    cluster.apply(manifest("cheap", engine=engine, pools=pools, scaling=SOON | {"gpuPricePerHour": 2.5}))
    cluster.ready("cheap")

    def ready():
        return [pool["readyReplicas"] for pool in cluster.get("tcsvc", "cheap")["status"]["pools"]]

    with cluster.calling("cheap", LONG_ANSWER, streams=4) as answers:
        until(lambda: len(answers) >= 4)
        cluster.kubectl("label", "nodes", "--all", f"{spot_label}-")
        for name, pod in cluster.pods("cheap").items():
            if pod["metadata"]["labels"][POOL] == "spot":
                assert "Success" in cluster.evict(name, gracePeriodSeconds=3)  # less than an answer takes
        until(lambda: ready() == [0, 2])
        until(lambda: answers[-1].get("pool") == "on-demand")
        assert "its demand goes to on-demand" in cluster.condition("cheap", "ScalingActive")["message"]

        cluster.kubectl("label", "nodes", "--all", f"{spot_label}=spot")
        until(lambda: ready() == [2, 0], 180)
        until(lambda: answers[-1].get("pool") == "spot")
    assert [answer for answer in answers if not answer["whole"]] == []
    assert answers[0]["pool"] == "spot"
