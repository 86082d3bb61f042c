"""A service's workers as processes on this machine."""

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import Mapping

from tailcut.core.errors import InputError
from tailcut.core.spec.service import Pool, Spec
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


class LocalFleet:
    """Workers as child processes."""

    def __init__(self, spec: Spec) -> None:
        for pool in spec.pools:
            program_of(spec, pool)
        self._spec = spec
        self._gpus = _visible_gpus() if any(map(spec.gpus_of, spec.pools)) else []
        if (
            0
            < len(self._gpus)
            < (needed := sum(pool.min_replicas * spec.gpus_of(pool) for pool in spec.pools))
        ):
            raise InputError(
                f"the pools' minReplicas need {needed} GPUs, and this machine has {len(self._gpus)}"
            )
        self._crashed_at: dict[str, float] = {}
        self._processes: dict[EngineProcess, list[str]] = {}
        """With their GPUs."""
        self._leaving: set[EngineProcess] = set()

    def _members(self, pool: str | None = None) -> list[EngineProcess]:
        return [p for p in self._processes if p not in self._leaving and pool in (None, p.pool)]

    def _reap(self) -> list[str]:
        """Forgets the processes that have ended, and describes those that were not asked to."""
        crashes = []
        for process in list(self._processes):
            if ending := process.ending():
                if process not in self._leaving:
                    self._crashed_at[process.pool] = time.monotonic()
                    crashes.append(ending)
                process.kill()
                self._leaving.discard(process)
                del self._processes[process]
        return crashes

    async def scale(self, replicas: Mapping[str, int], in_flight: Mapping[str, int]) -> Members:
        crashes = self._reap()
        for pool in self._spec.pools:
            members = sorted(self._members(pool.name), key=lambda p: -in_flight.get(p.url, -1))
            if time.monotonic() - self._crashed_at.get(pool.name, -_RESTART_AFTER_S) >= _RESTART_AFTER_S:
                for _ in range(replicas[pool.name] - len(members)):
                    self._start(pool)
            for emptiest in members[replicas[pool.name] :]:
                self._leaving.add(emptiest)
                asyncio.get_running_loop().call_later(UNROUTE_S, emptiest.stop)
        return Members({p.url: p.pool for p in self._members()}, crashes, len(self._members()))

    def _start(self, pool: Pool) -> None:
        taken = {gpu for gpus in self._processes.values() for gpu in gpus}
        gpus = [gpu for gpu in self._gpus if gpu not in taken][: self._spec.gpus_of(pool)]
        if self._gpus and len(gpus) < self._spec.gpus_of(pool):
            return
        # Replicas share the cores, and more threads than cores makes torch many times slower.
        threads = max(1, (os.cpu_count() or 1) // max(2, sum(p.min_replicas for p in self._spec.pools)))
        env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._processes[EngineProcess(self._spec, pool, "127.0.0.1", env)] = gpus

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
