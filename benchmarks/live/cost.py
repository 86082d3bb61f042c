"""What the router itself costs, live."""

import asyncio
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator

import numpy as np

from benchmarks.support import processes
from benchmarks.support.inputs import Inputs, print_table
from tailcut.core import lifetime
from tailcut.core.prompt import prefix_lengths
from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.ticket import Ticket
from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic import load, senders
from tailcut.tools.traffic.arrivals import poisson

POOLS = ["short", "medium", "long"]


def _exactly(tokens: int, row: Row) -> Row:
    request = row.request | {"max_tokens": tokens, "ignore_eos": True}
    return Row(0, request, row.prompt, tokens, None, "")


async def cpu_ms(server: processes.Server, url: str, rows: list[Row], tokens: int = 200) -> float:
    """The router's CPU for an answer: of 200 chunks with about 30 streams open, or of one token at 200 a
    second."""
    async with senders.connected(url, "simulated") as send:
        before = server.cpu_s()
        run = await load.drive(
            send,
            [_exactly(tokens, row) for row in rows],
            poisson(len(rows), 30 if tokens > 1 else 200, 0, bursts=False),
            60,
        )
    assert not run.more["errors"], run.more
    return (server.cpu_s() - before) * 1000 / len(rows)


async def _added_ms(direct: str, routed: str, rows: list[Row]) -> float:
    times: tuple[list[float], list[float]] = [], []
    async with senders.connected(direct) as straight, senders.connected(routed) as through:
        for row in rows:
            for send, taken in zip((straight, through), times, strict=True):
                answer, before = senders.Answer(), time.monotonic()
                await send(_exactly(1, row).request, answer)
                taken.append(answer.reads[0] - before)
    return (statistics.median(times[1]) - statistics.median(times[0])) * 1000


async def _memory_mb(server: processes.Server, url: str, rows: list[Row]) -> float:
    answers = [senders.Answer() for _ in range(2000)]
    async with senders.connected(url) as send:
        calls = [
            asyncio.ensure_future(send(_exactly(9000, rows[n % len(rows)]).request, answer))
            for n, answer in enumerate(answers)
        ]
        async with asyncio.timeout(120):
            while min(len(answer.reads) for answer in answers) < 10:
                assert not (failed := [answer for answer in answers if answer.error]), failed[0].message
                await asyncio.sleep(0.5)
        memory = server.memory_mb()
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
    return memory


async def _waiting_memory(server: processes.Server, url: str, row: Row) -> float:
    """The memory that 500 more waiting requests add, once 100 have started the helper process."""
    request = _exactly(9000, row).request | {"messages": [{"role": "user", "content": "word " * 80_000}]}
    calls, memory_mb = [], []
    async with senders.connected(url) as send:
        for count in (100, 500):
            for _ in range(count):
                calls.append(asyncio.ensure_future(send(request, senders.Answer())))
                await asyncio.sleep(0.02)
            await asyncio.sleep(3)
            memory_mb.append(server.memory_mb())
        assert not any(call.done() for call in calls)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
    return (memory_mb[1] - memory_mb[0]) / (500 * 0.4)


async def _longest_gap_ms(url: str, row: Row) -> float:
    """The longest gap in one stream, while another client sends 30 MB bodies."""
    body = b'{"model": "other", "messages": [{"role": "user", "content": "%b"}]}' % (b"word " * 6_000_000)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(
        body
    )
    answer = senders.Answer()
    async with senders.connected(url) as send:
        stream = asyncio.ensure_future(send(_exactly(600, row).request, answer))
        while not stream.done():
            reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
            writer.writelines([head, body])
            assert b"404" in await reader.read()
            writer.close()
    return float(np.diff(answer.reads).max() * 1000)


