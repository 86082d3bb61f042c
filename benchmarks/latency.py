"""Live, on six simulated workers of 8 slots at 200 tokens/s, at 90% load with bursts. Seconds."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import processes
from benchmarks.inputs import RESULTS, Inputs, print_table
from tailcut.core import lifetime
from tailcut.core.specfile import parse_spec, with_changes
from tailcut.router.predict.model import Predictor
from tailcut.tools.simulator import setup, workload
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic import load, report, senders
from tailcut.tools.traffic.arrivals import poisson
from tailcut.tools.traffic.prompts import drawn

REQUESTS, CAP, SEED = 3000, 2048, 0
PEER_POLICIES = {
    "round_robin": [],
    "power_of_two": [],
    "sticky_least_loaded": [],
    # With no threshold, this is fewest-in-flight.
    "cache_aware": ["--balance-abs-threshold", 0, "--balance-rel-threshold", 1.0],
}


def _figures(run: report.Outcomes) -> list[float]:
    summary = report.summarise(run)
    return [summary["short"]["total"]["p99"], summary["all"]["total"]["p50"], summary["all"]["total"]["p99"]]


def run(inputs: Inputs) -> None:
    rows = [dataclasses.replace(row, output_tokens=min(CAP, row.output_tokens or 1)) for row in inputs.rows]
    spec = parse_spec({"model": "m", "engine": {"slots": 8, "sim": {"tokensPerSecond": 200}}})
    order, requests = drawn(len(rows), REQUESTS, SEED), workload.of_rows(rows, Predictor.load())
    stream, counts = (
        [requests[index] for index in order],
        setup.shared_out(6, setup.work_by_pool(spec, requests)),
    )
    arrivals = poisson(REQUESTS, 0.9 * setup.full_rate(spec, counts, stream), SEED, bursts=True)
    pools = [pool.name for pool, count in zip(spec.pools, counts, strict=True) for _ in range(count)]
    runs: dict[str, report.Outcomes] = {}

    async def measure(url: str) -> report.Outcomes:
        async with senders.connected(url, "simulated") as send:
            return await load.drive(send, [rows[index] for index in order], arrivals, 300)

    def row(name: str, outcomes: report.Outcomes) -> list[object]:
        summary = report.summarise(outcomes)
        return [name, *_figures(outcomes), f"{summary['on_time']:.1%}", summary["failed"]]

    def table(urls: list[str]) -> Iterator[list[object]]:
        routers = {"tailcut": processes.tailcut(urls, pools, 8)}
        routers |= {f"vllm-router {p}": processes.peer(urls, p, *flags) for p, flags in PEER_POLICIES.items()}
        for name, router in routers.items():
            with router as server:
                runs[name] = lifetime.run(measure(server.url))
            yield row(name, runs[name])
        best = map(min, zip(*(_figures(run) for name, run in runs.items() if name != "tailcut"), strict=True))
        ratios = (
            f"{ours / theirs:.2f}x" for ours, theirs in zip(_figures(runs["tailcut"]), best, strict=True)
        )
        yield ["tailcut over the peer's best in each column", *ratios, "", ""]
        for policy in ("tailcut", "round-robin", "least-loaded"):
            simulation = Simulation(with_changes(spec, {"router": {"policy": policy}}), counts)
            yield row(f"simulated: {policy}", simulation.run(stream, arrivals))

    with tempfile.TemporaryDirectory() as folder:
        lengths = Path(folder, "lengths.jsonl")
        lengths.write_text(
            "\n".join(json.dumps(r.request | {"output_tokens": r.output_tokens}) for r in rows)
        )
        with processes.workers(6, 8, 200, "--prompts", lengths) as urls:
            print_table(["router", "short p99", "p50", "p99", "on time", "failed"], table(urls))
    report.plot(runs, "Live routers, simulated workers, 90% load", RESULTS / "latency.png")
