"""Requests over every API and two routers, while workers are killed, frozen, slowed, added, cut off from one
router or fail every request, routers get SIGTERM or stop hearing each other, and clients cancel or stall.
Every answer is checked token by token.

The exit status says whether all held, and whether every kind of fault was both injected and felt.
"""

import asyncio
import contextlib
import json
import random
import signal
import socket
import statistics
import tempfile
import time
from collections import Counter
from typing import IO, Any

import aiohttp
import grpc
import psutil
import typer

from benchmarks.support import calls, impostors, pair, processes
from benchmarks.support.pair import Member
from tailcut.core import lifetime
from tailcut.v1 import inference_pb2 as pb
from tailcut.v1 import inference_pb2_grpc as pb_grpc

CLIENTS = 56
MOST_GROWTH = 1.15
FAULTS = ["router restarted", "worker killed", "worker frozen", "worker added", "clients stalled"]
FAULTS += ["worker fails all", "worker cut off", "worker slow", "router unheard"]
ENDLESS = {"messages": [{"role": "user", "content": "Say 90000 tokens."}], "stream": True}


class Chaos:
    """One run: its clients, its faults, and what they saw."""

    def __init__(self, requests: int, seed: int, http: aiohttp.ClientSession, log: IO[bytes]) -> None:
        self._left, self._rng, self._http = requests, random.Random(seed), http
        self.workers = pair.workers(log)
        self.routers, self.gates = pair.routers([worker.port for worker in self.workers], log)
        self._channels: dict[int, grpc.aio.Channel] = {}
        self.results: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.felt: Counter[str] = Counter()
        """What the routers counted during the faults."""
        self.memory_mb: list[float] = []

    async def _send(self, router: Member, body: dict[str, Any]) -> calls.Said:
        if self._rng.random() < 0.45:
            return await calls.over_grpc(self._channels[router.grpc], body)
        shapes = [calls.openai] * 8 + [calls.messages, calls.responses] * ("messages" in body)
        return await self._rng.choice(shapes)(self._http, router.server.url, body)

    async def _one(self) -> str:
        rng = self._rng
        length, cap = 1 + min(400, int(rng.lognormvariate(2.6, 1.1))), rng.choice([None, None, None, 12])
        prompt = f"Request {self._left}: say {length} tokens."
        body: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]}
        if rng.random() < 0.2:
            body, cap = {"prompt": prompt}, cap or 999
        body |= {"max_tokens": cap, "stream": rng.random() < 0.8}
        router = rng.choice([r for r in self.routers if r.routed])
        cancels = rng.random() < 0.03
        try:
            async with asyncio.timeout(rng.uniform(0, 0.1) if cancels else 60):
                text, counted, finish = await self._send(router, body)
        except TimeoutError:
            return "cancelled" if cancels else "WRONG: never ended"
        except (calls.CutError, aiohttp.ClientError) as error:
            return f"error around {FAULTS[self.faults.total() % len(FAULTS)]}: {error}"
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
        while self._left > 0 or len(self.faults) < len(FAULTS):
            self._left -= 1
            result = await self._one()
            self.results[result] += 1

    async def _start_router(self, router: Member) -> None:
        await router.start()
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channels[router.grpc] = grpc.aio.insecure_channel(f"127.0.0.1:{router.grpc}", options)

    async def _metric(self, members: list[Member], *marks: str) -> float:
        """The sum of the series whose lines have any of `marks`."""
        total = 0.0
        for member in members:
            async with self._http.get(f"http://127.0.0.1:{member.admin or member.port}/metrics") as reply:
                series = [line for line in (await reply.text()).splitlines() if not line.startswith("#")]
            total += sum(float(line.split()[-1]) for line in series if any(mark in line for mark in marks))
        return total

    async def _stall_clients(self) -> None:
        """Stalls a client on each API. Their buffers are small, or a whole answer would fit and never be held
        up."""
        router, stalled = self.routers[0], 'ending="client_stalled"'
        before, body = await self._metric([router], stalled), json.dumps(ENDLESS).encode()
        small = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 1024),
        ]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{router.grpc}", small) as channel:
            call = pb_grpc.InferenceStub(channel).Generate(pb.GenerateRequest(extra=ENDLESS))  # type: ignore[no-untyped-call]
            with socket.socket() as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
                client.connect(("127.0.0.1", router.port))
                client.sendall(
                    b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
                )
                deadline = time.monotonic() + 90
                while (
                    ended := await self._metric([router], stalled) - before
                ) < 2 and time.monotonic() < deadline:
                    await asyncio.sleep(0.5)
            call.cancel()
        self.felt["stalled clients ended"] += round(ended)

    async def _cut_off(self, worker: Member, router: Member) -> None:
        """Cuts a worker off from one router, while the other still reaches it."""
        port = processes.free_port()
        behind = Member([*worker.command[:-1], port], port, worker.log)
        with behind.exits:
            await behind.start()
            worker.exits.close()
            async with impostors.Gate(worker.port, port) as gate:
                with gate.losing(router.key) as dropped:
                    await asyncio.sleep(6)
        self.felt["connections cut off"] += len(dropped)
        await worker.start()

    async def _fault(self, kind: str) -> None:
        retries = await self._metric(self.routers, "tailcut_retries_total")
        running = [worker for worker in self.workers if worker.routed]
        busy = [worker for worker in running if await self._metric([worker], "vllm:num_requests_running") > 2]
        worker = self._rng.choice(busy or running)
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
        elif kind == "worker fails all":
            worker.exits.close()
            async with impostors.failing(worker.port, self.faults[kind]):
                await asyncio.sleep(5)
            await worker.start()
        elif kind == "worker cut off":
            await self._cut_off(worker, self.routers[self.faults[kind] % 2])
        elif kind == "worker slow":
            await worker.start("--tokens-per-second", 8)
            await asyncio.sleep(10)
            self.felt["slow workers avoided"] += round(
                await self._metric(self.routers, "tailcut_slow_replicas")
            )
            await worker.start()
        elif kind == "router unheard":
            with self.gates[self.faults[kind] % 2].losing() as links:
                await asyncio.sleep(6)
            self.felt["links between routers cut"] += len(links)
        elif kind == "clients stalled":
            await self._stall_clients()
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
        if kind in ("worker killed", "worker frozen", "worker fails all"):
            self.felt[f"retries, {kind}"] += round(
                await self._metric(self.routers, "tailcut_retries_total") - retries
            )

    async def _counts(self) -> int:
        """The sum of every count that should be back at zero."""
        members = [member for member in self.routers + self.workers if member.routed]
        total = await self._metric(
            members, "tailcut_busy_slots", "tailcut_waiting_requests", "vllm:num_requests"
        )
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
        while not clients.done():
            await self._fault(FAULTS[self.faults.total() % len(FAULTS)])
            self.memory_mb.append(self.routers[0].server.process.memory_info().rss / 1e6)
            await asyncio.wait([clients], timeout=self._rng.uniform(0.5, 2))
        await clients
        deadline = time.monotonic() + 10
        while (left := await self._counts()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return left


async def _run(requests: int, seed: int, log: IO[bytes]) -> bool:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        chaos = Chaos(requests, seed, http, log)
        try:
            async with chaos.gates[0], chaos.gates[1]:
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
    print(f"Felt: {dict(chaos.felt)}")
    log.seek(0)
    _, traceback, rest = log.read().decode(errors="replace").partition("Traceback")
    checks = {
        "no answer is wrong": not any(result.startswith("WRONG") for result in results),
        "99.9% are whole": whole >= 0.999,
        "every count returns to zero": not left,
        # Bounded histories are still filling in a short run.
        "memory is flat": requests < 50_000 or late < MOST_GROWTH * early,
        f"no process logs a traceback\n{rest[:3000]}": not traceback,
        "a killed worker causes retries": chaos.felt["retries, worker killed"] > 0,
        "a frozen worker causes retries": chaos.felt["retries, worker frozen"] > 0,
        "a failing worker causes retries": chaos.felt["retries, worker fails all"] > 0,
        "a partition drops connections": chaos.felt["connections cut off"] > 0,
        "a router goes unheard": chaos.felt["links between routers cut"] > 0,
        "every stalled client is ended": 0
        < chaos.felt["stalled clients ended"]
        == 2 * chaos.faults["clients stalled"],
    }
    for check in (check for check, holds in checks.items() if not holds):
        print(f"FAILED: {check}")
    return all(checks.values())


def main(requests: int = 100_000, seed: int = 0) -> None:
    with tempfile.TemporaryFile("ab+") as log:
        raise typer.Exit(not lifetime.run(_run(requests, seed, log)))


if __name__ == "__main__":
    typer.run(main)
