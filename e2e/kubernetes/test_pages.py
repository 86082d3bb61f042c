"""The commands of each page of the manual that needs a cluster. Sim workers stand in for vLLM."""

import json
import random

import manual
import pytest

PAGES = [page for page in manual.PAGES if manual.needs_a_cluster(page)]
STAND_INS = [("type: vllm", "type: sim"), ("cpu: 4, memory: 32Gi", "cpu: 20m, memory: 128Mi")]
STAND_INS.append(("--find-rate", "--rate 20 --requests 300"))  # the whole search would take minutes


def mixed_prompts():
    rng = random.Random(0)
    for number in range(200):
        words = rng.choices(["sea", "rock", "lamp", "ship"], k=20_000 if number % 8 == 0 else 50)
        yield {"prompt": f"{' '.join(words)}. Say {100 if number % 8 < 2 else 10} tokens."}


@pytest.fixture
def users_own(cluster, tmp_path):
    """What the trial expects to find: servers behind a Service, and a file of prompts."""
    engine = ["tailcut", "worker", "sim", "Qwen/Qwen3-8B", "--host", "::", "--max-num-seqs", 256]
    cluster.kubectl("create", "deployment", "vllm", "--image", cluster.image, "--replicas=3", "--", *engine)
    cluster.kubectl("expose", "deployment", "vllm", "--port=8000")
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, mixed_prompts())))
    yield
    cluster.kubectl("delete", "deployment/vllm", "service/vllm", "--wait=false")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run_and_print_what_it_shows(cluster, request, page, tmp_path):
    if "existing-pods.yaml" in manual.script_of(page):
        request.getfixturevalue("users_own")
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    config["contexts"][0]["context"]["namespace"] = cluster.namespace
    (tmp_path / "kubeconfig").touch(0o600)
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    repository, _, tag = cluster.image.rpartition(":")
    images = [
        ("registry.example/tailcut,image.tag=0.1.0", f"{repository},image.tag={tag}"),
        ("registry.example/tailcut:0.1.0", cluster.image),
    ]
    manual.run(page, tmp_path, [*images, *STAND_INS], KUBECONFIG=str(tmp_path / "kubeconfig"))
