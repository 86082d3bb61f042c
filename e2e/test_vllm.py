"""Tailcut in front of real vLLM. It needs the `vllm` command, and VLLM_PYTHON, the Python that it runs on."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import aiohttp
import isolated
import openai
import psutil
import pytest
import torch
import transformers
from cluster import manifest, until
from commands import ANY_PORTS, FIXTURES, ROOT, serving
from safetensors.torch import save_file
from stack import CHAT, chat, chunks_of, text_of
from wire import *  # noqa: F403 - the tests that the sim and torch engines pass
from wire import STORY, running

from tailcut.client import AsyncClient, Client, Error
from tailcut.core.files.spec import load_spec, parse_spec, with_changes
from tailcut.operator.render import workersets
from tailcut.operator.render.children import Owner
from tailcut.operator.render.installation import Installation
from tailcut.router.fleet.engine_metrics import parse_metrics
from tailcut.workers.process import EngineProcess

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_CPU = "--dtype bfloat16 --enforce-eager --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1"
TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
PARSE = """
import json, os, sys
os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
serve = ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.load(sys.stdin):
    serve.validate(parser.parse_args(words))
"""
isolated.require()


def in_pods(spec, pool):
    """The command and the variables of each pod of one replica. Loopback stands in for their addresses."""
    owner = Owner("ns", "real", "uid")
    build = workersets.build(owner, "real-all", spec, pool, Installation("a", "b", "c"))
    leaders_name, *followers = workersets.followers(owner, build, "0123abcd")
    for template in build.template, *(each.body["spec"]["template"] for each in followers):
        [engine] = template["spec"]["containers"]
        addresses = dict.fromkeys([leaders_name.name, "$(POD_IP)"], "127.0.0.1")
        env = {each["name"]: each["value"] for each in engine["env"] if "value" in each}
        yield [addresses.get(word, word) for word in engine["command"]], env


@contextlib.contextmanager
def as_pods(spec):
    """Starts one replica, and returns when its leader is healthy."""
    with contextlib.ExitStack() as exits:
        started = []
        for command, env in in_pods(spec, spec.pools[0]):
            env = {
                name: value for name, value in env.items() if not value.startswith("/")
            }  # a pod's own folders
            started.append(subprocess.Popen(command, env=os.environ | env, start_new_session=True))
            exits.callback(started[-1].wait)
            exits.callback(os.killpg, started[-1].pid, signal.SIGKILL)

        def is_healthy():
            assert [process.poll() for process in started] == [None] * len(started)
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen("http://127.0.0.1:8000/health") as reply,
            ):
                return reply.status == 200

        until(is_healthy, 280)
        yield openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", max_retries=0)


def small(args="", **engine):
    engine = {"slots": 4, "contextLength": 2048, "args": f"{ON_A_CPU} {args}".split()} | engine
    return parse_spec({"model": MODEL, "engine": engine})


@pytest.mark.timeout(300)
def test_two_stages_on_two_nodes_join_and_turn_healthy():
    """On a CPU they cannot generate."""
    with as_pods(small(nodes=2, pipelineParallel=2)) as api:
        assert api.models.list().data[0].id == MODEL


@pytest.mark.timeout(300)
def test_two_ranks_on_two_nodes_both_generate_and_take_an_adapter(tmp_path):
    with as_pods(with_changes(small("--data-parallel-size 2", nodes=2), {"adapters": []})) as api:
        api.post(
            "/load_lora_adapter", body={"lora_name": "a", "lora_path": lora(tmp_path / "a")}, cast_to=str
        )
        for rank in "01":
            headers = {"x-data-parallel-rank": rank}
            reply = api.completions.create(model="a", prompt="Hi", max_tokens=3, extra_headers=headers)
            assert reply.usage.completion_tokens == 3
        with urllib.request.urlopen("http://127.0.0.1:8000/metrics") as metrics:
            assert not parse_metrics(metrics.read()).kv_is_uneven


def test_a_failed_start_is_reported_by_its_cause():
    spec = small("--kv-cache-memory-bytes 10000000")
    process = EngineProcess(spec, spec.pools[0], "127.0.0.1", {})
    try:
        assert "larger than the available KV cache memory" in until(process.check).splitlines()[0]
    finally:
        process.kill()


def test_vllms_own_parser_takes_every_rendered_argument():
    every_field = with_changes(load_spec(FIXTURES / "service-v1alpha1.yaml"), {"engine": {"type": "vllm"}})
    specs = [every_field, with_changes(every_field, {"engine": {"prefixCaching": True}})]
    specs.append(
        with_changes(load_spec(ROOT / "examples/hand-off-8xh100.yaml"), {"engine": {"hostCache": "1Ti"}})
    )
    specs += [
        spec for spec in map(load_spec, (ROOT / "examples").glob("*.yaml")) if spec.engine.type == "vllm"
    ]
    commands = [command[1:] for spec in specs for pool in spec.pools for command, _ in in_pods(spec, pool)]
    assert any("--headless" in command for command in commands)
    checked = [*commands, [*commands[0], "--no-such-flag"]]
    result = subprocess.run(
        [os.environ["VLLM_PYTHON"], "-c", PARSE], input=json.dumps(checked), text=True, capture_output=True
    )
    assert result.stderr.strip().endswith("unrecognized arguments: --no-such-flag"), result.stderr


def lora(folder):
    """A real adapter, with random weights that are large enough to change an answer."""
    folder.mkdir()
    torch.manual_seed(0)
    names = (f"base_model.model.model.layers.{layer}.self_attn.q_proj" for layer in range(30))
    shapes = {"lora_A": (4, 576), "lora_B": (576, 4)}
    weights = {
        f"{name}.{part}.weight": 0.3 * torch.randn(shape) for name in names for part, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)


def test_a_real_adapter_is_loaded_and_answers_under_its_name_beside_one_that_fails(tmp_path):
    adapters = [{"name": "noisy", "source": lora(tmp_path / "noisy")}, {"name": "gone", "source": "/no/such"}]
    engine = {"type": "vllm", "slots": 4, "contextLength": 2048, "args": ON_A_CPU.split()}
    pools = [{"name": "all", "minReplicas": 1, "maxReplicas": 1}]
    spec = manifest("real", model=MODEL, servedNames=["chat"], adapters=adapters, engine=engine, pools=pools)
    (path := tmp_path / "service.yaml").write_text(json.dumps(spec))
    with serving("up", "-f", path, *ANY_PORTS) as process:
        api = openai.OpenAI(base_url=f"http://127.0.0.1:{process.ports[0]}/v1", api_key="none", max_retries=0)
        asked = chat("Why is the sky blue?", max_tokens=12, temperature=0)
        base, adapted = (api.chat.completions.create(model=name, **asked) for name in ("chat", "noisy"))
        assert (base.model, adapted.model) == ("chat", "noisy")
        assert base.choices[0].message.content != adapted.choices[0].message.content
        assert {chunk.model for chunk in api.chat.completions.create(model="chat", stream=True, **asked)} == {
            "chat"
        }
        with pytest.raises(openai.InternalServerError, match="gone could not be loaded"):
            api.chat.completions.create(model="gone", **asked)


def embedder(folder):
    """A tiny BERT with random weights. vLLM cannot split its prompts over steps."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_our_defaults_start_an_embedding_model_of_8k_beside_the_users_own_flags(tmp_path):
    engine = {"type": "vllm", "args": f"{ON_A_CPU} --served-model-name embed --disable-log-stats".split()}
    pools = [{"name": "all", "minReplicas": 1}]
    spec = manifest("real", model=embedder(tmp_path / "bert"), engine=engine, pools=pools)
    (path := tmp_path / "service.yaml").write_text(json.dumps(spec))
    with serving("up", "-f", path, *ANY_PORTS) as process:
        api = openai.OpenAI(base_url=f"http://127.0.0.1:{process.ports[0]}/v1", api_key="none")
        reply = api.embeddings.create(model="embed", input="A lighthouse.")
        assert (reply.model, len(reply.data[0].embedding)) == ("embed", 64)
        assert api.models.list().data[0].max_model_len == 8192


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    engine = {
        "type": "vllm",
        "slots": 4,
        "contextLength": 2048,
        "batchTokens": 2048,
        "args": f"{ON_A_CPU} {TOOLS}".split(),
    }
    pools = [{"name": "short", "upToTokens": 64}, {"name": "long"}]
    spec = manifest(
        "real", model=MODEL, engine=engine, pools=[p | {"minReplicas": 1, "maxReplicas": 1} for p in pools]
    )
    (path := tmp_path_factory.mktemp("vllm") / "service.yaml").write_text(json.dumps(spec))
    with serving("up", "-f", path, *ANY_PORTS, "--admin-port", 0) as process:
        yield process


