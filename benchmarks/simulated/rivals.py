"""Simulated: Tailcut against the published policies, on the same fleet of like engines of 256 slots.

Each cell is short p99 in seconds / percent late / p99 of all in seconds. For each figure, the rival and its
engines' settings are the best that a search finds. Rivals see each cache exactly. Tailcut keeps its default
settings, and starts with nothing learned.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks.support.fleets import Contest, Setup
from benchmarks.support.inputs import RESULTS, Inputs, print_table
from benchmarks.support.traffics import LOADS, Figures, Race, source_of
from tailcut.tools.traffic import report

_ON_TIME = 0.98
_FIGURES = ("short_p99", "late", "p99")


def _against_the_best(ours: Figures, theirs: Sequence[Figures]) -> str:
    short_p99, late, p99 = (min(figures[at] for figures in theirs) for at in range(3))
    # A ratio of two small shares says little.
    lateness = f"{ours.late / late:.2f}x" if late > 0.02 else f"{100 * (ours.late - late):+.1f} points"
    return f"{ours.short_p99 / short_p99:.2f}x / {lateness} / {ours.p99 / p99:.2f}x"


def _headline(name: str, contest: Contest, best: list[Setup]) -> list[object]:
    race = contest.race
    runs = {"tailcut": race.outcomes("tailcut"), str(best[0]): contest.outcomes(best[0])}
    report.plot(runs, f"{name}, simulated: eight H100s at load {race.load}", RESULTS / f"rivals-{name}.png")
    ours, theirs = Figures.of(runs["tailcut"]), list(map(contest.figures, best))
    cells = (f"{figures} ({setup})" for figures, setup in zip(theirs, best, strict=True))
    return [f"{name}, {race.load}", *cells, ours, _against_the_best(ours, theirs)]


def _most_load(race: Race, run: Callable[[Race], Figures]) -> float:
    """The highest load with 98% on time, to within 3%."""
    low, high = race.load / 4, race.load * 1.4
    while high / low > 1.03:
        middle = (low * high) ** 0.5
        holds = run(replace(race, load=middle)).late <= 1 - _ON_TIME
        low, high = (middle, high) if holds else (low, middle)
    return low


def _capacity(name: str, race: Race, rival: Setup) -> list[object]:
    ours = _most_load(race, lambda each: each.run("tailcut"))
    theirs = _most_load(race, lambda each: Contest(each).figures(rival))
    return [name, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.0%}"]


def _elsewhere(race: Race, best: list[Setup]) -> Iterator[str]:
    for each in (
        replace(race, load=race.load / 3, count=6000),
        replace(race, replicas=2, count=6000),
        replace(race, replicas=64, count=12_000),
    ):
        contest = Contest(each)
        theirs = [contest.figures(replace(setup, shape=f"{each.replicas}x1")) for setup in best]
        yield _against_the_best(each.run("tailcut"), theirs)


def run(inputs: Inputs) -> None:
    sources = {name: source for name in LOADS if (source := source_of(inputs, name))}
    contests = {name: Contest(Race(source, LOADS[name])) for name, source in sources.items()}
    best = {name: list(map(contest.best_rival_on_own_fleet, _FIGURES)) for name, contest in contests.items()}
    heads = ["traffic, load", *(f"the best rival for {figure}" for figure in _FIGURES), "Tailcut", "ratio"]
    print_table(heads, (_headline(name, contest, best[name]) for name, contest in contests.items()))
    rows = (_capacity(name, contests[name].race, best[name][1]) for name in list(contests)[:3])
    print_table(["load with 98% on time", "Tailcut", "the best rival for late", "gain"], rows)
    varied = [name for name in ("Mooncake", "Azure conversation") if name in contests]
    heads = ["over the best rival", "a third of the load", "2 replicas", "64 replicas"]
    print_table(heads, ([name, *_elsewhere(contests[name].race, best[name])] for name in varied))
