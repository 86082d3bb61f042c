"""`make demo`: three pools of a real small model, and prompts of different kinds sent over gRPC."""

import asyncio
import functools

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from tailcut.router.wiring.router import Files
from tailcut.router.wiring.serving import Ports
from tailcut.tools.ask import ask, stages
from tailcut.tools.up import running
from tailcut.v1 import inference_pb2 as pb

MAX_TOKENS = 600
PROMPTS = {
    "question": "What is the capital of France? Answer in one word.",
    "sentiment": 'Is this review positive or negative? "The food was cold and the waiter was rude."',
    "code": "Write a Python function that checks whether a string is a palindrome.",
    "email": "Write a short email to my team announcing that the office is closed on Friday.",
    "essay": "Write a detailed essay of 2000 words on the history of lighthouses.",
}


async def demo() -> None:
    console = Console()
    async with running(None, Ports("127.0.0.1", 0, 0), Files(), console) as ports:
        console.print(
            f"Sending {len(PROMPTS)} prompts over gRPC. On a CPU the longest answer takes a minute or so."
        )
        columns = SpinnerColumn(), TextColumn("{task.description}: {task.completed} chunks")
        with Progress(*columns, console=console, transient=True) as progress:

            async def one(kind: str, prompt: str) -> pb.GenerateReply:
                advance = functools.partial(progress.advance, progress.add_task(kind, total=None))
                message = pb.Message(role="user", content=prompt)
                request = pb.GenerateRequest(messages=[message], max_tokens=MAX_TOKENS, temperature=0)
                reply = await ask(f"127.0.0.1:{ports.grpc}", request, lambda _: advance())
                line = Text.assemble((prompt, "bold"), "\n  ", " ".join(reply.text.split()))
                line.truncate(len(prompt) + console.width - 1, overflow="ellipsis")
                console.print(line)
                return reply

            replies = await asyncio.gather(*(one(*item) for item in PROMPTS.items()))
    table = Table("prompt", "pool", "predicted", "true", *stages(pb.Timings()), box=None)
    table.caption = f"Lengths in tokens, at most {MAX_TOKENS}. Stages in milliseconds."
    for column in table.columns[2:]:
        column.justify = "right"
    for kind, reply in zip(PROMPTS, replies, strict=True):
        times = (f"{ms:.1f}" if ms < 100 else f"{ms:.0f}" for ms in stages(reply.timings).values())
        table.add_row(
            kind, reply.pool, str(reply.predicted_tokens), str(reply.usage.completion_tokens), *times
        )
    console.print("", table)
