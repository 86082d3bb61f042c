"""The OpenAI Agents SDK, through `tailcut route`, to real vLLM with two data-parallel ranks.

It needs the `vllm` command.
"""

import asyncio
import contextlib
import itertools
import re
import subprocess
import urllib.request
from typing import Literal

import agents as sdk
import isolated
import openai
import pytest
from cluster import until
from commands import ANY_PORTS, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = "http://127.0.0.1:8123"
FLAGS = f"""--served-model-name {MODEL} --host 127.0.0.1 --port 8123 --max-model-len 4096 --max-num-seqs 4
--dtype bfloat16 --enforce-eager --kv-cache-memory-bytes 536870912 --gpu-memory-utilization 0.1
--enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser hermes
--enable-per-request-metrics --data-parallel-size 2 --api-server-count 1"""
INSTRUCTIONS = "You paint fences, and you are careful about it. " * 12
TURNS = 3
PATIENT = "--stall-timeout", "120s"
"""On a CPU, the first tool call makes the engine compile a kernel, which takes over 20 s."""
isolated.require()
sdk.set_tracing_disabled(True)


def answers_by_rank():
    with urllib.request.urlopen(f"{ENGINE}/metrics") as reply:
        found = re.findall(r'\nvllm:request_success_total{engine="(\d)"\S* (\S+)', reply.read().decode())
    return [sum(float(count) for each, count in found if each == rank) for rank in "01"]


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen(["vllm", "serve", MODEL, *FLAGS.split()]) as engine:

        def is_healthy():
            assert engine.poll() is None
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{ENGINE}/health"):
                return True

        try:
            until(is_healthy, 280)
            with serving("route", "--worker", f"all={ENGINE}", "--slots", 8, *PATIENT, *ANY_PORTS) as router:
                yield f"http://127.0.0.1:{router.ports[0]}/v1"
        finally:
            engine.terminate()


async def converse(model, name, first_turns, one_at_a_time):
    """Returns the tool's calls, and the usage of each request. A model this small must be told to call it."""
    painted, history, usages = [], [], []

    @sdk.function_tool
    def paint(colour: Literal["red", "blue"]) -> str:
        painted.append(colour)
        return f"{name} has painted one more board {colour}. " * 8

    settings = sdk.ModelSettings(tool_choice="paint", max_tokens=60, temperature=0)
    agent = sdk.Agent(
        name,
        instructions=INSTRUCTIONS,
        model=model,
        tools=[paint],
        model_settings=settings,
        tool_use_behavior="stop_on_first_tool",
    )
    for turn in range(TURNS):
        asked = {"role": "user", "content": f"I am {name}. Paint board {turn}. " * (5 if turn else 30)}
        # First turns come together, and so spread. Later ones meet idle ranks, and have no reason to move.
        async with one_at_a_time if turn else contextlib.nullcontext():
            result = await sdk.Runner.run(agent, [*history, asked])
        if not turn:
            await first_turns.wait()
        history = result.to_input_list()
        usages += [response.usage for response in result.raw_responses]
    return painted, usages


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", [sdk.OpenAIChatCompletionsModel, sdk.OpenAIResponsesModel])
async def test_agents_use_their_tools_and_each_turn_finds_its_history_on_its_own_rank(url, kind):
    """vLLM picks the rank of a Responses request itself, so there only the tools are checked."""
    before, barrier, lock = answers_by_rank(), asyncio.Barrier(2), asyncio.Lock()
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        names = [f"{kind.__name__} {number}" for number in range(2)]
        conversations = await asyncio.gather(
            *(converse(kind(MODEL, client), name, barrier, lock) for name in names)
        )
    for painted, usages in conversations:
        assert (len(painted), len(usages)) == (TURNS, TURNS)
        for earlier, later in itertools.pairwise(usages) if kind is sdk.OpenAIChatCompletionsModel else ():
            assert later.input_tokens_details.cached_tokens > earlier.input_tokens - 128 - 8  # whole blocks
    assert all(now > then for then, now in zip(before, answers_by_rank(), strict=True))
