"""Simulated: ways of batching on six H100s of 16 slots, at a rate that all of them can carry. Seconds."""

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.scenario import Scenario, totals
from tailcut.tools.simulator.engines import Batching

WAYS = {
    "static": Batching("static"),
    "static, by predicted length": Batching("static", by_length=True),
    "dynamic, 50 ms window": Batching("dynamic"),
    "dynamic, by predicted length": Batching("dynamic", by_length=True),
    "continuous, whole prefills": Batching(chunked_prefill=False),
    "continuous, chunked prefill": Batching(),
}


def run(inputs: Inputs) -> None:
    calm, flooded = Scenario(inputs.requests, 0.08, 16), Scenario(inputs.requests, 1.5, 16, count=50_000)

    def row(name: str, way: Batching) -> list[object]:
        summary, most = calm.run(batching=way), flooded.run(batching=way, router={"queueTimeout": "9h"})
        return [name, *totals(summary), f"{summary['padding_waste']:.0%}", most["requests_per_second"]]

    heads = [
        f"at {calm.rate:.1f} requests/s",
        "short p99",
        "p50",
        "p99",
        "padding",
        "requests/s when flooded",
    ]
    print_table(heads, (row(*way) for way in WAYS.items()))
