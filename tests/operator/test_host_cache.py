"""`engine.hostCache` sets vLLM's flag, /dev/shm and the pod's memory together."""

import json

import pytest
from rendered import pod_of, spec_of

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.workers.sim.profile import profile_of


def value_after(flag, command):
    return command[command.index(flag) + 1]


def shm_of(pod):
    return next(each for each in pod["volumes"] if each["name"] == "shm")["emptyDir"]["sizeLimit"]


def test_it_is_added_to_the_memory_that_the_pod_has_anyway():
    resources = {"requests": {"memory": "30Gi"}, "limits": {"memory": "40Gi"}}
    pod, engine = pod_of("m", engine={"hostCache": "150Gi"}, pod={"resources": resources})
    memory = [engine["resources"][kind]["memory"] for kind in ("requests", "limits")]
    assert value_after("--kv-offloading-size", engine["command"]) == "150"
    assert [shm_of(pod), *memory] == [f"{gib * 1024}Mi" for gib in (152, 180, 190)]


def test_a_pod_with_no_memory_of_its_own_asks_for_the_cache_and_gets_no_limit():
    _, engine = pod_of("m", engine={"hostCache": "100Gi"})
    assert engine["resources"]["requests"]["memory"] == "102400Mi"
    assert "memory" not in engine["resources"]["limits"]


def test_memory_that_a_template_sets_grows_too():
    template = {"spec": {"containers": [{"name": "engine", "resources": {"limits": {"memory": "32Gi"}}}]}}
    _, engine = pod_of("m", engine={"hostCache": "150Gi"}, pod={"template": template})
    assert engine["resources"]["limits"]["memory"] == f"{182 * 1024}Mi"
    assert template["spec"]["containers"][0]["resources"]["limits"]["memory"] == "32Gi"


def test_ranks_share_the_replicas_size():
    pod, engine = pod_of("m", engine={"hostCache": "300Gi", "gpus": 2, "args": ["--data-parallel-size", "2"]})
    assert (value_after("--kv-offloading-size", engine["command"]), shm_of(pod)) == ("150", "309248Mi")


def test_beside_a_role_it_is_a_second_connector_since_the_flag_would_replace_the_first():
    pools = [{"name": role, "role": role} for role in ("prefill", "decode")]
    _, engine = pod_of("m", engine={"hostCache": "150Gi"}, pools=pools)
    both = json.loads(value_after("--kv-transfer-config", engine["command"]))
    nixl, offloading = both["kv_connector_extra_config"]["connectors"]
    assert "--kv-offloading-size" not in engine["command"]
    assert (nixl["kv_connector"], nixl["kv_role"]) == ("NixlConnector", "kv_producer")
    assert offloading["kv_connector_extra_config"] == {"cpu_bytes_to_use": 150 << 30}


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        ({"hostCache": "1e999"}, "too large"),
        ({"hostCache": "150"}, "must be larger than their KV"),
        ({"hostCache": "30Gi", "gpus": 4}, "must be larger than their KV"),
        ({"hostCache": "40Gi", "args": ["--kv-cache-memory-bytes", "50G"]}, "their KV, which is 50Gi"),
        ({"hostCache": "150Gi", "prefixCaching": False}, "needs prefix caching"),
        ({"hostCache": "150Gi", "gpus": 0}, "only vLLM on GPUs"),
        ({"hostCache": "150Gi", "args": ["--kv-offloading-size", "9"]}, "give only one"),
    ],
)
def test_one_that_cannot_help_is_refused_with_the_reason(engine, reason):
    with pytest.raises(InputError, match=reason):
        spec_of("m", engine=engine)


def test_a_simulation_knows_the_kv_and_refuses_a_cache_that_would_only_mirror_it():
    with pytest.raises(InputError, match="their KV, which is 57Gi"):
        profile_of(parse_spec({"model": "m", "engine": {"hostCache": "40Gi"}}).engine)