def engines(up):
    """By URL."""
    commands = ((child, " ".join(child.cmdline())) for child in psutil.Process(up.pid).children())
    return {
        f"http://127.0.0.1:{found[1]}": child
        for child, words in commands
        if (found := re.search(r"--port (\d+)", words))
    }


@pytest.fixture
def url(up):
    return min(engines(up))


@pytest.fixture
def rpc(up):
    with Client(f"127.0.0.1:{up.ports[1]}") as client:
        yield client


@pytest.fixture
def api(up):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{up.ports[0]}/v1", api_key="none") as client:
        yield client


@pytest.fixture
async def router(up):
    async with aiohttp.ClientSession(f"http://127.0.0.1:{up.ports[0]}") as session:
        while (
            len(
                re.findall(
                    r"tailcut_replicas\S+ 1",
                    await (await session.get(f"http://127.0.0.1:{up.ports[2]}/metrics")).text(),
                )
            )
            < 2
        ):
            await asyncio.sleep(1)
        yield session


async def busy(up):
    found = {}
    for url, process in engines(up).items():
        async with aiohttp.ClientSession(url) as http:
            if await running(http):
                found[url] = process
    return found


def test_chat_and_completions_agree_on_both_apis_with_counts_and_engine_times(api, rpc):
    asked = {"max_tokens": 8, "temperature": 0}
    whole = api.chat.completions.create(model=MODEL, **chat(STORY), **asked)
    pieces = list(rpc.stream(STORY, **asked))
    assert (
        "".join(piece.text for piece in pieces)
        == whole.choices[0].message.content
        == rpc.complete(STORY, **asked).text
    )
    assert (pieces[-1].prompt_tokens, pieces[-1].completion_tokens) == (whole.usage.prompt_tokens, 8)
    assert {"engine_queue", "prefill", "network", "decode"} <= pieces[-1].timings_ms.keys()
    text = api.completions.create(model=MODEL, prompt="Once upon a", **asked).choices[0].text
    assert text == "".join(piece.text for piece in rpc.stream([], extra={"prompt": "Once upon a"}, **asked))


