"""Events that make what a router has learned untrue, for the `misled` benchmark.

Each is a coroutine that starts traffic, lets the router learn from it, and returns when the event is over.
"""

import asyncio
import dataclasses
import itertools
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from benchmarks.support.standin import StandIn
from tailcut.core.http.client import Origin

_LEARNING_S = 20


@dataclass
class Traffic:
    """What clients ask for."""

    prompt_tokens: int = 300
    output_tokens: int = 100
    streamed: bool = True
    headers: bytes = b""
    spread: float = 0.5
    """Each size varies by up to this share, either way."""


@dataclass
class Scene:
    """A router in front of its engines, and what has become of the requests that it was sent."""

    router: Origin
    engines: list[StandIn]
    tasks: asyncio.TaskGroup
    answered_at: list[float] = field(default_factory=list)
    refused: int = 0
    is_over: bool = False
    _draws: random.Random = field(default_factory=lambda: random.Random(0))
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def prompt(self, prompt_tokens: int, output_tokens: int) -> str:
        return f"{output_tokens} {next(self._numbers)} ".ljust(4 * prompt_tokens, "x")

    async def ask(self, traffic: Traffic) -> None:
        sizes = traffic.prompt_tokens, traffic.output_tokens
        factors = 1 - traffic.spread, 1 + traffic.spread
        prompt = self.prompt(*(round(size * self._draws.uniform(*factors)) for size in sizes))
        if await post(self.router, prompt, traffic):
            self.answered_at.append(time.monotonic())
        else:
            self.refused += 1
            await asyncio.sleep(1)

    def clients(self, count: int, traffic: Traffic) -> Traffic:
        """Starts clients that each ask again as soon as they have an answer."""

        async def keep_asking(after_s: float) -> None:
            await asyncio.sleep(after_s)
            while not self.is_over:
                await self.ask(traffic)

        for number in range(count):
            self.tasks.create_task(keep_asking(2 * number / count))
        return traffic

    def arrivals(self, a_second: float, traffic: Traffic) -> None:
        """Starts requests at a steady rate, however many are still unanswered."""

        async def keep_arriving() -> None:
            while not self.is_over:
                self.tasks.create_task(self.ask(traffic))
                await asyncio.sleep(1 / a_second)

        self.tasks.create_task(keep_arriving())

    def change_engines(self, **fields: object) -> None:
        for engine, (name, value) in itertools.product(self.engines, fields.items()):
            setattr(engine, name, value)


async def post(origin: Origin, prompt: str | list[str], traffic: Traffic) -> bool:
    """Returns whether the whole answer came."""
    body = msgspec.json.encode({"prompt": prompt, "stream": traffic.streamed})
    reply = await origin.fetch(b"/v1/completions", [body], 600, traffic.headers)
    return reply.status == 200 and b'"error"' not in reply.body


async def _tokens_come_50_at_a_time(scene: Scene) -> None:
    scene.clients(48, Traffic())
    await asyncio.sleep(_LEARNING_S)
    scene.change_engines(tokens_at_once=50, holds_first_chunk=True)


async def _tokens_come_50_at_a_time_from_the_start(scene: Scene) -> None:
    scene.change_engines(tokens_at_once=50, holds_first_chunk=True)
    scene.clients(48, Traffic())


async def _requests_are_delayed(scene: Scene) -> None:
    scene.clients(48, Traffic())
    await asyncio.sleep(_LEARNING_S)
    scene.change_engines(delay_s=1.0)


async def _faster_and_longer(scene: Scene) -> None:
    traffic = scene.clients(48, Traffic(1500, 40, streamed=False))
    await asyncio.sleep(2 * _LEARNING_S)
    scene.change_engines(speed=3.0)
    traffic.output_tokens *= 4


async def _prompts_grow(scene: Scene) -> None:
    traffic = scene.clients(24, Traffic(100, 100))
    await asyncio.sleep(_LEARNING_S)
    scene.change_engines(speed=3.0)
    traffic.prompt_tokens = 6000


async def _a_direct_caller_fills_the_kv(scene: Scene) -> None:
    scene.change_engines(kv_tokens=12_000)
    traffic = scene.clients(2, Traffic(1500, 30, spread=0))
    await asyncio.sleep(_LEARNING_S)
    await post(Origin(scene.engines[0].url), scene.prompt(8000, 250), Traffic())
    scene.clients(4, traffic)


