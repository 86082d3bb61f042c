"""Weights from buckets and claims, and GPUs from claims."""

import pytest
from rendered import pod_of, spec_of

from tailcut.core.errors import InputError
from tailcut.core.spec.lineup import RevisionRoute
from tailcut.workers.process import program_of

CUSTOM = {"type": "custom", "image": "mine", "command": ["serve", "{model}"]}


def secrets_of(engine):
    given = {each["name"]: each.get("valueFrom", {}).get("secretKeyRef") for each in engine["env"]}
    return {name: source["optional"] for name, source in given.items() if source}


@pytest.mark.parametrize("model", ["s3://team/qwen", "gs://team/qwen", "S3://team/qwen"])
def test_a_bucket_is_streamed_with_the_service_accounts_identity(model):
    pod, engine = pod_of(model, pod={"serviceAccountName": "reader"})
    assert engine["command"][2] == model.lower()
    assert "--load-format runai_streamer" in " ".join(engine["command"])
    assert (pod["serviceAccountName"], secrets_of(engine)) == ("reader", {})


def test_an_s3_secret_must_have_both_keys_and_yields_to_the_users_own_region():
    _, engine = pod_of("s3://b/m", pod={"credentialsSecret": "s"}, engine={"env": {"AWS_REGION": "here"}})
    required = {"AWS_ACCESS_KEY_ID": False, "AWS_SECRET_ACCESS_KEY": False}
    assert secrets_of(engine) == required | {"AWS_SESSION_TOKEN": True, "AWS_ENDPOINT_URL": True}


def test_a_google_key_is_mounted_where_its_variable_points():
    pod, engine = pod_of("gs://b/m", pod={"credentialsSecret": "s"})
    assert {"name": "GOOGLE_APPLICATION_CREDENTIALS", "value": "/credentials/key.json"} in engine["env"]
    assert engine["volumeMounts"][-1]["mountPath"] == "/credentials"
    assert pod["volumes"][-1]["secret"]["secretName"] == "s"


@pytest.mark.parametrize("cache", [None, "models"])
def test_a_claim_is_mounted_once_and_read_only(cache):
    pod, engine = pod_of("pvc://models/qwen/v2", pod={"cacheClaim": cache})
    [volume] = [each for each in pod["volumes"] if "persistentVolumeClaim" in each]
    assert {"name": volume["name"], "mountPath": "/models/models", "readOnly": True} in engine["volumeMounts"]
    assert (engine["command"][2], volume["persistentVolumeClaim"]["claimName"]) == (
        "/models/models/qwen/v2",
        "models",
    )


@pytest.mark.parametrize(("engine", "its_name"), [({}, "pvc://c/m"), (CUSTOM, "/models/c/m")])
def test_clients_call_a_model_on_a_claim_as_the_spec_does_whatever_its_engine_calls_it(engine, its_name):
    route = RevisionRoute.of(spec_of("pvc://c/m", engine=engine))
    assert (route.names, route.config.target.weights) == (["pvc://c/m"], its_name)


@pytest.mark.parametrize(
    "model", ["pvc://", "pvc:///m", "pvc://My_Claim/m", "pvc://c/../../etc", "s3://", "gs:///m"]
)
def test_an_address_that_names_no_claim_or_bucket_is_refused(model):
    with pytest.raises(InputError, match=r"pvc://CLAIM/PATH|names no bucket"):
        spec_of(model)


def test_engines_that_cannot_reach_the_weights_say_so():
    with pytest.raises(InputError, match="cannot read a model from a bucket"):
        spec_of("s3://b/m", engine={"type": "torch"})
    with pytest.raises(InputError, match="only a pod can mount"):
        program_of(spec := spec_of("pvc://c/m"), spec.pools[0])


def test_a_claim_template_takes_the_place_of_the_gpu_limit():
    pod, engine = pod_of("m", engine={"gpuClaimTemplate": "two-h100", "tensorParallel": 2})
    assert pod["resourceClaims"] == [{"name": "gpus", "resourceClaimTemplateName": "two-h100"}]
    assert engine["resources"] == {"claims": [{"name": "gpus"}]}
