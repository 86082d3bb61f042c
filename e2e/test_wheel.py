"""The wheel in `dist/`, installed on the lowest allowed versions in a folder of its own, does the main
job."""

import json
import os
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from commands import ANY_PORTS, ROOT, serving, tailcut
from stack import CHAT, SHORT

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """How to run its `tailcut`."""
    home = tmp_path_factory.mktemp("wheel")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = [each.partition(",")[0].replace(">=", "==") for each in declared]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    [wheel] = (ROOT / "dist").glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--quiet",
        "--no-compile",
    ]
    subprocess.run([*install, wheel, *floors], check=True, env=env)
    return {"command": [home / "bin/tailcut"], "cwd": home, "env": env}


def test_it_serves_both_apis_and_refuses_bad_json(installed):
    with serving("up", "-f", ROOT / "examples/sim.yaml", *ANY_PORTS, "--admin-port", 0, **installed) as up:
        http, grpc, admin = (f"127.0.0.1:{port}" for port in up.ports)
        assert json.loads(tailcut("ask", SHORT, "--address", grpc, "--json", **installed).stdout)["pool"]
        load = ["--requests", 120, "--rate", 60, "--max-tokens", 5, "--json"]
        [run] = json.loads(tailcut("bench", f"http://{http}", *load, **installed).stdout)["runs"].values()
        assert (run["requests"], run["failed"]) == (120, 0)
        assert (
            json.loads(tailcut("explain", f"http://{admin}", "--json", **installed).stdout)["requests"] > 100
        )
        assert b"tailcut_requests_total" in _direct.open(f"http://{admin}/metrics").read()
        with pytest.raises(urllib.error.HTTPError, match="400"):
            _direct.open(f"http://{http}{CHAT}", b"{")


def test_it_simulates_trains_and_loads_the_operator(installed, tmp_path):
    assert json.loads(tailcut("simulate", "--requests", 200, "--json", **installed).stdout)["runs"]
    rows = [json.dumps({"prompt": f"Say {n} things.", "output_tokens": n + 1}) for n in range(100)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    assert "100 rows" in tailcut("predictor", "train", path, "--out", tmp_path / "model", **installed).stdout
    operator = tailcut("operator", "--image=a", "--torch-image=b", **installed | {"env": {}})
    assert "not in a pod" in operator.stderr


def test_its_predictor_names_its_sources_and_none_that_is_for_research(installed):
    [manifest] = Path(installed["cwd"]).glob(
        "lib/*/site-packages/tailcut/router/predict/shipped/manifest.json"
    )
    assert {source["licence"] for source in json.loads(manifest.read_text())["sources"]} == {
        "Apache-2.0",
        "MIT",
    }
