"""Simulated: 3,500 turns of coding agents on eight one-GPU replicas, with and without a cache in host memory.

A cell is percent of cache hits / p99 in seconds / the median seconds that a session waits for its answers.
Each of the rivals' figures is the best of any rival, with or without priority for short prefills. They have
the same caches, and see them exactly.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.traffics import RIVALS, Race, source_of
from tailcut.core.files.spec import with_changes
from tailcut.tools.simulator import workload
from tailcut.tools.simulator.engines import Batching
from tailcut.tools.simulator.run import Simulation
from tailcut.tools.simulator.sources import Source
from tailcut.tools.traffic import report

HOST_CACHE = "150G"
CHAT_LOAD = 0.1
_SEEDS = 0, 1, 2
"""Of the sessions' arrivals. A figure is the mean over them."""


class Scene(NamedTuple):
    """What a policy is run on."""

    load: float
    host_cache: str | None = None
    has_chat: bool = False


class Figures(NamedTuple):
    """Of one run. Times are in seconds."""

    hits: float
    p99: float
    median_session: float
    chats_short_p99: float

    def __str__(self) -> str:
        chat = f"; chat {self.chats_short_p99:.1f}" * bool(self.chats_short_p99)
        return f"{100 * self.hits:.1f} / {self.p99:.1f} / {self.median_session:.0f}{chat}"


_sources: dict[str, Source] = {}
"""Helper processes inherit these, which is far quicker than to send them."""


def _figures(requests: list[workload.Request], run: report.Outcomes) -> Figures:
    is_chat = np.array([request.tenant == "chat" for request in requests])
    firsts: list[int] = []
    for index, request in enumerate(requests):
        firsts.append(firsts[index - request.after] if request.after else index)
    waited = np.bincount(firsts, run.total)[np.unique(np.array(firsts)[~is_chat])]
    short = run.total[is_chat][report.thirds(run.unloaded[is_chat]) == 0] if is_chat.any() else [0.0]
    p99, short_p99 = (
        float(np.quantile(each, 0.99, method="nearest")) for each in (run.total[~is_chat], short)
    )
    return Figures(run.more["prefix_hit_rate"], p99, float(np.median(waited)), short_p99)


def one_run(scene: Scene, policy: str, by_priority: bool, seed: int) -> Figures:
    race = Race(_sources["agents"], scene.load, count=3500, seed=seed)
    requests, arrivals = race.traffic()
    if scene.has_chat:
        chats, times = Race(_sources["Azure conversation"], CHAT_LOAD, count=40_000).traffic()
        count = int(np.searchsorted(times, arrivals[-1]))
        requests += [replace(request, tenant="chat") for request in chats[:count]]
        requests, arrivals = workload.in_order(requests, np.concatenate([arrivals, times[:count]]))
    spec = race.spec(policy, pools=[{"name": "all"}])
    spec = with_changes(spec, {"engine": {"hostCache": scene.host_cache}})
    simulation = Simulation(spec, [race.replicas], Batching(least_prefill_first=by_priority))
    # The scheduler is not told which application a request is from.
    return _figures(requests, simulation.run([replace(each, tenant="") for each in requests], arrivals))


def _mean(scene: Scene, setup: tuple[str, bool]) -> Figures:
    return Figures(*np.mean([one_run(scene, *setup, seed) for seed in _SEEDS], axis=0).tolist())


def _rows() -> Iterator[list[object]]:
    scenes = [Scene(load, cache) for cache in (None, HOST_CACHE) for load in (0.7, 1.2, 1.8)]
    setups = [
        ("tailcut", False),
        *((rival, by_priority) for rival in RIVALS for by_priority in (False, True)),
    ]
    with ProcessPoolExecutor(2) as pool:
        for scene in (*scenes, Scene(1.2, has_chat=True)):
            ours, *theirs = pool.map(functools.partial(_mean, scene), setups)
            hits, *times = zip(*theirs, strict=True)
            yield [scene.load, scene.host_cache or "", ours, Figures(max(hits), *map(min, times))]


def load(inputs: Inputs) -> bool:
    names = "agents", "Azure conversation"
    _sources.update({name: source for name in names if (source := source_of(inputs, name))})
    return len(_sources) == len(names)


def run(inputs: Inputs) -> None:
    if load(inputs):
        print_table(["load", "host cache", "Tailcut", "the best rivals"], _rows())
