"""Requests over both APIs and two routers, while workers are killed, frozen and added, routers get SIGTERM,
and clients cancel or stall. Every answer is checked token by token. The exit status says whether all held."""

import asyncio
import contextlib
import json
import random
import signal
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import grpc
import psutil
import typer

from benchmarks import processes
from tailcut.core import lifetime
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc

POOLS = ["short", "short", "medium", "medium", "long", "long"]
SLOTS, CLIENTS = 8, 56
MOST_GROWTH = 1.15


class CutError(Exception):
    """An answer that ended in an explicit error."""


@dataclass
class Member:
    """A process that is started again on the same ports."""

    command: list[object]
    port: int
    grpc: int = 0
    admin: int = 0
    routed: bool = False
    """Whether a load balancer would send to it."""
    exits: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def start(self) -> None:
        self.exits.close()
        self.server = self.exits.enter_context(
            processes.started(*processes.TAILCUT, *self.command, port=self.port)
        )
        await asyncio.to_thread(self.server.wait)
        self.routed = True


def _members() -> tuple[list[Member], list[Member]]:
    ports = iter(processes.free_port, 0)
    engine = ["worker", "sim", "simulated", "--max-num-seqs", SLOTS, "--tokens-per-second", 200]
    workers = [Member([*engine, "--port", (port := next(ports))], port) for _ in POOLS]
    flags = [f"--worker={pool}=127.0.0.1:{worker.port}" for pool, worker in zip(POOLS, workers, strict=True)]
    flags += [f"--slots={SLOTS}", "--stall-timeout=3s", "--client-timeout=1s"]
    peers, routers = [next(ports), next(ports)], []
    for own, other in (peers, peers[::-1]):
        http, rpc, admin = next(ports), next(ports), next(ports)
        listening = [
            f"--http-port={http}",
            f"--grpc-port={rpc}",
            f"--admin-port={admin}",
            f"--peer-port={own}",
        ]
        routers.append(Member(["route", *flags, *listening, f"--peer=127.0.0.1:{other}"], http, rpc, admin))
    return workers, routers


