import json

import pytest
from commands import serving
from stack import chat
from wire import *  # noqa: F403 - the tests themselves
from wire import post

from tailcut.tools.up import DEFAULT_MODEL


@pytest.fixture(scope="module", params=["sim", "torch"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def url(engine):
    settings = ["--port", 0, "--max-model-len", 2048, "--max-num-seqs", 4, "--tokens-per-second", 50]
    with serving("worker", engine, DEFAULT_MODEL, *settings) as worker:
        yield f"http://127.0.0.1:{worker.ports[0]}"


async def test_the_real_model_knows_things_and_the_simulated_one_says_what_it_is(http, engine):
    whole = json.loads((await post(http, chat("What is the capital of France?", max_tokens=12)))[1])
    assert {"torch": "Paris", "sim": "[simulated]"}[engine] in whole["choices"][0]["message"]["content"]


async def test_only_the_real_model_samples(http, engine):
    whole = json.loads((await post(http, chat("Invent a word.", max_tokens=8, n=4, temperature=1.5)))[1])
    assert (len({choice["message"]["content"] for choice in whole["choices"]}) > 1) == (engine == "torch")
