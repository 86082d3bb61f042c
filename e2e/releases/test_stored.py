"""What a release wrote opens today, whole."""

import json
import urllib.request

import corpus
import msgspec
import yaml
from commands import ANY_PORTS
from stack import config_of

from tailcut.core.files.spec import load_manifest, load_spec
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.state import STATE_FILE

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def test_a_predictor_folder_predicts_as_it_did(release, today, tmp_path):
    rows = corpus.write(tmp_path / "rows.jsonl", corpus.rows(300))
    release.tailcut("predictor", "train", rows, "--out", tmp_path / "model")
    asked = "predictor", "predict", rows, "--predictor", tmp_path / "model"
    assert today.tailcut(*asked) == release.tailcut(*asked)


def test_learned_state_and_a_request_log_open_with_every_request(release, today, tmp_path):
    log, count = tmp_path / "log", 120
    with release.serving("worker", "sim", "m", "--port", 0, "--tokens-per-second", 2000) as worker:
        flags = ["--worker", f"short=127.0.0.1:{worker.ports[0]}", "--slots", 8, *ANY_PORTS]
        with release.serving("route", *flags, "--state", tmp_path, "--request-log", log) as router:
            for row in corpus.rows(count):
                body = json.dumps({"messages": row["messages"], "max_tokens": 9}).encode()
                _direct.open(f"http://127.0.0.1:{router.ports[0]}/v1/chat/completions", body).close()
    stored = msgspec.msgpack.decode((tmp_path / STATE_FILE).read_bytes())
    restored = LivePredictor(config_of(), state=tmp_path)
    assert restored.stats(0).problem == ""
    assert len(restored.learner.sample.examples()) == count
    assert list(msgspec.structs.astuple(restored.learner.calibration.overall)) == stored["overall"]
    assert json.loads(today.tailcut("explain", log, "--json"))["requests"] == count
    assert json.loads(today.tailcut("simulate", log, "--json"))["runs"]["tailcut"]["requests"] == count


def as_text(spec):
    """A quantity that was written as a number is kept as a string."""
    return json.loads(json.dumps(spec), parse_int=str, parse_float=lambda text: text.removesuffix(".0"))


def test_every_example_spec_opens_with_all_that_it_says(release):
    paths = [*release.root.glob("examples/*.yaml"), *release.root.glob("tests/fixtures/service-*.yaml")]
    assert len(paths) > 5
    for path in paths:
        [written] = [each["spec"] for each in yaml.safe_load_all(path.read_text()) if "spec" in each]
        assert as_text(load_spec(path).model_dump(by_alias=True, exclude_unset=True)) == as_text(written)


def test_every_example_endpoint_opens_with_all_that_it_says(release):
    paths = list(release.root.glob("examples/endpoint/*.yaml"))
    assert bool(paths) == (release.root / "crds/inferenceendpoints.yaml").exists()
    for path in paths:
        documents = yaml.safe_load_all(path.read_text())
        [written] = [each["spec"] for each in documents if each["kind"] == "InferenceEndpoint"]
        assert load_manifest(path).endpoint.model_dump(by_alias=True, exclude_unset=True) == written
