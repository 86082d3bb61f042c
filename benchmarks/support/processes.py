"""Workers and routers as real processes on loopback."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

TAILCUT = [sys.executable, "-m", "tailcut.cli"]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


_ports = itertools.count(10_000 + os.getpid() % 100 * 200)


def free_port() -> int:
    """From below the range that outgoing connections use, so that it stays free across a restart."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


@dataclass
class Server:
    """A process that listens."""

    process: psutil.Process
    url: str
    grpc: str = ""
    admin: str = ""
    with_children: bool = True

    def _family(self) -> list[psutil.Process]:
        return [self.process, *(self.process.children(recursive=True) if self.with_children else ())]

    def cpu_s(self) -> float:
        """With helper processes, running or ended."""
        return sum(sum(process.cpu_times()[:4]) for process in self._family())

    def memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in self._family()) / 1e6

    def wait(self) -> "Server":
        for _ in range(1200):
            with contextlib.suppress(OSError):
                _direct.open(f"{self.url}/health", timeout=2).close()
                return self
            if self.process.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.1)
        raise RuntimeError(f"{self.url} did not start")


@contextlib.contextmanager
def started(
    *command: object, port: int, log: IO[bytes] | None = None, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        stderr=log or subprocess.DEVNULL,
        env={**os.environ, **(env or {})},
    ) as child:
        try:
            yield Server(psutil.Process(child.pid), f"http://127.0.0.1:{port}")
        finally:
            child.kill()


def worker(slots: int, speed: float | None, *flags: object) -> contextlib.AbstractContextManager[Server]:
    port = free_port()
    settings = "--port", port, "--max-num-seqs", slots, *(("--tokens-per-second", speed) if speed else ())
    return started(*TAILCUT, "worker", "sim", "simulated", *settings, *flags, port=port)


@contextlib.contextmanager
def workers(count: int, slots: int, speed: float | None, *flags: object) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(worker(slots, speed, *flags)) for _ in range(count)]
        yield [server.wait().url for server in servers]


@contextlib.contextmanager
def tailcut(urls: Sequence[str], pools: Sequence[str], slots: int, *flags: object) -> Iterator[Server]:
    http, grpc, admin = free_port(), free_port(), free_port()
    members = [f"--worker={pool}={url}" for pool, url in zip(pools, urls, strict=True)]
    ports = "--http-port", http, "--grpc-port", grpc, "--admin-port", admin
    with started(*TAILCUT, "route", *members, "--slots", slots, *ports, *flags, port=http) as server:
        server.grpc, server.admin = f"grpc://127.0.0.1:{grpc}", f"http://127.0.0.1:{admin}"
        yield server.wait()


@contextlib.contextmanager
def peer(urls: Sequence[str], policy: str, *flags: object, name: str = "vllm-router") -> Iterator[Server]:
    port = free_port()
    listening = "--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"
    quiet = "--prometheus-port", free_port(), "--log-level", "error"
    program = [
        Path(sys.executable).with_name(name),
        *(["launch", "--backend", "vllm"] if name == "smg" else []),
    ]
    with started(
        *program, *listening, *quiet, "--policy", policy, *flags, "--worker-urls", *urls, port=port
    ) as server:
        yield server.wait()
