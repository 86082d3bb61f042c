"""Which specs may have roles, and what their engines are started with."""

import json

import pytest

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.flags import Flags
from tailcut.core.spec.launch import worker_command
from tailcut.core.spec.lineup import engine_hash
from tailcut.tools.route import configure

PREFILL, DECODE = {"name": "p", "role": "prefill"}, {"name": "d", "role": "decode"}


def spec_with(decode_engine=None, **fields):
    return parse_spec({"model": "m", "pools": [PREFILL, DECODE | {"engine": decode_engine}]} | fields)


def connector(**fields):
    return {"args": ["--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector"} | fields)]}


def test_each_role_starts_vllm_with_its_side_of_the_connector():
    spec = spec_with({"tensorParallel": 4})
    flags = [Flags(worker_command(spec, pool, "::", 1)) for pool in spec.pools]
    configs = [json.loads(*each.values("--kv-transfer-config")) for each in flags]
    assert [config["kv_role"] for config in configs] == ["kv_producer", "kv_consumer"]
    assert {config["kv_load_failure_policy"] for config in configs} == {"recompute"}


def test_a_users_own_connector_takes_the_place_of_ours():
    spec = spec_with(connector(kv_role="kv_consumer", kv_buffer_device="cpu"))
    assert worker_command(spec, spec.pools[1], "::", 1).count("--kv-transfer-config") == 1


def test_giving_a_pool_a_role_replaces_its_engines():
    with_roles, without = spec_with(), parse_spec({"model": "m", "pools": [{"name": "d"}]})
    assert engine_hash(with_roles, with_roles.pools[1]) != engine_hash(without, without.pools[0])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"decode_engine": {"kvCacheType": "fp8"}}, "the same kvCacheType"),
        ({"decode_engine": {"quantization": "fp8"}}, "the same quantization"),
        ({"decode_engine": {"speculative": {"method": "eagle3", "model": "e"}}}, "the same speculative"),
        ({"decode_engine": {"args": ["--chat_template=/a"]}}, "the same --chat-template"),
        ({"decode_engine": {"args": ["--revision", "v2"]}}, "the same --revision"),
        ({"decode_engine": {"pipelineParallel": 2}}, "pipeline stages"),
        ({"decode_engine": {"tensorParallel": 3}, "engine": {"tensorParallel": 2}}, "a multiple"),
        ({"decode_engine": connector(kv_role="kv_producer")}, "must have kv_role kv_consumer"),
        ({"decode_engine": {"args": ["--kv-transfer-config.kv_role=kv_consumer"]}}, "one JSON object"),
        (
            {
                "decode_engine": connector(
                    kv_role="kv_consumer", kv_connector_extra_config={"kv_lease_duration": 6}
                )
            },
            "at least 30 s",
        ),
    ],
)
def test_a_spec_that_cannot_hand_off_is_refused_with_the_reason(changes, reason):
    with pytest.raises(InputError, match=reason):
        spec_with(**changes)


def test_route_needs_no_bounds_for_pools_with_roles_in_any_order_or_case():
    config, _ = configure(
        ["wide=127.0.0.1:1", "narrow=127.0.0.1:2"], [], 8, {}, ["Wide=DECODE", "narrow=prefill"]
    )
    pools = [(pool.name, pool.role, pool.up_to_tokens) for pool in config.pools]
    assert pools == [("narrow", "prefill", 64), ("wide", "decode", None)]


@pytest.mark.parametrize("roles", [["a=both"], ["c=decode"], ["a=prefill", "a=decode"], ["a"], ["a=prefill"]])
def test_route_refuses_roles_that_make_no_sense(roles):
    with pytest.raises(InputError, match="role"):
        configure(["a=127.0.0.1:1", "b=127.0.0.1:2"], [], 8, {}, roles)