def test_an_over_long_prompt_is_the_clients_error(api, rpc):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        api.chat.completions.create(model=MODEL, **chat("word " * 3000), stream=True)
    with pytest.raises(Error, match="INVALID_ARGUMENT"):
        rpc.complete("word " * 3000)


def test_tool_calls_structured_output_logprobs_and_choices_work_on_both_apis(api, rpc):
    tool = {
        "tools": [{"type": "function", "function": {"name": "paint", "strict": True, "parameters": COLOUR}}]
    }
    tool["tool_choice"] = {"type": "function", "function": {"name": "paint"}}
    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": COLOUR}}}
    asked = {"max_tokens": 60, "temperature": 0}

    def over_http(**fields):
        return api.chat.completions.create(model=MODEL, **chat("Pick a colour."), **(asked | fields)).choices

    calls = [call for piece in rpc.stream("Pick a colour.", extra=tool, **asked) for call in piece.tool_calls]
    texts = [
        over_http(**tool)[0].message.tool_calls[0].function.arguments,
        "".join(call["function"].get("arguments") or "" for call in calls),
        over_http(**schema)[0].message.content,
        rpc.complete("Pick a colour.", extra=schema, **asked).text,
    ]
    assert [list(json.loads(text)) for text in texts] == [["colour"]] * 4
    assert len(over_http(logprobs=True, max_tokens=3)[0].logprobs.content) == 3
    assert len(rpc.complete(STORY, max_tokens=3, extra={"logprobs": True}).logprobs["content"]) == 3
    assert len(over_http(n=2, temperature=1, max_tokens=3)) == 2
    assert {piece.index for piece in rpc.stream(STORY, max_tokens=5, extra={"n": 2}) if piece.text} == {0, 1}


