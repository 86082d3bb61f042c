"""A service's workers as processes on this machine."""

import asyncio
import contextlib
import ctypes
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from tailcut.core.errors import InputError, require_extra
from tailcut.core.launch import worker_command
from tailcut.core.ports import url_of
from tailcut.core.spec import Pool, Spec

_HOST = "127.0.0.1"
_RESTART_AFTER_S = 5.0
_NO_REPORTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": _HOST,
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Process:
    pool: str
    url: str
    gpus: list[str]
    handle: "subprocess.Popen[bytes]"
    output: IO[bytes]
    leaving: bool = False

    def last_words(self) -> str:
        self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - 1500))
        return self.output.read().decode(errors="replace").strip()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _visible_gpus() -> list[str]:
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(filter(None, named.split(",")))
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.split()
    return []


class LocalFleet:
    def __init__(self, spec: Spec) -> None:
        if spec.engine.type == "torch":
            require_extra("torch", "torch", "transformers")
        self._vllm = shutil.which("vllm") or shutil.which("vllm", path=os.path.dirname(sys.executable))
        if spec.engine.type == "vllm" and not self._vllm:
            raise InputError(
                "engine.type is vllm, and there is no vllm command: install vLLM, or use torch or sim"
            )
        self._spec = spec
        self._gpus = _visible_gpus() if any(map(spec.gpus_of, spec.pools)) else []
        self._prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        self._crashed_at: dict[str, float] = {}
        self.processes: list[Process] = []

    def members(self, pool: str | None = None) -> list[Process]:
        return [p for p in self.processes if not p.leaving and pool in (None, p.pool)]

    def reap(self) -> list[str]:
        """Forgets the processes that have ended, and describes those that were not asked to."""
        crashes = []
        for process in [p for p in self.processes if p.handle.poll() is not None]:
            if not process.leaving:
                self._crashed_at[process.pool] = time.monotonic()
                code = process.handle.returncode
                crashes.append(f"a worker of pool {process.pool} exited with {code}:\n{process.last_words()}")
            self.processes.remove(process)
            process.output.close()
        return crashes

    def scale(self, pool: Pool, replicas: int, in_flight: Mapping[str, int]) -> list[Process]:
        """Starts what is missing. Returns the emptiest of what is over, to unroute and `stop`."""
        members = self.members(pool.name)
        if time.monotonic() - self._crashed_at.get(pool.name, -_RESTART_AFTER_S) >= _RESTART_AFTER_S:
            for _ in range(replicas - len(members)):
                self._start(pool)
        surplus = sorted(members, key=lambda p: in_flight.get(p.url, -1))[: max(0, len(members) - replicas)]
        for process in surplus:
            process.leaving = True
        return surplus

    def stop(self, process: Process) -> None:
        """It finishes its answers first."""
        process.leaving = True
        process.handle.terminate()

    def _start(self, pool: Pool) -> None:
        taken = {gpu for process in self.processes for gpu in process.gpus}
        gpus = [gpu for gpu in self._gpus if gpu not in taken][: self._spec.gpus_of(pool)]
        if self._gpus and len(gpus) < self._spec.gpus_of(pool):
            return
        port = _free_port()
        program, *arguments = worker_command(self._spec, pool, _HOST, port)
        command = [str(self._vllm)] if program == "vllm" else [sys.executable, "-P", "-m", "tailcut.cli"]
        # Replicas share the cores, and more threads than cores makes torch many times slower.
        threads = max(1, (os.cpu_count() or 1) // max(2, sum(p.min_replicas for p in self._spec.pools)))
        env = {
            "OMP_NUM_THREADS": str(threads),
            **_NO_REPORTS,
            **os.environ,
            **(self._spec.engine_of(pool).env or {}),
        }
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `reap`
        handle = subprocess.Popen(
            command + arguments,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for us: we stop workers after the router has drained
            preexec_fn=self._end_with_parent,
        )
        self.processes.append(Process(pool.name, url_of(_HOST, port), gpus, handle, output))

    def _end_with_parent(self) -> None:
        if self._prctl:
            self._prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG

    async def close(self) -> None:
        for process in self.processes:
            self.stop(process)
        deadline = time.monotonic() + 15
        try:
            while self.processes and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
                self.reap()
        finally:
            for process in self.processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.handle.pid, signal.SIGKILL)
                process.handle.wait()
            self.reap()
