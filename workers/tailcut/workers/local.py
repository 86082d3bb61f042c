"""A service's workers as processes on this machine."""

import asyncio
import contextlib
import os
import subprocess
import time
from collections import Counter
from collections.abc import Mapping

from tailcut.core.errors import InputError
from tailcut.core.spec.pool import Pool
from tailcut.core.spec.service import Spec
from tailcut.workers.fleet import UNROUTE_S, Members
from tailcut.workers.process import EngineProcess, program_of

_RESTART_AFTER_S = 5.0


def _visible_gpus() -> list[str]:
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(filter(None, named.split(",")))
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.split()
    return []


class Gpus:
    """This machine's, which all its fleets share."""

    def __init__(self, specs: list[Spec]) -> None:
        pools = [(pool.min_replicas, spec.gpus_of(pool)) for spec in specs for pool in spec.pools]
        self.are_wanted = any(gpus for _, gpus in pools)
        self.all = _visible_gpus() if self.are_wanted else []
        self.taken: dict[EngineProcess, list[str]] = {}
        self.least_replicas = sum(replicas for replicas, _ in pools)
        needed = sum(replicas * gpus for replicas, gpus in pools)
        if 0 < len(self.all) < needed:
            raise InputError(
                f"the pools' minReplicas need {needed} GPUs, and this machine has {len(self.all)}"
            )

    @property
    def free(self) -> list[str]:
        return [gpu for gpu in self.all if not any(gpu in taken for taken in self.taken.values())]


class LocalFleet:
    """Workers as child processes."""

    def __init__(self, spec: Spec, gpus: Gpus) -> None:
        for pool in spec.pools:
            program_of(spec, pool)
        self._spec = spec
        self._gpus = gpus
        self._crashed_at: dict[str, float] = {}
        self._processes: list[EngineProcess] = []
        self._leaving: set[EngineProcess] = set()

    def _members(self, pool: str | None = None) -> list[EngineProcess]:
        return [p for p in self._processes if p not in self._leaving and pool in (None, p.pool)]

    def _reap(self) -> list[str]:
        """Forgets the processes that have ended, and describes those that were not asked to."""
        crashes = []
        for process in list(self._processes):
            if report := process.check():
                if process not in self._leaving:
                    self._crashed_at[process.pool] = time.monotonic()
                    crashes.append(report)
                process.kill()
                self._leaving.discard(process)
                self._processes.remove(process)
                del self._gpus.taken[process]
        return crashes

    async def scale(self, replicas: Mapping[str, int], in_use: Mapping[str, int]) -> Members:
        crashes = self._reap()
        without_gpus: Counter[str] = Counter()
        for pool in self._spec.pools:
            members = sorted(self._members(pool.name), key=lambda p: -in_use.get(p.url, -1))
            if time.monotonic() - self._crashed_at.get(pool.name, -_RESTART_AFTER_S) >= _RESTART_AFTER_S:
                for _ in range(replicas[pool.name] - len(members)):
                    if self._gpus.all and len(self._gpus.free) < self._spec.gpus_of(pool):
                        without_gpus[pool.name] += 1
                    else:
                        self._start(pool)
            for emptiest in members[replicas[pool.name] :]:
                self._leaving.add(emptiest)
                asyncio.get_running_loop().call_later(UNROUTE_S, emptiest.stop)
        return Members({p.url: p.pool for p in self._members()}, crashes, len(self._members()), without_gpus)

    def _start(self, pool: Pool) -> None:
        gpus = self._gpus.free[: self._spec.gpus_of(pool)]
        # Replicas share the cores, and more threads than cores makes torch many times slower.
        threads = max(1, (os.cpu_count() or 1) // max(2, self._gpus.least_replicas))
        env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._processes.append(process := EngineProcess(self._spec, pool, "127.0.0.1", env))
        self._gpus.taken[process] = gpus

    async def close(self) -> None:
        self._leaving.update(self._processes)
        for process in self._processes:
            process.stop()
        deadline = time.monotonic() + 15
        try:
            while self._processes and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
                self._reap()
        finally:
            for process in self._processes:
                process.kill()