async def test_responses_messages_and_tokenize_go_through(up, router):
    asked = {
        "/v1/responses": {"input": STORY, "max_output_tokens": 5},
        "/v1/messages": chat(STORY, max_tokens=5),
    }
    for path, body in asked.items():
        for stream in (False, True):
            async with router.post(path, json=body | {"model": MODEL, "stream": stream}) as reply:
                assert (reply.status, b"event: error" in await reply.read()) == (200, False)
            last = json.loads(
                (await (await router.get(f"http://127.0.0.1:{up.ports[2]}/requests")).text()).splitlines()[-1]
            )
            assert (last["ending"], last["output_tokens"], last["finish_reason"]) == (
                "completed",
                5,
                "length",
            )
    assert (await (await router.post("/tokenize", json={"prompt": "Hello there"})).json())["count"] == 2


async def test_priority_passes_the_queue_and_cancelling_stops_the_engine(up, router):
    held = [
        await router.post(CHAT, json=chat(STORY, stream=True, min_tokens=1500, max_tokens=1500))
        for _ in range(8)
    ]
    async with AsyncClient(f"127.0.0.1:{up.ports[1]}") as client:
        later, urgent = (
            asyncio.create_task(client.complete(STORY, max_tokens=3, priority=p)) for p in (0, -1)
        )
        await asyncio.sleep(1)
        held.pop().close()
        assert (await asyncio.wait([later, urgent], return_when=asyncio.FIRST_COMPLETED))[0] == {urgent}
        await later
    for reply in held:
        reply.close()
    async with asyncio.timeout(15):
        while await busy(up):
            await asyncio.sleep(0.1)


def started(tmp_path, *flags, **engine):
    pools = [{"name": "all", "minReplicas": 1, "maxReplicas": 1}]
    (tmp_path / "s.yaml").write_text(json.dumps(manifest("one", model=MODEL, engine=engine, pools=pools)))
    return serving("up", "-f", tmp_path / "s.yaml", *ANY_PORTS, *flags)


def test_a_custom_command_serves_embeddings(tmp_path):
    command = (
        "vllm serve {model} --served-model-name {model} --host {host} --port "
        "{port} --runner pooling --convert embed"
    )
    with started(tmp_path, type="custom", command=f"{command} --max-model-len 512 {ON_A_CPU}".split()) as up:
        api = openai.OpenAI(base_url=f"http://127.0.0.1:{up.ports[0]}/v1", api_key="none")
        assert [len(row.embedding) for row in api.embeddings.create(model=MODEL, input=["a", "b"]).data] == [
            576,
            576,
        ]


