"""Sends the same load to several servers so that they can be compared fairly.

They may share their engines, so they take turns. Each is warmed up first. The order of turns is reversed in
every round, so that a machine which grows slower or faster meanwhile favours neither.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic import load, verdict
from tailcut.tools.traffic.arrivals import Floats, poisson
from tailcut.tools.traffic.differences import differences
from tailcut.tools.traffic.prompts import drawn
from tailcut.tools.traffic.report import Outcomes
from tailcut.tools.traffic.senders import Sender

_LEAST_ROUND_S = 5
"""A queue takes time to build up, so a short run gets two rounds and not four."""
_SHORTEST_STEP_S, _LONGEST_STEP_S = 15.0, 240.0
_LEAST_IN_A_STEP = 40
_GROWTH = 1.6
_NEAR_ENOUGH = 1.15
_MOST_STEPS = 14
_MOST_RATE = 1000
_QUEUEING_SHARE = 0.25
"""A server has begun to queue once this share of its requests are delayed."""


def rounds_of(arrivals: Floats) -> list[slice]:
    count = min(len(arrivals), 4 if arrivals[-1] - arrivals[0] >= 4 * _LEAST_ROUND_S else 2)
    return [slice(part[0], part[-1] + 1) for part in np.array_split(np.arange(len(arrivals)), count)]


@dataclass
class Trial:
    """The prompts, and how they are sent."""

    prompts: Sequence[Row]
    timeout_s: float
    seed: int = 0
    has_own_caches: bool = True
    """Each run gets a `cache_salt` of its own, or it would find its prompts cached by an earlier run."""
    ended: Callable[[], object] = int
    """It is called after each answer."""
    _step_s: float = _SHORTEST_STEP_S

    def rows(self, count: int, seed: int) -> list[Row]:
        """A prompt that has to be sent again gets another salt too."""
        rows, salt = (
            [self.prompts[index] for index in drawn(len(self.prompts), count, seed)],
            os.urandom(8).hex(),
        )

        def salted(place: int, row: Row) -> Row:
            own = f"{salt}{place // len(self.prompts)}{row.request.get('cache_salt', '')}"
            return dataclasses.replace(row, request=row.request | {"cache_salt": own})

        return [salted(place, row) for place, row in enumerate(rows)] if self.has_own_caches else rows

    async def run(self, send: Sender, arrivals: Floats, seed: int) -> Outcomes:
        return await load.drive(send, self.rows(len(arrivals), seed), arrivals, self.timeout_s, self.ended)

    async def warm_up(self, sends: Mapping[str, Sender], arrivals: Floats) -> None:
        for send in sends.values() if len(arrivals) else ():
            await self.run(send, arrivals - arrivals[0], self.seed + 1)

    async def measure(self, sends: Mapping[str, Sender], arrivals: Floats) -> dict[str, Outcomes]:
        """Several servers take turns. One alone is sent all its requests without a break."""
        if len(sends) == 1:
            return {name: await self.run(send, arrivals, self.seed) for name, send in sends.items()}
        rows = {name: self.rows(len(arrivals), self.seed) for name in sends}
        batches: dict[str, list[load.Batch]] = {name: [] for name in sends}
        order = list(sends)
        for part in rounds_of(arrivals):
            times = arrivals[part] - arrivals[part][0]
            for name in order:
                batch = await load.send_batch(
                    sends[name], rows[name][part], times, self.timeout_s, self.ended
                )
                batches[name].append(batch)
            order.reverse()
        return {name: load.outcomes_of(each) for name, each in batches.items()}

    def verdicts(self, runs: Mapping[str, Outcomes], arrivals: Floats) -> dict[str, verdict.Verdict]:
        """Judges each of the other runs against the first."""
        (_, baseline), *others = runs.items()
        rounds = rounds_of(arrivals)
        return {
            name: verdict.judge(baseline, run, list(differences(baseline, run, rounds, self.timeout_s)))
            for name, run in others
        }

    async def _step(self, send: Sender, rate: float) -> Outcomes:
        """A step must outlast most answers several times, or the engines would not fill up during it.

        Every step begins with the same requests, so that only the rate differs.
        """
        while True:
            count = max(_LEAST_IN_A_STEP, round(rate * self._step_s))
            run = await self.run(send, poisson(count, rate, self.seed, bursts=False), self.seed)
            self._step_s = float(np.clip(4 * np.quantile(run.unloaded, 0.75), self._step_s, _LONGEST_STEP_S))
            if count / rate >= 0.7 * self._step_s or run.more["delayed"] >= _QUEUEING_SHARE:
                return run

    async def rate_that_queues(self, send: Sender, rate: float, tell: Callable[[str], object]) -> float:
        """Raises the rate step by step until the server queues, and then narrows it down.

        If the client itself falls behind first, this is the highest rate that it kept up.
        """
        calm, queueing, least_failed = 0.0, math.inf, 1.0
        for _ in range(_MOST_STEPS):
            run = await self._step(send, rate)
            if verdict.is_client_behind(run):
                tell(f"at {rate:.3g} requests a second, this client fell behind")
                return calm or rate
            delayed, failed = run.more["delayed"], float(np.isinf(run.total).mean())
            tell(f"at {rate:.3g} requests a second, {delayed:.0%} were delayed and {failed:.0%} failed")
            if failed == 1 and not calm:  # then the fault is not the rate
                return rate
            least_failed = min(least_failed, failed)
            is_queueing = delayed >= _QUEUEING_SHARE or failed > least_failed + _QUEUEING_SHARE
            calm, queueing = (calm, rate) if is_queueing else (rate, queueing)
            if queueing <= _NEAR_ENOUGH * calm or calm >= _MOST_RATE:
                break
            rate = rate * _GROWTH if queueing == math.inf else math.sqrt(calm * queueing) or rate / _GROWTH
        return calm if queueing == math.inf else queueing