def _decision_us(slots: int, waiting: int, tenants: int = 1, kv_tokens: int = 467_000) -> float:
    """One answer ends, one prefill ends and one request arrives, on 500 replicas, on a clock that creeps."""
    config, rng, times = RouterConfig.default(slots), random.Random(0), []
    scheduler, prefilling, decoding = Scheduler(config), deque[Booking](), list[Booking]()
    for number in range(500):
        serves = frozenset([config.target])
        scheduler.roster.add(Replica(str(number), POOLS[number % 3], slots, serves, kv_tokens=kv_tokens), 0)

    def arrive(now: float) -> None:
        tokens, prompt = (int(rng.lognormvariate(mean, 1.3)) + 1 for mean in (4.5, 6.5))
        prefix = [(rng.getrandbits(60), length) for length in prefix_lengths(prompt)]
        ticket = Ticket(
            arrival=now,
            weights=config.target.weights,
            home=config.home(tokens).name,
            predicted=tokens,
            p90=2 * tokens,
            prompt_tokens=prompt,
            prefix=prefix,
            tenant=str(rng.randrange(tenants)),
        )
        scheduler.submit(ticket, now)

    def prefill(now: float) -> None:
        scheduler.prefilled(booking := prefilling.popleft(), now)
        decoding.append(booking)

    while len(scheduler.queue) < waiting or len(decoding) < 4000:
        for _ in range(100):
            arrive(0)
        prefilling.extend(scheduler.dispatch(0))
        # With many slots, prefills are left to pile up: it is then time that requests wait for.
        while prefilling and (slots < 256 or len(decoding) < 4000 or not waiting):
            prefill(0)
    for step in range(3000):
        ending, now = decoding.pop(rng.randrange(len(decoding))), step / 100_000
        before = time.perf_counter()
        scheduler.finish(ending, now)
        if prefilling:
            prefill(now)
        arrive(now)
        prefilling.extend(scheduler.dispatch(now))
        times.append(time.perf_counter() - before)
    return statistics.median(times) * 1e6


def decisions() -> Iterator[list[object]]:
    for name, figure in {
        "a decision on 500 replicas, p50: 10,000 wait for slots": _decision_us(32, 10_000),
        "the same: they wait for prefills": _decision_us(256, 10_000),
        "the same: they wait for KV, and are of 10,000 tenants": _decision_us(128, 10_000, 10_000, 40_000),
        "the same: none waits": _decision_us(256, 0),
    }.items():
        yield [name, f"{figure:.0f} µs"]


def _table(rows: list[Row]) -> Iterator[list[object]]:
    with (
        processes.workers(3, 64, 200) as urls,
        processes.tailcut(urls, POOLS, 64) as ours,
        processes.peer(urls, "round_robin") as peer,
    ):
        ways = [(peer, peer.url), (ours, ours.url), (ours, ours.grpc)]
        rounds = [
            [lifetime.run(cpu_ms(*way, rows[n * 300 :][:300] or rows)) for way in ways] for n in range(3)
        ]
        theirs, http, grpc = map(statistics.median, zip(*rounds, strict=True))
        yield ["CPU for a 200-chunk answer: vllm-router", f"{theirs:.1f} ms"]
        yield ["the same: Tailcut, HTTP", f"{http:.1f} ms, {http / theirs:.2f}x the peer"]
        yield ["the same: Tailcut, gRPC", f"{grpc:.1f} ms, {grpc / http:.2f}x our HTTP"]
        theirs, http = (
            statistics.median(lifetime.run(cpu_ms(*way, rows[:1000], 1)) for _ in range(3))
            for way in ways[:2]
        )
        yield ["CPU for a one-token answer: Tailcut, HTTP", f"{http:.2f} ms, {http / theirs:.2f}x the peer"]
        for name, server in (("Tailcut", ours), ("vllm-router", peer)):
            added_ms = lifetime.run(_added_ms(urls[0], server.url, rows[:600]))
            yield [f"added to time to first token, p50: {name}", f"{added_ms:.2f} ms"]
        gap_ms = lifetime.run(_longest_gap_ms(ours.url, rows[0]))
        yield ["longest gap in a 5 ms stream, beside 30 MB bodies", f"{gap_ms:.0f} ms"]
    with processes.workers(3, 1000, 1, "--kv-tokens", 10**8, "--max-num-batched-tokens", 10**6) as urls:
        for api in ("HTTP", "gRPC"):
            with processes.tailcut(urls, POOLS, 1000, "--max-queue", 2000) as ours:
                memory = lifetime.run(_memory_mb(ours, ours.url if api == "HTTP" else ours.grpc, rows))
            yield [f"memory with 2,000 open {api} streams", f"{memory:.0f} MB"]
    with processes.workers(1, 1, 1) as urls:
        for api in ("HTTP", "gRPC"):
            with processes.tailcut(urls, ["all"], 1) as ours:
                ratio = lifetime.run(_waiting_memory(ours, ours.url if api == "HTTP" else ours.grpc, rows[0]))
            yield [f"memory for waiting {api} prompts of 400 kB", f"{ratio:.2f}x their bytes"]
    yield from decisions()


def run(inputs: Inputs) -> None:
    print_table(["measure", "result"], _table(random.Random(0).sample(inputs.rows, len(inputs.rows))))