def test_a_shared_service_keeps_tenants_apart_and_no_answer_is_cut_unseen(tmp_path):
    keys = [{"key": f"secret-of-{name}", "tenant": name} for name in ("web", "jobs")]
    (tmp_path / "keys.yaml").write_text(json.dumps({"keys": keys}))
    engine = {"type": "vllm", "slots": 4, "args": f"{ON_A_CPU} --shutdown-timeout 0".split()}
    pools = [
        {"name": "short", "upToTokens": 64, "engine": {"contextLength": 64}},
        {"name": "long", "engine": {"contextLength": 2048}},
    ]
    pools = [pool | {"minReplicas": 1, "maxReplicas": 1} for pool in pools]
    (tmp_path / "s.yaml").write_text(json.dumps(manifest("shared", model=MODEL, engine=engine, pools=pools)))
    with serving("up", "-f", tmp_path / "s.yaml", *ANY_PORTS, "--api-keys", tmp_path / "keys.yaml") as up:
        url = f"http://127.0.0.1:{up.ports[0]}/v1"
        web, jobs = (openai.OpenAI(base_url=url, api_key=key["key"], max_retries=0) for key in keys)
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{min(engines(up))}/v1", api_key="none").models.list()

        asked = chat("A template with a name in it. " * 60, model=MODEL, max_tokens=1)
        usages = [client.chat.completions.create(**asked).usage for client in (web, jobs, web)]
        assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, False, True]

        uncapped = chat(STORY, model=MODEL, stop=" ", extra_body={"min_tokens": 50})
        reply = web.chat.completions.create(**uncapped, extra_headers={"x-tailcut-expected-tokens": "5"})
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens >= 50) == ("stop", True)

        endless = {"max_output_tokens": 1500, "extra_body": {"ignore_eos": True}}
        events = web.responses.create(model=MODEL, input=STORY, stream=True, **endless)
        next(event for event in events if event.type == "response.output_text.delta")
        for engine_process in engines(up).values():
            engine_process.terminate()
        with pytest.raises(openai.APIError):
            assert "response.completed" not in [event.type for event in events]


@pytest.mark.skipif("GUIDELLM" not in os.environ, reason="set GUIDELLM to its command")
def test_guidellm_runs_against_the_router(up, tmp_path):
    flags = [
        f"--backend=kind=openai_http,target=http://127.0.0.1:{up.ports[0]}",
        "--output=kind=json,path=benchmarks.json",
    ]
    flags += [
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--profile=kind=concurrent,streams=2",
    ]
    flags += ["--constraint=kind=max_requests,count=10", "--disable-progress"]
    subprocess.run([os.environ["GUIDELLM"], "run", *flags], cwd=tmp_path, check=True, stdout=sys.stderr)
    totals = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"][0]["metrics"][
        "request_totals"
    ]
    assert (totals["successful"] >= 9, totals["errored"]) == (True, 0)


async def test_a_response_that_is_drained_ends_as_whole(up, router):
    asked = {"input": STORY, "stream": True, "max_output_tokens": 80, "ignore_eos": True}
    async with router.post("/v1/responses", json=asked) as reply:
        for _ in range(30):
            await reply.content.readline()
        [(ended, engine)] = (await busy(up)).items()
        engine.terminate()
        rest = await reply.content.read()
    assert b"response.failed" not in rest
    assert b"response.completed" in rest or b"response.incomplete" in rest
    await until_gone(up, router, ended)


async def until_gone(up, router, url):
    """Until the router has seen it gone, so that the next test waits for its successor."""
    while f'"{url}"' in await (await router.get(f"http://127.0.0.1:{up.ports[2]}/stats")).text():
        await asyncio.sleep(0.2)


@pytest.mark.parametrize(("end", "attempts"), [("SIGTERM", 1), ("SIGKILL", 2), ("its core is killed", 2)])
async def test_an_answer_outlives_its_engine(up, router, end, attempts):
    asked = chat(STORY, stream=True, temperature=0, min_tokens=120, max_tokens=120)
    async with router.post(CHAT, json=asked | {"stream_options": {"include_usage": True}}) as reply:
        body = b"".join([await reply.content.readline() for _ in range(80)])
        [(ended, engine)] = (await busy(up)).items()
        if end == "SIGTERM":
            engine.terminate()
        else:
            for process in [engine] * (end == "SIGKILL") + engine.children(recursive=True):
                process.kill()
        chunks = chunks_of(body + await reply.content.read())
    print(text_of(chunks))
    assert (len({chunk["id"] for chunk in chunks}), chunks[-1]["usage"]["completion_tokens"]) == (1, 120)
    assert (chunks[-2]["choices"][0]["finish_reason"], text_of(chunks).count(text_of(chunks)[:60])) == (
        "length",
        1,
    )
    last = (await (await router.get(f"http://127.0.0.1:{up.ports[2]}/requests")).text()).splitlines()[-1]
    assert json.loads(last)["attempts"] == attempts
    await until_gone(up, router, ended)
