"""Simulated: Tailcut against the published policies, on engines of 256 slots that all run alike.

Each cell is short p99 in seconds / percent late / p99 of all in seconds. Rivals see each cache exactly.
Tailcut starts with nothing learned.
"""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.support.inputs import RESULTS, Inputs, print_table
from benchmarks.support.traffics import LOADS, RIVALS, Figures, Race, source_of
from tailcut.tools.traffic import report

_ON_TIME = 0.98


def _against_the_best(ours: Figures, theirs: list[Figures]) -> str:
    short_p99, late, p99 = (min(figures[at] for figures in theirs) for at in range(3))
    # A ratio of two small shares says little.
    lateness = f"{ours.late / late:.2f}x" if late > 0.02 else f"{100 * (ours.late - late):+.1f} points"
    return f"{ours.short_p99 / short_p99:.2f}x / {lateness} / {ours.p99 / p99:.2f}x"


def _headline(races: dict[str, Race]) -> Iterator[list[object]]:
    for name, race in races.items():
        runs = {policy: race.outcomes(policy) for policy in ("tailcut", *RIVALS)}
        ours, *theirs = map(Figures.of, runs.values())
        yield [f"{name}, {race.load}", *theirs, ours, _against_the_best(ours, theirs)]
        report.plot(
            runs, f"{name}, simulated: eight H100s at load {race.load}", RESULTS / f"rivals-{name}.png"
        )


def _holds(race: Race, policy: str, load: float) -> bool:
    return replace(race, load=load).run(policy).late <= 1 - _ON_TIME


def _most_load(race: Race, policy: str, low: float) -> float:
    """The highest load with 98% on time, to within 3%. It is `low` if none above that holds."""
    high = race.load * 1.4
    if not _holds(race, policy, low * 1.03):
        return low
    while high / low > 1.03:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if _holds(race, policy, middle) else (low, middle)
    return low


def _capacity(races: dict[str, Race]) -> Iterator[list[object]]:
    for name, race in list(races.items())[:3]:
        theirs = race.load / 4
        for policy in reversed(RIVALS):
            theirs = _most_load(race, policy, theirs)
        ours = _most_load(race, "tailcut", race.load / 4)
        yield [name, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.0%}"]


def _elsewhere(races: dict[str, Race]) -> Iterator[list[object]]:
    for name, race in [(name, races[name]) for name in ("Mooncake", "Azure conversation") if name in races]:
        varied = [
            replace(race, load=race.load / 3, count=6000),
            replace(race, replicas=2, count=6000),
            replace(race, replicas=64, count=12_000),
            replace(race, profile="h100-70b-fp8", count=6000),
            replace(race, profile="h100-8b", count=6000),
        ]
        yield [
            name,
            *(_against_the_best(each.run("tailcut"), list(map(each.run, RIVALS))) for each in varied),
        ]


def _agents(inputs: Inputs) -> Iterator[list[object]]:
    if source := source_of(inputs, "agents"):
        for load in (0.7, 1.2, 1.6):
            runs = map(
                Race(source, load, count=3500).run, ("tailcut", "llm-d-sticky", "llm-d-weighted", "lmetric")
            )
            yield [load, *(f"{figures.cache_hits:.1%} / {figures.p99:.0f} s" for figures in runs)]


def run(inputs: Inputs) -> None:
    races = {name: Race(source, load) for name, load in LOADS.items() if (source := source_of(inputs, name))}
    print_table(["traffic, load", *RIVALS, "Tailcut", "over the best rival in each"], _headline(races))
    print_table(
        ["agents, load", "Tailcut: hits / p99", "llm-d-sticky", "llm-d-weighted", "lmetric"], _agents(inputs)
    )
    print_table(["load with 98% on time", "Tailcut", "the best rival", "gain"], _capacity(races))
    heads = ["over the best rival", "a third of the load", "2 replicas", "64 replicas", "70B", "h100-8b"]
    print_table(heads, _elsewhere(races))
