"""The same calls to real vLLM, directly and through Tailcut, agree in all but ids and times.

It needs the `vllm` command.
"""

import contextlib
import itertools
import subprocess
import time
import urllib.request

import anthropic
import isolated
import openai
import pytest
from commands import ANY_PORTS, serving
from langchain_openai import ChatOpenAI
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = "http://127.0.0.1:8123"
FLAGS = f"""--served-model-name {MODEL} --host 127.0.0.1 --port 8123 --max-model-len 512 --max-num-seqs 4
--dtype bfloat16 --enforce-eager --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1
--no-enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes"""
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
GREEDY = {"model": MODEL, "temperature": 0}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
IDS_AND_TIMES = {"id", "item_id", "created", "created_at", "completed_at", "metrics", "permission"}
isolated.require()


@pytest.fixture(scope="module")
def urls():
    with subprocess.Popen(["vllm", "serve", MODEL, *FLAGS.split()]) as engine:
        try:
            while True:
                assert engine.poll() is None
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{ENGINE}/health"):
                    break
                time.sleep(1)
            with serving("route", "--worker", f"all={ENGINE}", "--slots", 4, *ANY_PORTS) as router:
                yield ENGINE, f"http://127.0.0.1:{router.ports[0]}"
        finally:
            engine.terminate()


def plain(value):
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_unset=True, warnings=False)
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items() if name not in IDS_AND_TIMES}
    if isinstance(value, str | int | float | None):
        return value
    return [plain(each) for each in value]


def merged(chunks):
    """An engine that is ahead of its server puts several tokens in a chunk, so their number may differ."""
    chunks = plain(chunks)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
    shapes = {(tuple(sorted(chunk)), bool(chunk["choices"])) for chunk in chunks}
    return text, shapes, sorted(chunks[0]), [c["finish_reason"] for c in choices][-1], chunks[-1].get("usage")


def agree(urls, call):
    direct, routed = (plain(call(url)) for url in urls)
    assert direct
    assert routed == direct


def of_openai(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def of_anthropic(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)


FIELDS = [{}, {"stop": ["the", "light"]}, {"tools": [TOOL]}]
USAGE = [{}, {"include_usage": True}, {"include_usage": True, "continuous_usage_stats": True}]


@pytest.mark.parametrize("fields", FIELDS, ids=["plain", "stop", "tools"])
def test_chat(urls, fields):
    asked = GREEDY | {"messages": QUESTION, "max_tokens": 12} | fields
    agree(urls, lambda url: of_openai(url).chat.completions.create(**asked))


@pytest.mark.parametrize("fields", FIELDS, ids=["plain", "stop", "tools"])
@pytest.mark.parametrize("usage", USAGE, ids=["no usage", "last usage", "running usage"])
def test_streamed_chat(urls, fields, usage):
    asked = GREEDY | {"messages": QUESTION, "max_tokens": 12, "stream": True} | fields
    asked |= {"stream_options": usage} if usage else {}
    direct, routed = (merged(of_openai(url).chat.completions.create(**asked)) for url in urls)
    assert routed == direct


@pytest.mark.parametrize("usage", USAGE, ids=["no usage", "last usage", "running usage"])
def test_streamed_completions(urls, usage):
    asked = GREEDY | {"prompt": "The sky is", "max_tokens": 8, "stream": True}
    asked |= {"stream_options": usage} if usage else {}
    direct, routed = (merged(of_openai(url).completions.create(**asked)) for url in urls)
    assert routed == direct


@pytest.mark.parametrize("stream", [False, True])
def test_responses(urls, stream):
    asked = GREEDY | {"input": QUESTION, "max_output_tokens": 16, "stream": stream}

    def call(url):
        reply = of_openai(url).responses.create(**asked)
        if not stream:
            return reply
        events = list(reply)
        return [*dict.fromkeys(event.type for event in events), events[-1].response]

    agree(urls, call)


def test_messages_and_their_token_count(urls):
    asked = {"model": MODEL, "messages": QUESTION}
    capped = asked | {"max_tokens": 8, "extra_body": {"temperature": 0}}

    def streamed(url):
        with of_anthropic(url).messages.stream(**capped) as stream:
            return stream.get_final_message()

    agree(urls, lambda url: of_anthropic(url).messages.create(**capped))
    agree(urls, streamed)
    agree(urls, lambda url: of_anthropic(url).messages.count_tokens(**asked))


@pytest.mark.parametrize("stream_usage", [False, True])
def test_langchain_adds_up_the_same_chunks(urls, stream_usage):
    def call(url):
        model = ChatOpenAI(
            base_url=f"{url}/v1", api_key="none", max_tokens=12, stream_usage=stream_usage, **GREEDY
        )
        first, *rest = model.stream(QUESTION)
        whole = sum(rest, first)
        return whole.content, whole.usage_metadata, whole.response_metadata

    agree(urls, call)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "Hello there"}),
        ("/detokenize", {"tokens": [19556, 665]}),
        ("/invocations", GREEDY | {"messages": QUESTION, "max_tokens": 4}),
        ("/v1/chat/completions/batch", GREEDY | {"messages": [QUESTION], "max_tokens": 4}),
        ("/version", None),
        ("/v1/models", None),
    ],
    ids=str,
)
def test_other_routes(urls, path, body):
    def call(url):
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        return client.post(path, body=body, cast_to=object) if body else client.get(path, cast_to=object)

    agree(urls, call)


