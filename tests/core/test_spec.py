import subprocess
import sys

import pytest
import yaml
from commands import FIXTURES, ROOT
from refusals import BAD_SPECS

from tailcut.core.errors import InputError
from tailcut.core.files.spec import load_spec, parse_spec
from tailcut.core.spec.crd import KINDS, crd_yaml, generated_files
from tailcut.core.spec.endpoint import EndpointSpec


def test_a_model_alone_is_a_spec_with_three_pools_on_vllm():
    spec = parse_spec({"model": "org/model"})
    assert [(pool.name, pool.up_to_tokens) for pool in spec.pools] == [
        ("short", 64),
        ("medium", 512),
        ("long", None),
    ]
    assert spec.engine.type == "vllm"


@pytest.mark.parametrize(("fields", "message"), BAD_SPECS)
def test_a_file_is_refused_in_the_api_servers_words(fields, message):
    with pytest.raises(InputError, match=message):
        parse_spec({"model": "m", **fields})


def test_a_typo_gets_its_path_and_the_nearest_name():
    with pytest.raises(
        InputError, match=r"spec.pools\[0\].maxReplica: unknown field; did you mean maxReplicas"
    ):
        parse_spec({"model": "m", "pools": [{"name": "a", "maxReplica": 2}]})


def test_a_pool_overrides_the_services_settings():
    pool = {"name": "a", "engine": {"slots": 2, "args": ["--b"], "env": {"B": "2"}}}
    spec = parse_spec(
        {"model": "m", "engine": {"slots": 9, "args": ["--a"], "env": {"A": "1"}}, "pools": [pool]}
    )
    engine = spec.engine_of(spec.pools[0])
    assert (engine.slots, engine.args, engine.env) == (2, ["--a", "--b"], {"A": "1", "B": "2"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_as_a_clean_one(tmp_path, encoding):
    clean = ROOT / "examples/sim.yaml"
    (tmp_path / "s.yaml").write_text("---\n" + clean.read_text() + "\n---\n", encoding, newline="\r\n")
    assert load_spec(tmp_path / "s.yaml") == load_spec(clean)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_is_valid(path):
    assert load_spec(path).pools


def test_a_stored_v1alpha1_endpoint_opens_whole():
    written = yaml.safe_load((FIXTURES / "endpoint-v1alpha1.yaml").read_text())["spec"]
    assert EndpointSpec.model_validate(written).model_dump(by_alias=True, exclude_unset=True) == written


def test_a_stored_v1alpha1_object_opens_whole():
    path = FIXTURES / "service-v1alpha1.yaml"
    assert (
        load_spec(path).model_dump(by_alias=True, exclude_unset=True)
        == yaml.safe_load(path.read_text())["spec"]
    )


def test_the_crd_and_its_reference_are_those_of_the_model():
    for path, text in generated_files().items():
        assert (ROOT / path).read_text() == text


def test_every_field_has_a_description_for_kubectl_explain():
    def described(schema):
        fields = schema.get("items", schema).get("properties", {}).values()
        return all(field["description"] and described(field) for field in fields)

    for kind in KINDS:
        assert described(yaml.safe_load(crd_yaml(kind))["spec"]["versions"][0]["schema"]["openAPIV3Schema"])


def test_the_generated_grpc_code_is_that_of_the_proto(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protoc = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-Icore",
        *outputs,
        "core/tailcut/v1/inference.proto",
    ]
    subprocess.run(protoc, cwd=ROOT, check=True)
    made = {path.name: path.read_text() for path in (tmp_path / "tailcut/v1").iterdir()}
    assert made == {path.name: path.read_text() for path in (ROOT / "core/tailcut/v1").glob("*_pb2*")}