class Chaos:
    def __init__(self, requests: int, seed: int, http: aiohttp.ClientSession) -> None:
        self._left, self._rng, self._http = requests, random.Random(seed), http
        self.workers, self.routers = _members()
        self._channels: dict[int, grpc.aio.Channel] = {}
        self.results: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.memory_mb: list[float] = []

    async def _over_http(self, router: Member, body: dict[str, Any], stall_s: float) -> tuple[str, int, str]:
        async with self._http.post(f"{router.server.url}/v1/chat/completions", json=body) as reply:
            await asyncio.sleep(stall_s)
            text = await reply.text()
        if reply.status != 200:
            raise CutError(reply.status)
        chunks = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")] or [
            json.loads(text)
        ]
        if error := chunks[-1].get("error"):
            raise CutError(error["code"])
        choices = [chunk["choices"][0] for chunk in chunks]
        said = "".join(
            (choice.get("delta") or choice.get("message") or {}).get("content", "") for choice in choices
        )
        as_one = len({chunk["id"] for chunk in chunks}) == 1 and (
            not body["stream"] or text.endswith("[DONE]\n\n")
        )
        return said, chunks[-1]["usage"]["completion_tokens"], choices[-1]["finish_reason"] if as_one else ""

    async def _over_grpc(self, router: Member, body: dict[str, Any], stall_s: float) -> tuple[str, int, str]:
        stub = pb_grpc.InferenceStub(self._channels[router.grpc])  # type: ignore[no-untyped-call]
        call = (stub.Generate if body["stream"] else stub.Complete)(pb.GenerateRequest(extra=body))
        try:
            await asyncio.sleep(stall_s)
            replies = [reply async for reply in call] if body["stream"] else [await call]
        except grpc.aio.AioRpcError as error:
            raise CutError(f"{error.code().name} {str(error.details())[:60]}") from None
        finally:
            call.cancel()
        return (
            "".join(r.text for r in replies),
            replies[-1].usage.completion_tokens,
            replies[-1].finish_reason,
        )

    async def _one(self) -> str:
        rng = self._rng
        length, cap = 1 + min(400, int(rng.lognormvariate(2.6, 1.1))), rng.choice([None, None, None, 12])
        messages = [{"role": "user", "content": f"Request {self._left}: say {length} tokens."}]
        body = {"messages": messages, "max_tokens": cap, "stream": rng.random() < 0.8}
        send, router = (
            rng.choice([self._over_http, self._over_grpc]),
            rng.choice([r for r in self.routers if r.routed]),
        )
        cancels = rng.random() < 0.03
        try:
            async with asyncio.timeout(rng.uniform(0, 0.1) if cancels else 60):
                text, counted, finish = await send(router, body, 2 * (rng.random() < 0.005))
        except TimeoutError:
            return "cancelled" if cancels else "WRONG: never ended"
        except (CutError, aiohttp.ClientError) as error:
            return f"error: {error}"
        tokens, (first, *words) = min(length, cap or length), text.split(" ")
        tag = words[0].partition(".")[0] if words else ""
        expected = (
            ["[simulated]", *(f"{tag}.{n}" for n in range(1, tokens))],
            tokens,
            "stop" if tokens == length else "length",
        )
        return (
            "whole"
            if ([first, *words], counted, finish) == expected
            else f"WRONG: {text[-30:]!r} {counted} {finish}"
        )

    async def _client(self) -> None:
        while self._left > 0:
            self._left -= 1
            result = await self._one()
            self.results[result] += 1

    async def _start_router(self, router: Member) -> None:
        await router.start()
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channels[router.grpc] = grpc.aio.insecure_channel(f"127.0.0.1:{router.grpc}", options)

    async def _fault(self, kind: str) -> None:
        worker = self._rng.choice([worker for worker in self.workers if worker.routed])
        if kind == "worker frozen":
            worker.server.process.suspend()
            await asyncio.sleep(6)
            worker.server.process.resume()
        elif kind == "worker killed":
            await worker.start()
        elif kind == "worker added":
            worker.server.process.terminate()
            await asyncio.to_thread(worker.server.process.wait)
            await next((spare for spare in self.workers if not spare.routed), worker).start()
            worker.routed = worker.server.process.is_running()
        else:
            # The first router is restarted once, to move the queue. It then stays up, for its memory to be
            # watched.
            router = self.routers[bool(self.faults[kind])]
            router.server.process.send_signal(signal.SIGTERM)
            await asyncio.sleep(0.3)
            router.routed = False
            await asyncio.to_thread(router.server.process.wait)
            await self._start_router(router)
        self.faults[kind] += 1

    async def _counts(self) -> int:
        """Everything that should be zero."""
        total = 0.0
        urls = [
            f"http://127.0.0.1:{member.admin or member.port}/metrics"
            for member in self.routers + self.workers
            if member.routed
        ]
        for url in urls:
            async with self._http.get(url) as reply:
                lines = (await reply.text()).splitlines()
            names = "tailcut_busy_slots", "tailcut_waiting_requests", "vllm:num_requests"
            total += sum(float(line.split()[-1]) for line in lines if line.startswith(names))
        for router in self.routers:
            async with self._http.get(f"http://127.0.0.1:{router.admin}/stats") as reply:
                stats = await reply.json()
            total += stats["scheduled"] + sum(replica["in_flight"] for replica in stats["replicas"])
        return round(total)

    async def run(self) -> int:
        await asyncio.gather(*(worker.start() for worker in self.workers[:-1]))
        for router in self.routers:
            await self._start_router(router)
        clients = asyncio.gather(*(self._client() for _ in range(CLIENTS)))
        kinds = ["router restarted", "worker killed", "worker frozen", "worker added"]
        while not clients.done():
            await self._fault(kinds[self.faults.total() % len(kinds)])
            self.memory_mb.append(self.routers[0].server.process.memory_info().rss / 1e6)
            await asyncio.wait([clients], timeout=self._rng.uniform(0.5, 2))
        await clients
        deadline = time.monotonic() + 10
        while (left := await self._counts()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return left


async def _run(requests: int, seed: int) -> bool:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        chaos = Chaos(requests, seed, http)
        try:
            left = await chaos.run()
        finally:
            for member in chaos.workers + chaos.routers:
                with contextlib.suppress(psutil.Error):
                    member.exits.close()
    results, memory = chaos.results, chaos.memory_mb
    whole = results["whole"] / (results.total() - results["cancelled"])
    # Medians, since single samples can be 20 MB above a flat line.
    quarter = max(1, len(memory) // 4)
    early, late = statistics.median(memory[: 2 * quarter][-quarter:]), statistics.median(memory[-quarter:])
    print(
        f"Faults: {dict(chaos.faults)}\nAnswers: {dict(results)}\nWhole, of those not cancelled: {whole:.3%}"
    )
    print(f"Counts left: {left}")
    print(f"Router memory: second quarter {early:.0f} MB, last {late:.0f} MB, peak {max(memory):.0f} MB")
    wrong = any(result.startswith("WRONG") for result in results)
    # Bounded histories are still filling in a short run.
    return not wrong and whole >= 0.999 and not left and (requests < 50_000 or late < MOST_GROWTH * early)


def main(requests: int = 100_000, seed: int = 0) -> None:
    raise typer.Exit(not lifetime.run(_run(requests, seed)))


if __name__ == "__main__":
    typer.run(main)