async def _a_direct_caller_floods(scene: Scene) -> None:
    scene.clients(32, Traffic())
    await asyncio.sleep(_LEARNING_S)
    await post(Origin(scene.engines[0].url), [scene.prompt(100, 50) for _ in range(600)], Traffic())


def _one_worker_pauses(*, streamed: bool) -> Callable[[Scene], Awaitable[None]]:
    async def event(scene: Scene) -> None:
        traffic = Traffic(1000, 120, streamed)
        scene.arrivals(4, traffic)
        await asyncio.sleep(_LEARNING_S)
        scene.engines[0].paused_until = time.monotonic() + 18
        await asyncio.sleep(19)
        hurried = dataclasses.replace(traffic, headers=b"x-tailcut-timeout: 20\r\n")
        for _ in range(80):
            scene.tasks.create_task(scene.ask(hurried))

    return event


async def _one_worker_is_slow_for_a_while(scene: Scene) -> None:
    scene.clients(40, Traffic(1500, 60))
    await asyncio.sleep(_LEARNING_S)
    scene.engines[0].speed = 0.1
    await asyncio.sleep(40)
    scene.engines[0].speed = 1.0


def _most_prompts_end_at_once(*, streamed: bool) -> Callable[[Scene], Awaitable[None]]:
    async def event(scene: Scene) -> None:
        scene.clients(12, Traffic(headers=b"x-tailcut-tenant: other\r\n"))
        await asyncio.sleep(_LEARNING_S)
        prompts = [scene.prompt(10, 1 if number else 2000) for number in range(256)]
        scene.tasks.create_task(post(scene.router, prompts, Traffic(streamed=streamed)))

    return event


async def _answers_become_short(scene: Scene) -> None:
    traffic = scene.clients(8, Traffic(output_tokens=400))
    await asyncio.sleep(4 * _LEARNING_S)
    traffic.output_tokens = 20
    await asyncio.sleep(10)
    scene.clients(90, dataclasses.replace(traffic, headers=b"x-tailcut-timeout: 15\r\n"))


async def _hints_are_wild(scene: Scene) -> None:
    scene.change_engines(kv_tokens=40_000)
    traffic = scene.clients(24, Traffic())
    await asyncio.sleep(_LEARNING_S)
    traffic.headers = b"x-tailcut-expected-tokens: 30000\r\n"


@dataclass(frozen=True)
class Event:
    """What happens, and the fleet that it happens to."""

    happen: Callable[[Scene], Awaitable[None]]
    pools: tuple[str, ...] = ("long",)
    """The pool of each worker."""
    slots: int = 256


_TWO = "long", "long"
EVENTS = {
    "tokens come 50 at a time": Event(_tokens_come_50_at_a_time),
    "the same, from the start": Event(_tokens_come_50_at_a_time_from_the_start),
    "requests take 1 s to reach the engine": Event(_requests_are_delayed),
    "unstreamed; GPUs 3 times as fast, answers longer": Event(_faster_and_longer),
    "GPUs 3 times as fast, prompts 60 times as long": Event(_prompts_grow),
    "a direct caller fills the KV": Event(_a_direct_caller_fills_the_kv),
    "a direct caller floods the engine's queue": Event(_a_direct_caller_floods),
    "one of two pauses for 18 s; then 80 with a deadline": Event(_one_worker_pauses(streamed=True), _TWO),
    "the same, unstreamed": Event(_one_worker_pauses(streamed=False), _TWO),
    "one of two is 10 times slower for 40 s": Event(_one_worker_is_slow_for_a_while, _TWO),
    "the same, each in a pool of its own": Event(_one_worker_is_slow_for_a_while, ("medium", "long")),
    "255 of a request's 256 prompts end at once": Event(_most_prompts_end_at_once(streamed=True)),
    "the same, as one unstreamed reply": Event(_most_prompts_end_at_once(streamed=False)),
    "answers become 20 times shorter; 8 slots, deadlines": Event(_answers_become_short, slots=8),
    "clients hint at 300 times the true length": Event(_hints_are_wild),
}
