"""Gives each part of each request's delay to one cause, or to none where the evidence is weak."""

from collections import defaultdict

import numpy as np

from tailcut.core.stats import in_words
from tailcut.router.explain import patterns
from tailcut.router.explain.delays import Delays
from tailcut.router.explain.evictions import Evictions
from tailcut.router.explain.table import Floats, Mask, Table, at_once

_UNEXPLAINED = "late_start", "slow_tokens"
_MUCH_OF_PREFILL = 0.25
"""Where evictions cause this share of all prefill, they are also why other requests wait and stall."""
_MUCH_OF_SLOT_TIME = 0.4
_MOST_NAMED = 3


class Blame:
    """Each rule takes its part of what is left, so the more particular ones go first."""

    def __init__(self, table: Table, delays: Delays, evictions: Evictions) -> None:
        self._table = table
        self._left = dict(delays.parts)
        self.lost: dict[str, Floats] = defaultdict(lambda: np.zeros(len(table.total)))
        """By cause: the seconds that it cost each request."""
        self._evidence: dict[str, tuple[float, str]] = {}
        self.noticeable_s = float(np.clip(0.4 * np.median(delays.unloaded), 0.1, 1.0))
        """A smaller delay is within any machine's hiccups."""
        self._clients_and_links()
        self._caches(evictions)
        self._faults_of_workers()
        self._waits()
        self._load(delays)

    def evidence(self, cause: str) -> str:
        """That of the rule which gave it the most."""
        return self._evidence[cause][1]

    def _slow(self, *parts: str) -> Mask:
        return np.asarray(sum(self._left[part] for part in parts) > self.noticeable_s / 2)

    def _put(self, cause: str, parts: tuple[str, ...], evidence: str, where: Mask | bool = True) -> None:
        seconds = np.sum([self._left[part] for part in parts], axis=0) * where
        for part in parts:
            self._left[part] = np.where(where, 0, self._left[part])
        self.lost[cause] += seconds
        hit = float((seconds > self.noticeable_s).sum())
        self._evidence[cause] = max(self._evidence.get(cause, (-1, "")), (hit, evidence))

    def _clients_and_links(self) -> None:
        table = self._table
        clients = sorted(set(table.client[self._slow("client")]))
        evidence = "some requests are slow to arrive or to be read"
        if any(clients):
            named = ", ".join(clients[:_MOST_NAMED])
            evidence += f", from {len(clients)} of {len(set(table.client))} client addresses ({named})"
        self._put("network", ("client",), evidence)
        if (slow := self._slow("transfer")).any():
            took, tokens = np.median(table.known["transfer"][slow]), np.median(table.prompt[slow])
            evidence = f"slow hand-offs typically took {in_words(took)}, for prompts of {tokens:,.0f} tokens"
            self._put("slow-hand-off", ("transfer",), evidence)

    def _caches(self, evictions: Evictions) -> None:
        if evictions.missed.any():
            self._put("cache-evicted", ("missed",), evictions.evidence(), evictions.missed)
        if evictions.share_of_prefill > _MUCH_OF_PREFILL:
            self._put("cache-evicted", ("wait", "prefills", "late_start"), evictions.evidence())

    def _faults_of_workers(self) -> None:
        table = self._table
        if patterns.in_lulls(table, self._slow("late_start") & ~self._slow("slow_tokens")):
            self._put("batching-window", ("late_start",), "the first token is late when traffic is low")
        if (cold := patterns.on_a_new_worker(table, self._slow(*_UNEXPLAINED))).any():
            evidence = f"they ran on workers in use for at most {table.worker_age[cold].max():.0f} s"
            self._put("cold-start", _UNEXPLAINED, evidence, cold)
        # A late start alone may be a queue inside the engine, which bursts cause at regular times too.
        slow = self._slow("slow_tokens")
        if period_s := patterns.period_s(table, slow):
            self._put("contention", _UNEXPLAINED, f"workers slow down every {in_words(period_s)}")
        elif (here := patterns.on_slow_workers(table, slow)).any():
            workers = ", ".join(np.unique(table.worker[here])[:_MOST_NAMED])
            evidence = (
                f"{slow[here].mean():.0%} of requests on {workers} are slower than the load there explains, "
                f"and {slow[~here].mean():.0%} elsewhere"
            )
            self._put("contention", _UNEXPLAINED, evidence, here)
        stood_still = patterns.during_a_standstill(table, self._left["slow_tokens"])
        evidence = "a worker stood still, for no reason that shows in this log (give every router's)"
        self._put("contention", (*_UNEXPLAINED, "wait"), evidence, stood_still)

    def _waits(self) -> None:
        table = self._table
        evidence = "they waited for a worker or an adapter to load"
        self._put("cold-start", ("wait",), evidence, patterns.waited_for_a_start(table))
        held_s = table.ended - table.sent
        share = held_s[patterns.mispredicted(table)].sum() / max(1e-9, held_s.sum())
        if share > _MUCH_OF_SLOT_TIME:
            self._put(
                "misprediction", ("wait",), f"long answers predicted short took {share:.0%} of all slot time"
            )
        waited = f"{self._slow('wait').mean():.1%} of requests waited over {in_words(self.noticeable_s / 2)}"
        self._put("headroom", ("wait",), f"{waited} in the router")

    def _load(self, delays: Delays) -> None:
        table = self._table
        new_tokens = np.average(table.prompt - table.cached, weights=delays.prefill + 1e-12)
        evidence = f"they shared a worker with the prefills of prompts of about {new_tokens:,.0f} new tokens"
        self._put("prefill-stall", ("prefills",), evidence)
        self._put("headroom", ("fuller_steps",), "full batches make the tokens slow")
        running, slow = at_once(table.sent, table.ended, table.sent), self._slow("late_start")
        if slow.any() and (slow.all() or np.median(running[slow]) > 1.2 * np.median(running[~slow])):
            self._put("headroom", ("late_start",), "requests queue inside the engines when those are fullest")
