"""Gives each second that slow requests lose to one cause, and ranks the causes."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tailcut.core.stats import in_words
from tailcut.router.explain import patterns
from tailcut.router.explain.evictions import Evictions
from tailcut.router.explain.table import Floats, Mask, Table, at_once

CHANGES = {
    "headroom": "Raise pools[].minReplicas, or maxReplicas and "
    "scaling.gpuBudget if status says that they bind. "
    "A tighter objective.queueWaitP95 keeps more headroom.",
    "batching-window": "The engine waits to fill a batch. Shorten that window in "
    "engine.args, or use continuous batching.",
    "cold-start": "New replicas are slow at first. Keep more of them with pools[].minReplicas and "
    "scaling.scaleDownAfter, and keep weights and compiled kernels in pod.cacheClaim.",
    "variable-cost": "The slowest requests are the largest, which no order of the "
    "queue shortens. Speed up the long "
    "pool with pools[].engine.speculative or quantization, or have clients send max_tokens.",
    "contention": "Something else has the GPU or its host. Look for neighbours, "
    "throttling and periodic jobs there, "
    "and reserve the pod's share with pod.cpu, pod.memory and pod.nodeSelector.",
    "network": "The time is lost between those clients and the router. Look at "
    "their link, at proxies that buffer, and "
    "at how fast they read. router.clientTimeout bounds what they can hold.",
    "prefill-stall": "Prompts take the time that running answers need. Add replicas, or lower "
    "engine.batchTokens or engine.prefillChunkTokens so that a prefill takes smaller steps.",
    "misprediction": "Leave predictor.learn on, or train one on the request log "
    "(predictor.configMap). Clients that "
    "know can send x-tailcut-expected-tokens.",
}


@dataclass
class Cause:
    """One reason for the tail, its evidence, and what to change."""

    id: str
    evidence: str
    change: str
    seconds: float
    """What it adds to each of the hundredth of requests that it hits hardest."""


class _Blame:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.left = {name: part.copy() for name, part in table.parts.items()}
        self.lost: dict[str, Floats] = defaultdict(lambda: np.zeros(len(table.total)))
        self.evidence: dict[str, tuple[float, str]] = {}
        self.noticeable_s = min(1.0, max(0.1, 0.4 * float(np.median(table.size))))

    def slow(self, *parts: str) -> Mask:
        return np.asarray(sum(self.left[part] for part in parts) > self.noticeable_s / 2)

    def put(self, cause: str, parts: tuple[str, ...], where: Mask, evidence: str) -> None:
        seconds = np.sum([self.left[part] for part in parts], axis=0) * where
        for part in parts:
            self.left[part] *= ~where
        self.lost[cause] += seconds
        self.evidence[cause] = max(self.evidence.get(cause, (0, "")), (float(seconds.sum()), evidence))


_WORKER = ("start", "stalls", "pace")


def _blame_workers(table: Table, blame: _Blame, everyone: Mask) -> None:
    slow = blame.slow(*_WORKER)
    beside = table.beside(table.is_large, table.sent, table.flowing, table.sent, table.ended)
    if (slow & beside).sum() > 0.6 * slow.sum() > 0 and slow[beside].mean() > 2 * slow[~beside].sum() / max(
        1, (~beside).sum()
    ):
        large = f"{np.median(table.prompt[table.is_large]):,.0f}"
        blame.put(
            "prefill-stall",
            _WORKER,
            beside,
            f"they shared a worker with the prefill of a prompt of about {large} tokens",
        )
    if patterns.in_lulls(table, blame.slow("start") & ~blame.slow("stalls", "pace")):
        blame.put("batching-window", ("start",), everyone, "the first token is late when traffic is low")
    if (cold := patterns.on_a_new_worker(table, blame.slow(*_WORKER))).any():
        blame.put(
            "cold-start",
            _WORKER,
            cold,
            f"they ran on workers in use for at most {table.worker_age[cold].max():.0f} s",
        )
    if period := patterns.period_s(table, slow := blame.slow(*_WORKER)):
        blame.put("contention", _WORKER, everyone, f"workers slow down every {in_words(period)}")
    elif worker := patterns.one_worker(table, slow):
        here = table.worker == worker
        shares = (
            f"{slow[here].mean():.0%} of requests on {worker} are slow, and "
            f"{slow[~here].mean():.0%} elsewhere"
        )
        blame.put("contention", _WORKER, here, shares)
    # With no pattern to go on, a delay must be larger to count: any machine has hiccups.
    plain = np.sum([blame.left[part] for part in _WORKER], axis=0) > 2.5 * blame.noticeable_s
    blame.put(
        "prefill-stall",
        ("stalls",),
        plain,
        "their tokens stop and start, as when prompts are computed beside them",
    )
    load = at_once(table.sent, table.ended, table.flowing)
    if (slow := blame.slow("start", "pace")).any() and (
        slow.all() or np.median(load[slow]) > 1.2 * np.median(load[~slow])
    ):
        blame.put("headroom", ("start", "pace"), plain, "engines queue or slow down when they are fullest")
    blame.put(
        "contention", ("start", "pace"), plain, "workers are slow at times, with no more load than usual"
    )


def _blame_waits(table: Table, blame: _Blame, wrong: Mask, everyone: Mask) -> None:
    alone = at_once(table.sent, table.ended, table.arrival) == 0
    blame.put("cold-start", ("wait",), alone & (table.worker_age < 5), "they waited for a worker to start")
    held = table.ended - table.sent
    if (share := held[wrong].sum() / max(1e-9, held.sum())) > 0.4:
        blame.put(
            "misprediction",
            ("wait",),
            everyone,
            f"long answers predicted short took {share:.0%} of all slot time",
        )
    waited = blame.slow("wait").mean()
    blame.put(
        "headroom",
        ("wait",),
        everyone,
        f"{waited:.1%} of requests waited over {in_words(blame.noticeable_s / 2)} in the router",
    )


def _blame_evictions(evictions: Evictions, blame: _Blame, everyone: Mask) -> None:
    """Where they are much of all prefill, they are also why others wait and stall."""
    if evictions.missed.any():
        is_much = evictions.share_of_prefill > 0.3
        parts, where = (("wait", *_WORKER), everyone) if is_much else (("start",), evictions.missed)
        blame.put("cache-evicted", parts, where, evictions.evidence())
        blame.lost["cache-evicted"] = np.maximum(blame.lost["cache-evicted"], evictions.lost_s)


def causes_of(table: Table, evictions: Evictions, refused: int) -> list[Cause]:
    """Likeliest first. `refused` is the requests that the queue turned away."""
    blame, everyone, wrong = _Blame(table), np.ones(len(table.total), bool), patterns.mispredicted(table)
    clients = sorted(set(table.client[blame.slow("client")]))
    which = f", from {len(clients)} of {len(set(table.client))} client addresses ({', '.join(clients[:3])})"
    slow = "some requests are slow to arrive or to be read" + which * any(clients)
    blame.put("network", ("client",), everyone, slow)
    _blame_evictions(evictions, blame, everyone)
    _blame_workers(table, blame, everyone)
    _blame_waits(table, blame, wrong, everyone)
    ranked = {}
    for name, lost in blame.lost.items():
        if (seconds := float(lost[table.worst(lost)].mean())) > blame.noticeable_s:
            change = evictions.cure() if name == "cache-evicted" else CHANGES[name]
            ranked[name] = seconds, Cause(name, blame.evidence[name][1], change, round(seconds, 3))
    if refused > len(table.total) / 100 and "headroom" not in ranked:
        ranked["headroom"] = (
            table.median,
            Cause("headroom", f"the queue turned {refused} requests away", CHANGES["headroom"], 0),
        )
    slowest, usual_s = table.worst(table.total), float(np.median(table.size))
    if (seconds := float(table.size[slowest].mean()) - usual_s) > max(0.1, 2 * usual_s):
        sizes = [
            f"{np.median(table.prompt[rows]):,.0f} tokens in and {np.median(table.output[rows]):,.0f} out"
            for rows in (slowest, everyone)
        ]
        evidence = {"variable-cost": f"the slowest have {sizes[0]}, against {sizes[1]} at the median"}
        if wrong[slowest].mean() >= 0.5:
            predicted = (
                f"{np.median(table.predicted[wrong]):.0f} tokens, and gave "
                f"{np.median(table.output[wrong]):,.0f}"
            )
            evidence["misprediction"] = (
                f"{wrong.sum()} answers in the short pool were predicted at about {predicted}"
            )
        for name, text in evidence.items():
            # A long answer is not a delayed one, so its size comes after every cause of delay.
            rank = 0 if name == "misprediction" else -1
            ranked.setdefault(name, (rank, Cause(name, text, CHANGES[name], round(seconds, 3))))
    return [cause for _, cause in sorted(ranked.values(), key=lambda entry: -entry[0])]
