import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import psutil
import pytest
from commands import ANY_PORTS, FIXTURES, ROOT, serving, tailcut
from stack import SHORT, chat, chunks_of, is_whole, text_of

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(port, body):
    return _direct.open(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())


def test_up_serves_on_loopback_and_finishes_a_stream_before_it_stops():
    with serving("up", "-f", ROOT / "examples/sim.yaml", *ANY_PORTS) as up:
        http, grpc = up.ports
        family = [psutil.Process(up.pid), *psutil.Process(up.pid).children()]
        hosts = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
        assert (len(family), {host.removeprefix("::ffff:") for host in hosts}) == (4, {"127.0.0.1"})
        asked = tailcut("ask", SHORT, "--address", f"127.0.0.1:{grpc}")
        assert (asked.stdout.startswith("[simulated]"), "pool short" in asked.stderr) == (True, True)
        stream = post(http, chat("Say 150 tokens.", stream=True))
        up.send_signal(signal.SIGTERM)
        assert is_whole(text_of(chunks_of(stream.read())), 150)
        assert up.wait() == 0
    assert not any(process.is_running() for process in family)


def test_up_raises_the_pool_that_waits(tmp_path):
    spec = (ROOT / "examples/sim.yaml").read_text().replace("slots: 8", "slots: 1")
    spec = spec.replace("long, minReplicas: 1, maxReplicas: 3", "long, minReplicas: 1, maxReplicas: 9")
    (tmp_path / "s.yaml").write_text(spec)
    with serving("up", "-f", tmp_path / "s.yaml", *ANY_PORTS, stderr=subprocess.PIPE) as up:
        essay = chat("Write a detailed essay of 9000 words on lighthouses.", stream=True)
        streams = [post(up.ports[0], essay) for _ in range(4)]
        raised = next(line for line in up.stderr if "→" in line)
        for stream in streams:
            stream.close()
        assert ("long 1→" in raised, streams[-1].headers["x-tailcut-pool"]) == (True, "long")


def test_up_says_when_a_pool_cannot_grow_for_lack_of_gpus(tmp_path):
    pools = [{"name": "all", "minReplicas": 1, "maxReplicas": 3}]
    spec = {"model": "m", "engine": {"type": "sim", "slots": 1, "gpus": 1}, "pools": pools}
    kind = {"apiVersion": "serving.tailcut.dev/v1alpha1", "kind": "InferenceService"}
    (path := tmp_path / "s.yaml").write_text(json.dumps(kind | {"metadata": {"name": "s"}, "spec": spec}))
    one_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    with serving("up", "-f", path, *ANY_PORTS, stderr=subprocess.PIPE, env=one_gpu) as up:
        essay = chat("Write a detailed essay of 9000 words on lighthouses.", stream=True)
        held = post(up.ports[0], essay)
        said = next(line for line in up.stderr if "is held by" in line)
        held.close()
    assert "all is held by a lack of GPUs" in said


def test_route_learns_the_model_and_logs_requests_without_their_text(tmp_path):
    with serving("worker", "sim", "some/model", "--port", 0) as worker:
        flags = ["--worker", f"long=http://127.0.0.1:{worker.ports[0]}/v1", "--slots", 4, *ANY_PORTS]
        with serving("route", *flags, "--request-log", tmp_path / "log") as router:
            reply = post(router.ports[0], chat("Say 5 tokens, secretly.", model="some/model"))
            assert reply.headers["x-tailcut-pool"] == "long"
    row = json.loads((tmp_path / "log").read_text())
    assert (row["output_tokens"], row["ending"], "secretly" in str(row)) == (5, "completed", False)
    stored = json.loads((FIXTURES / "request-log-v1.jsonl").read_text().splitlines()[0])
    assert (row["version"], stored.keys() - row.keys()) == (1, {"features"})


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["up", "-f", "no-such.yaml"], "cannot read no-such.yaml"),
        (["route", "--slots", 1, "--worker", "a=ftp://x"], "is not a URL"),
        (["route", "--slots", 1, "--worker", "a=127.0.0.1:1", "--worker", "b=127.0.0.1:2"], "--up-to"),
        (["ask", "Hi", "--address", "127.0.0.1:1"], "no gRPC server answers"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, named):
    result = tailcut(*arguments)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert named in result.stderr


def test_a_missing_extra_is_named():
    without_torch = "import sys; sys.modules['torch'] = None; from tailcut.cli.main import main; main()"
    assert "tailcut[torch]" in tailcut("up", command=[sys.executable, "-c", without_torch]).stderr


def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    listing = tailcut("-l", *tmp_path.glob("*.whl"), command=[sys.executable, "-m", "zipfile"]).stdout
    packed = {line.split()[0] for line in listing.splitlines() if line.startswith("tailcut/")}
    files = [path for path in ROOT.glob("[cortw]*/tailcut/**/*.*") if "__pycache__" not in path.parts]
    assert packed == {
        "/".join(path.relative_to(ROOT).parts[1:]) for path in files if "charts" not in path.parts
    }


def test_after_sigterm_a_router_is_not_ready_and_finishes_queued_and_running_requests():
    with serving("worker", "sim", "m", "--port", 0, "--tokens-per-second", 100) as worker:
        flags = ["--worker", f"long=127.0.0.1:{worker.ports[0]}", "--slots", 1, *ANY_PORTS, "--admin-port", 0]
        with serving("route", *flags) as router, ThreadPoolExecutor() as pool:
            http, _, admin = router.ports
            asked = chat("Say 150 tokens.", stream=True)
            answers = [pool.submit(lambda: post(http, asked).read()) for _ in range(2)]
            while not re.search(
                rb"waiting_requests\S+ 1", _direct.open(f"http://127.0.0.1:{admin}/metrics").read()
            ):
                assert not answers[0].done()
            router.terminate()
            with pytest.raises(HTTPError, match="503"):  # noqa: PT012
                while True:
                    _direct.open(f"http://127.0.0.1:{http}/health")
            assert [is_whole(text_of(chunks_of(answer.result())), 150) for answer in answers] == [True, True]
            assert router.wait() == 0
