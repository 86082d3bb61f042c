"""Simulated: pools that differ in width and hand KV over, against every other use of the same GPUs.

Each cell is short p99 in seconds / percent late / p99 of all in seconds. A shape such as 4x1+1x4 is four of
the narrowest replicas for prefill, and one four times as wide for decode. Load is measured against 8x1.
"""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.support.fleets import LIKE, PROFILES, SPLIT, SPLIT_LOADS, Contest, Setup
from benchmarks.support.inputs import RESULTS, Inputs, print_table
from benchmarks.support.traffics import Race, source_of
from tailcut.tools.traffic import report

OURS = Setup(shape=SPLIT)
_HEADS = [
    "8x1",
    "our best single pool",
    "the best rival for p99",
    "the best rival for short p99",
    "Tailcut, split",
    "p99 over 8x1 / one pool / rival",
    "short p99 over rival",
    "first token p90: 8x1, split",
]

Found = dict[tuple[str, str], list[Setup]]
"""The best rivals on the first profile, by traffic and figure. On the others, they keep their settings."""


def _against_all(name: str, contest: Contest, found: Found) -> list[object]:
    rivals = []
    for figure in ("p99", "short_p99"):
        best = contest.best_rivals(figure, found.get((name, figure), ()))
        found.setdefault((name, figure), best)
        rivals.append(best[0])
    single = min(
        (Setup(shape=shape) for shape in contest.possible(LIKE)), key=lambda s: contest.figures(s).p99
    )
    ours, narrow = contest.figures(OURS), contest.race.run("tailcut")
    one_pool, for_all, for_short = others = [contest.figures(setup) for setup in (single, *rivals)]
    return [
        f"{name}, {contest.race.load}",
        narrow,
        *(f"{figures} ({setup})" for figures, setup in zip(others, (single, *rivals), strict=True)),
        ours,
        " / ".join(f"{ours.p99 / other.p99:.2f}" for other in (narrow, one_pool, for_all)),
        ours.short_p99 / for_short.short_p99,
        f"{narrow.first_token_p90:.2f} s, {ours.first_token_p90:.2f} s",
    ]


def _against_no_hand_off(label: str, contest: Contest, setup: Setup) -> list[object]:
    ours, without = contest.figures(setup), contest.figures(Setup(shape=setup.shape, has_roles=False))
    return [label, without, ours, f"{ours.short_p99 / without.short_p99:.2f} / {ours.p99 / without.p99:.2f}"]


def _where_it_may_not_pay(inputs: Inputs, races: dict[str, Race]) -> Iterator[list[object]]:
    for name, race in races.items():
        contest = Contest(race)
        for speed in (0.3, 3):
            yield _against_no_hand_off(
                f"{name}, {speed} GB/s", contest, replace(OURS, link_gigabytes_per_second=speed)
            )
        slowing = replace(OURS, link_gigabytes_per_second=30, link_slows_midway=True)
        yield _against_no_hand_off(f"{name}, 30 GB/s and then 3", contest, slowing)
        yield _against_no_hand_off(f"{name}, load 0.9", Contest(replace(race, load=0.9)), OURS)
    if source := source_of(inputs, "agents"):
        for load in (0.7, 1.2):
            agents = Race(source, load, profile=PROFILES[0], count=3500)
            yield _against_no_hand_off(f"agents, load {load}", Contest(agents), OURS)


def plot(race: Race) -> None:
    """The README's. Its rival is the best for the p99 of all, as the first table finds it."""
    rival = Setup("llm-d-pd", SPLIT, batch_tokens=8192, least_prefill_first=True, threshold_tokens=512)
    setups = {
        "8 x 1 GPU, LMetric's rule": Setup("lmetric", least_prefill_first=True),
        "8 x 1 GPU, Tailcut": Setup(),
        "4 x 1 + 1 x 4, llm-d's rule, tuned": rival,
        "4 x 1 + 1 x 4, Tailcut": OURS,
    }
    runs = {name: Contest(race).outcomes(setup) for name, setup in setups.items()}
    report.plot(runs, "The Mooncake trace on eight simulated H100s", RESULTS / "pools.png")


def run(inputs: Inputs) -> None:
    sources = {name: source for name in SPLIT_LOADS if (source := source_of(inputs, name))}
    races = {name: Race(source, SPLIT_LOADS[name], profile=PROFILES[0]) for name, source in sources.items()}
    if "Mooncake" in races:
        plot(races["Mooncake"])
    found: Found = {}
    for profile in PROFILES:
        rows = (
            _against_all(name, Contest(replace(race, profile=profile)), found) for name, race in races.items()
        )
        print_table([profile, *_HEADS], rows)
    heads = [f"{SPLIT}, {PROFILES[0]}", "no roles", "roles", "short p99 / p99 over no roles"]
    print_table(heads, _where_it_may_not_pay(inputs, races))
