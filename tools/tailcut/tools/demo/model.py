"""A real small model in three pools, with more long answers than they have slots, and questions that pass."""

import asyncio
import functools
import time

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tailcut.core.files.spec import Manifest, parse_spec
from tailcut.core.stats import in_words
from tailcut.router.wiring.router import Files
from tailcut.router.wiring.serving import Ports
from tailcut.tools.ask import ask
from tailcut.tools.up import DEFAULT_MODEL, running
from tailcut.v1 import inference_pb2 as pb

_SLOTS = 2
_POOLS = {"short": 16, "medium": 32, "long": None}
_ESSAY_TOKENS = 48
_TOPICS = "lighthouses bridges clocks maps bicycles tea railways paper glass".split()
_COUNTRIES = ("France", "Japan", "Egypt")
_QUESTION_TOKENS = 8


def _service() -> Manifest:
    pools = [
        {"name": name, "upToTokens": most, "minReplicas": 1, "maxReplicas": 1}
        for name, most in _POOLS.items()
    ]
    spec = {"model": DEFAULT_MODEL, "engine": {"type": "torch", "slots": _SLOTS}, "pools": pools}
    return Manifest({"demo": parse_spec(spec)}, None)


async def real_model() -> None:
    console = Console()
    console.print(
        f"2. A real model on this machine: {len(_TOPICS)} essays for {_SLOTS * len(_POOLS)} slots, "
        "and questions before and after them."
    )
    table = Table("in order of finishing", "sent at", "waited", "done at", "tokens", "answer", box=None)
    async with running(_service(), Ports("127.0.0.1", 0, 0), Files(), console) as ports:
        began_at = time.monotonic()

        async def send(after_s: float, label: str, prompt: str, tokens: int) -> None:
            await asyncio.sleep(after_s)
            sent_s, message = time.monotonic() - began_at, pb.Message(role="user", content=prompt)
            request = pb.GenerateRequest(messages=[message], max_tokens=tokens, temperature=0)
            advance = functools.partial(bar.advance, task := bar.add_task(label, total=tokens))
            reply = await ask(f"127.0.0.1:{ports.grpc}", request, lambda _: advance())
            bar.update(task, completed=tokens)
            times = map(in_words, (sent_s, reply.timings.queue_ms / 1000, time.monotonic() - began_at))
            said = Text(" ".join(reply.text.split())[:24], no_wrap=True)
            table.add_row(label, *times, str(reply.usage.completion_tokens), said)

        with Progress(console=console, transient=True) as bar:
            questions = [f"What is the capital of {each}? Answer in one word." for each in _COUNTRIES]
            essays = {each: f"Write a detailed essay of 2000 words on {each}." for each in _TOPICS}
            await asyncio.gather(
                send(0, "QUESTION", questions[0], _QUESTION_TOKENS),
                *(send(0.1, f"essay on {topic}", essay, _ESSAY_TOKENS) for topic, essay in essays.items()),
                *(send(0.3, "QUESTION", question, _QUESTION_TOKENS) for question in questions[1:]),
            )
    console.print(
        "", table, "\nTwo questions were sent after every essay, and went ahead of those that waited."
    )
