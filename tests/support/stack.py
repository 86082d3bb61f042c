"""Workers and routers in the test's own event loop, on loopback, with real clients."""

import asyncio
import contextlib
import json
from collections import Counter
from dataclasses import dataclass

import aiohttp
import grpc
from scripted import Scripted

from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.lineup import Lineup, RevisionRoute
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.fleet.workers import Address
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.wiring import router as wiring
from tailcut.router.wiring.serving import Ports, serving
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc
from tailcut.workers import server
from tailcut.workers.sim.connector import Connector
from tailcut.workers.sim.engine import SimEngine
from tailcut.workers.sim.lengths import Lengths
from tailcut.workers.sim.link import Link
from tailcut.workers.sim.profile import profile_of

SHORT = "Answer yes or no: is the sky blue?"
LONG = "Write a detailed essay of 2000 words on the history of lighthouses."
ENDLESS = "Write a detailed essay of 90000 tokens on the history of lighthouses."
CHAT = "/v1/chat/completions"


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def message(text, **fields):
    return pb.GenerateRequest(messages=[pb.Message(role="user", content=text)], **fields)


def config_of(slots=2, **spec):
    return RouterConfig.of(parse_spec({"model": "m", "engine": {"slots": slots}, **spec}))


def chunks_of(body):
    events = [line[6:] for line in body.decode().split("\n") if line.startswith("data: ")]
    return [json.loads(event) for event in events if event != "[DONE]"]


def text_of(chunks):
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


def is_whole(text, tokens):
    """Whether `text` is a simulated answer of that many tokens, with none missing or repeated."""
    first, *words = text.split(" ")
    tag = words[0].split(".")[0] if words else ""
    return first == "[simulated]" and words == [f"{tag}.{n}" for n in range(1, tokens)]


def ticket_of(arrival=0, home="short", predicted=5, prompt_tokens=10, **facts):
    facts = {"weights": "m", "p90": predicted} | facts
    return Ticket(arrival=arrival, home=home, predicted=predicted, prompt_tokens=prompt_tokens, **facts)


def bearer(name):
    return {"authorization": f"Bearer secret-of-{name}"}


async def until(holds, timeout_s=20):
    async with asyncio.timeout(timeout_s):
        while not holds():
            await asyncio.sleep(0.005)


@dataclass
class Sim:
    url: str
    engine: SimEngine
    task: asyncio.Task

    async def kill(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def load(self, adapter, action="load"):
        async with aiohttp.ClientSession() as http:
            body = {"lora_name": adapter, "lora_path": f"team/{adapter}"}
            (await http.post(f"{self.url}/v1/{action}_lora_adapter", json=body)).raise_for_status()

    @property
    def generated(self):
        steps = self.engine._steps
        return sum(map(steps.generated, steps.decoding))

    @property
    def running(self):
        return self.engine.load().running


@dataclass
class Router:
    whole: wiring.Router
    ports: Ports
    http: aiohttp.ClientSession
    channel: grpc.aio.Channel
    task: asyncio.Task

    @property
    def parts(self):
        return self.whole.parts[0]

    @property
    def endings(self):
        """By home pool and ending."""
        self.whole.recorder.metrics.catch_up()
        every = self.whole.recorder.metrics.endings.elements()
        return Counter((home, ending) for _, _, home, ending in every)

    @property
    def models(self):
        return self.whole.directory.cards(self.whole.access.authenticate({}))

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports.http}"

    @property
    def grpc(self):
        return pb_grpc.InferenceStub(self.channel)

    @property
    def waiting(self):
        return sum(sum(pool.waiting_ages.values()) for pool in self.parts.overview.stats().pools.values())

    @property
    def idle(self):
        """Whether every count is back at zero."""
        scheduler, pools = self.parts.scheduler, self.parts.overview.stats().pools.values()
        charges = [(r.in_flight, r.kv_charged, len(r.meter.prefills)) for r in scheduler.replicas.values()]
        busy = scheduler.running or scheduler.queue or self.waiting or any(pool.running for pool in pools)
        return not busy and set(charges) <= {(0, 0, 0)}

    async def post(self, body, path=CHAT, **options):
        """The reply, and its whole body."""
        given = {"data": body} if isinstance(body, bytes) else {"json": body}
        async with self.http.post(path, **given, **options) as reply:
            return reply, await reply.read()

    async def hold(self, text=ENDLESS, **options):
        """A stream that has begun, and keeps its slot until it is closed."""
        return await self.http.post(CHAT, json=chat(text, stream=True), **options)

    async def admin(self, path):
        async with self.http.get(f"http://127.0.0.1:{self.ports.admin}{path}") as reply:
            return await reply.text()


class Stack:
    def __init__(self, exits):
        self.exits = exits

    async def sim(
        self,
        slots=2,
        speed=1000,
        context=None,
        model="m",
        faults=None,
        batch_tokens=None,
        hands_off=False,
        host_cache=None,
        **sim,
    ):
        settings = {"type": "sim", "batchTokens": batch_tokens, "hostCache": host_cache}
        settings["sim"] = {"tokensPerSecond": speed, **sim}
        timing = profile_of(parse_spec({"model": "m", "engine": settings}).engine)
        engine = SimEngine(
            timing, slots, Lengths(), context, faults, Connector(Link(timing)) if hands_off else None
        )
        port, task = await self.exits.enter_async_context(
            _apart(server.serving(engine, model, "127.0.0.1", 0, 0))
        )
        return Sim(f"http://127.0.0.1:{port}", engine, task)

    async def scripted(self, script=None):
        return await self.exits.enter_async_context(Scripted(script).serving())

    async def router(self, workers, config=None, *, files=None, peer=None, **spec):
        """`workers` maps each pool to one worker, or to a list of them."""
        files = {name: [path] if name == "keys" else path for name, path in (files or {}).items()}
        config, files = config or config_of(**spec), wiring.Files(**files)
        whole = wiring.Router(config.routing, files)
        whole.publish([whole.host(Lineup(revisions=[RevisionRoute.unnamed(config)]), files.belongings)])
        whole.parts[0].workers.update(
            Address(worker.url, pool)
            for pool, members in workers.items()
            for worker in (members if isinstance(members, list) else [members])
        )
        return await self.serve(whole, peer)

    async def serve(self, whole, peer=None):
        running = serving(whole, Ports("127.0.0.1", 0, 0, 0, peer))
        ports, task = await self.exits.enter_async_context(_apart(running))
        http = aiohttp.ClientSession(
            f"http://127.0.0.1:{ports.http}", connector=aiohttp.TCPConnector(limit=0)
        )
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{ports.grpc}", [("grpc.enable_http_proxy", 0)])
        for client in (http, channel):
            await self.exits.enter_async_context(client)
        return Router(whole, ports, http, channel, task)

    async def three_pools(self, slots=2, speed=1000, **spec):
        workers = {pool: await self.sim(slots, speed) for pool in ("short", "medium", "long")}
        return await self.router(workers, slots=slots, **spec)


@contextlib.asynccontextmanager
async def _apart(running):
    """A server in a task of its own. Cancelling that task kills it, with no drain."""
    bound = asyncio.get_running_loop().create_future()

    async def serve():
        async with running as ports:
            bound.set_result(ports)
            await asyncio.Future()

    task = asyncio.create_task(serve())
    await asyncio.wait([bound, task], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield task.result() if task.done() else (bound.result(), task)
    finally:
        task.cancel()
        await asyncio.wait([task])