@pytest.mark.parametrize("stream", [False, True])
def test_errors(urls, stream):
    too_long = [{"role": "user", "content": "word " * 600}]

    def call(url):
        with pytest.raises(openai.BadRequestError) as of_chat:
            of_openai(url).chat.completions.create(model=MODEL, messages=too_long, stream=stream)
        with pytest.raises(anthropic.BadRequestError) as of_messages:
            of_anthropic(url).messages.create(model=MODEL, messages=too_long, max_tokens=5, stream=stream)
        return of_chat.value.body, of_messages.value.body

    agree(urls, call)


KEYS = """
keys:
  - {key: secret-of-web, tenant: web}
  - {key: secret-of-trial, tenant: trial, requestsPerMinute: 20, tokensPerMinute: 1000}
"""


@pytest.fixture
def keyed(urls, tmp_path):
    """The URLs of a router's API and of its admin port."""
    (tmp_path / "keys.yaml").write_text(KEYS)
    flags = "--api-keys", tmp_path / "keys.yaml", "--admin-port", 8124, *ANY_PORTS
    with serving("route", "--worker", ENGINE, "--slots", 4, *flags) as router:
        yield f"http://127.0.0.1:{router.ports[0]}", "http://127.0.0.1:8124"


def counted(url, name, **labels):
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_tenant_is_counted_for_what_the_engine_counts_on_every_api(keyed):
    url, admin = keyed
    names = {"prompt": "vllm:prompt_tokens_total", "output": "vllm:generation_tokens_total"}
    before = {kind: counted(ENGINE, name) for kind, name in names.items()}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret-of-web")
    claude = anthropic.Anthropic(base_url=url, api_key="secret-of-web")
    list(client.chat.completions.create(messages=QUESTION, max_tokens=9, stream=True, **GREEDY))
    client.completions.create(prompt="One, two,", max_tokens=9, n=2, model=MODEL)
    list(client.responses.create(input="Why?", max_output_tokens=16, stream=True, **GREEDY))
    list(claude.messages.create(model=MODEL, messages=QUESTION, max_tokens=9, stream=True))
    with client.responses.create(input="Write a long story.", stream=True, **GREEDY) as cut:
        list(itertools.islice(cut, 60))
    time.sleep(3)
    for kind, name in names.items():
        ours = counted(admin, "tailcut_tenant_tokens_total", kind=kind)
        # The engine takes a step or two to stop, and counts a prompt again for a second choice.
        assert ours == pytest.approx(counted(ENGINE, name) - before[kind], abs=3 if kind == "output" else 25)


@pytest.mark.parametrize("library", [openai, anthropic], ids=lambda library: library.__name__)
def test_a_client_that_is_over_its_limit_is_let_in_after_one_retry(keyed, library):
    url, _ = keyed
    if library is openai:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret-of-trial", max_retries=1)
        create = client.chat.completions.with_raw_response.create
    else:
        client = anthropic.Anthropic(base_url=url, api_key="secret-of-trial", max_retries=1)
        create = client.messages.with_raw_response.create
    replies = []
    while not (replies and replies[-1].retries_taken):
        replies.append(create(model=MODEL, messages=QUESTION, max_tokens=1))
    assert [replies[0].headers[f"x-ratelimit-{name}"] for name in ("remaining-requests", "limit-tokens")] == [
        "19",
        "1000",
    ]
    with pytest.raises(library.PermissionDeniedError, match="no wait would"):
        create(model=MODEL, messages=[{"role": "user", "content": "word " * 2000}], max_tokens=1)
