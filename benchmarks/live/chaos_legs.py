"""Requests in two legs, while workers and routers are killed, or stand still for longer than a lease.

A rival's rule hands every request off, and transfers are slow, so that a fault finds requests before, during
and after theirs. A simulated consumer answers from whatever blocks it is given, as vLLM does, so every word
is checked against its own prompt.

The exit status says whether all held, and whether hand-offs were seen to move, to fail and to be left.
"""

import asyncio
import contextlib
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import aiohttp
import psutil
import typer

from benchmarks.support import calls, processes
from benchmarks.support.pair import Member
from tailcut.core import handoff, lifetime
from tailcut.core.prompt import read_prompt

CLIENTS = 24
OUTCOMES = ("moved", "failed", "cancelled")
_PAST_THE_LEASE_S = handoff.LEASE_S + 2


def _worker(log: IO[bytes]) -> Member:
    port = processes.free_port()
    flags = "--tokens-per-second", 200, "--link-gigabytes-per-second", 4
    engine = "worker", "sim", "simulated", "--max-num-seqs", 32, "--kv-transfer-config", "{}"
    return Member([*engine, *flags, "--port", port], port, log)


def _routers(workers: dict[str, list[Member]], log: IO[bytes]) -> Iterator[Member]:
    flags = [f"--worker={role}=127.0.0.1:{each.port}" for role, pool in workers.items() for each in pool]
    flags += [f"--role={role}={role}" for role in workers]
    flags += ["--policy=llm-d-pd", "--pd-threshold-tokens=0"]
    peer_ports = processes.free_port(), processes.free_port()
    for own, other in (peer_ports, peer_ports[::-1]):
        http, rpc, admin = (processes.free_port() for _ in range(3))
        ports = f"--http-port={http}", f"--grpc-port={rpc}", f"--admin-port={admin}", f"--peer-port={own}"
        command = "route", *flags, *ports, f"--peer=127.0.0.1:{other}", "--slots=32", "--stall-timeout=4s"
        yield Member(list(command), http, log, rpc, admin)


class Chaos:
    """One run: its clients, its faults, and what they saw."""

    def __init__(self, seed: int, http: aiohttp.ClientSession, log: IO[bytes]) -> None:
        self._rng, self._http = random.Random(seed), http
        self.pools = {role: [_worker(log), _worker(log)] for role in ("prefill", "decode")}
        self.workers = [*self.pools["prefill"], *self.pools["decode"]]
        self.routers = list(_routers(self.pools, log))
        self.results: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()
        self._is_over = False

    async def _one(self) -> str:
        rng, router = self._rng, self._rng.choice([each for each in self.routers if each.routed])
        tokens, process = rng.randint(20, 150), router.server.process
        text = f"Request {rng.random()}. {'Of lighthouses. ' * rng.randint(50, 300)} Say {tokens} tokens."
        body: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "max_tokens": 999}
        body["stream"] = rng.random() < 0.7
        send, cancels = rng.choice([calls.openai, calls.messages, calls.responses]), rng.random() < 0.1
        try:
            async with asyncio.timeout(rng.uniform(0, 0.2) if cancels else 3 * _PAST_THE_LEASE_S):
                said = await send(self._http, router.server.url, body)
        except TimeoutError:
            return "cancelled" if cancels else "WRONG: never ended"
        except calls.CutError as error:
            return f"named error: {error}"
        except aiohttp.ClientError as error:
            is_dead = not router.routed or process != router.server.process
            return "its router died" if is_dead else f"WRONG: {error!r}"
        tag = f"{read_prompt(body, chat=True).digest % 4096:03x}"
        expected = " ".join(["[simulated]", *(f"{tag}.{n}" for n in range(1, tokens))])
        if said == (expected, tokens, "stop"):
            return "whole"
        return f"WRONG: {send.__name__} gave {said} for {tokens} tokens of {tag}"

    async def _client(self) -> None:
        while not self._is_over:
            result = await self._one()
            self.results[result] += 1

    async def _metric(self, member: Member, mark: str) -> float:
        async with self._http.get(f"http://127.0.0.1:{member.admin or member.port}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(mark))

    async def _note_outcomes(self, router: Member) -> None:
        for outcome in OUTCOMES:
            count = await self._metric(router, f'tailcut_hand_offs_total{{outcome="{outcome}"')
            self.outcomes[outcome] += round(count)

    async def _kill(self, member: Member) -> None:
        if member in self.routers:
            await self._note_outcomes(member)
        member.routed = False
        await member.start()
        await asyncio.sleep(4)

    async def _stand_still(self, member: Member, seconds: float) -> None:
        member.routed = False
        member.server.process.suspend()
        await asyncio.sleep(seconds)
        member.server.process.resume()
        member.routed = True
        await asyncio.sleep(4)

    async def _faults(self) -> None:
        (producer, other_producer), (consumer, other_consumer) = self.pools.values()
        await asyncio.sleep(3)
        for member in (*self.routers, producer, consumer):
            await self._kill(member)
        await self._stand_still(other_producer, 7)  # its link stalls
        # The consumer wakes first, so that answers from freed KV are waiting when the router does.
        await asyncio.gather(
            self._stand_still(self.routers[0], _PAST_THE_LEASE_S + 1),
            self._stand_still(other_consumer, _PAST_THE_LEASE_S),
        )

    async def _held(self) -> float:
        """The sum of everything that should be back at zero."""
        kv = [await self._metric(worker, "vllm:kv_cache_usage_perc") for worker in self.workers]
        return sum(kv) + sum([await self._metric(router, "tailcut_busy_slots") for router in self.routers])

    async def run(self) -> float:
        for members in (self.workers, self.routers):
            await asyncio.gather(*(member.start() for member in members))
        clients = asyncio.gather(*(self._client() for _ in range(CLIENTS)))
        await self._faults()
        self._is_over = True
        await clients
        deadline = time.monotonic() + _PAST_THE_LEASE_S
        while (held := await self._held()) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        for router in self.routers:
            await self._note_outcomes(router)
        return held


async def _run(seed: int, log: IO[bytes]) -> bool:
    # With no connection kept, a client's error is never that of one which a router had closed as idle.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as http:
        chaos = Chaos(seed, http, log)
        try:
            held = await chaos.run()
        finally:
            for member in chaos.workers + chaos.routers:
                with contextlib.suppress(psutil.Error):
                    member.exits.close()
    results = chaos.results
    print(f"Answers in two legs: {dict(results)}\nHand-offs: {dict(chaos.outcomes)}\nStill held: {held}")
    named_errors = sum(count for result, count in results.items() if result.startswith("named"))
    log.seek(0)
    _, traceback, rest = log.read().decode(errors="replace").partition("Traceback")
    checks = {
        "no answer is wrong": not any(result.startswith("WRONG") for result in results),
        "98% are whole": named_errors <= 0.02 * results["whole"],
        "no KV and no slot stays held": not held,
        f"no process logs a traceback\n{rest[:3000]}": not traceback,
        "every outcome of a hand-off is seen": all(chaos.outcomes[outcome] for outcome in OUTCOMES),
    }
    for check in (check for check, holds in checks.items() if not holds):
        print(f"FAILED: {check}")
    return all(checks.values())


def main(seed: int = 0) -> None:
    with tempfile.TemporaryFile("ab+") as log:
        raise typer.Exit(not lifetime.run(_run(seed, log)))


if __name__ == "__main__":
    typer.run(main)
