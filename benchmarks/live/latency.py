"""Live, on six simulated workers of 8 slots at 200 tokens/s, at 90% load with bursts. Seconds."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support import processes
from benchmarks.support.inputs import RESULTS, Inputs, print_table
from tailcut.core import lifetime
from tailcut.core.files.spec import parse_spec, with_changes
from tailcut.router.predict.model import Predictor
from tailcut.tools.simulator import setup, workload
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.traffic import load, report, senders
from tailcut.tools.traffic.arrivals import poisson
from tailcut.tools.traffic.prompts import drawn

REQUESTS, CAP, SEED = 3000, 2048, 0
# Its sticky and hashing policies need session ids, which this traffic has not.
PEER_POLICIES = {
    "round_robin": [],
    "power_of_two": [],
    # With no threshold, this is fewest-in-flight.
    "cache_aware": ["--balance-abs-threshold", 0, "--balance-rel-threshold", 1.0],
}


def figures(run: report.Outcomes) -> list[float]:
    summary = report.summarise(run)
    return [summary["short"]["total"]["p99"], summary["all"]["total"]["p50"], summary["all"]["total"]["p99"]]


class Setting:
    """The fleet and the traffic."""

    def __init__(self, inputs: Inputs) -> None:
        self._rows = [
            dataclasses.replace(r, output_tokens=min(CAP, r.output_tokens or 1)) for r in inputs.rows
        ]
        self.spec = parse_spec({"model": "m", "engine": {"slots": 8, "sim": {"tokensPerSecond": 200}}})
        order, requests = (
            drawn(len(self._rows), REQUESTS, SEED),
            workload.of_rows(self._rows, Predictor.load()),
        )
        self.sent, self.stream = [self._rows[at] for at in order], [requests[at] for at in order]
        self.counts = setup.shared_out(6, setup.work_by_pool(self.spec, requests))
        rate = 0.9 * setup.full_rate(self.spec, self.counts, self.stream)
        self.arrivals = poisson(REQUESTS, rate, SEED, bursts=True)
        self.pools = [
            pool.name for pool, n in zip(self.spec.pools, self.counts, strict=True) for _ in range(n)
        ]

    @contextlib.contextmanager
    def workers(self) -> Iterator[list[str]]:
        with tempfile.TemporaryDirectory() as folder:
            lengths = Path(folder, "lengths.jsonl")
            lengths.write_text(
                "\n".join(json.dumps(r.request | {"output_tokens": r.output_tokens}) for r in self._rows)
            )
            with processes.workers(6, 8, 200, "--prompts", lengths) as urls:
                yield urls


def run(inputs: Inputs) -> None:
    setting = Setting(inputs)
    runs: dict[str, report.Outcomes] = {}

    async def measure(url: str) -> report.Outcomes:
        async with senders.connected(url, "simulated") as send:
            return await load.drive(send, setting.sent, setting.arrivals, 300)

    def row(name: str, outcomes: report.Outcomes) -> list[object]:
        summary = report.summarise(outcomes)
        return [name, *figures(outcomes), f"{summary['on_time']:.1%}", summary["failed"]]

    def table(urls: list[str]) -> Iterator[list[object]]:
        routers = {"tailcut": processes.tailcut(urls, setting.pools, 8)}
        routers |= {f"vllm-router {p}": processes.peer(urls, p, *flags) for p, flags in PEER_POLICIES.items()}
        for name, router in routers.items():
            with router as server:
                runs[name] = lifetime.run(measure(server.url))
            yield row(name, runs[name])
        best = map(min, zip(*(figures(run) for name, run in runs.items() if name != "tailcut"), strict=True))
        ratios = (
            f"{ours / theirs:.2f}x" for ours, theirs in zip(figures(runs["tailcut"]), best, strict=True)
        )
        yield ["tailcut over the peer's best in each column", *ratios, "", ""]
        for policy in ("tailcut", "round-robin", "least-loaded"):
            simulation = Simulation(
                with_changes(setting.spec, {"router": {"policy": policy}}), setting.counts
            )
            yield row(f"simulated: {policy}", simulation.run(setting.stream, setting.arrivals))

    with setting.workers() as urls:
        print_table(["router", "short p99", "p50", "p99", "on time", "failed"], table(urls))
    report.plot(runs, "Live routers, simulated workers, 90% load", RESULTS / "latency.png")
