"""Two routers and their simulated workers, as processes that can be stopped and started again."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import IO

from benchmarks.support import processes
from benchmarks.support.impostors import Gate

POOLS = ["short", "short", "medium", "medium", "long", "long"]
SLOTS = 8


@dataclass
class Member:
    """A process that is started again on the same ports."""

    command: list[object]
    port: int
    log: IO[bytes]
    grpc: int = 0
    admin: int = 0
    key: str = ""
    """What a router shows to workers, by which a partition tells it from the other."""
    routed: bool = False
    """Whether a load balancer would send to it."""
    exits: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def start(self, *flags: object) -> None:
        self.exits.close()
        self.server = self.exits.enter_context(
            processes.started(
                *processes.TAILCUT,
                *self.command,
                *flags,
                port=self.port,
                log=self.log,
                env={"TAILCUT_WORKER_KEY": self.key},
            )
        )
        await asyncio.to_thread(self.server.wait)
        self.routed = True


def workers(log: IO[bytes]) -> list[Member]:
    engine = ["worker", "sim", "simulated", "--max-num-seqs", SLOTS, "--tokens-per-second", 200]
    return [Member([*engine, "--port", (port := processes.free_port())], port, log) for _ in POOLS]


def routers(worker_ports: list[int], log: IO[bytes]) -> tuple[list[Member], list[Gate]]:
    """Each router is dialled by the other through its gate, which the caller opens."""
    flags = [f"--worker={pool}=127.0.0.1:{port}" for pool, port in zip(POOLS, worker_ports, strict=True)]
    flags += [f"--slots={SLOTS}", "--stall-timeout=3s", "--client-timeout=4s"]
    peer_ports = [processes.free_port() for _ in range(2)]
    gates = [Gate(processes.free_port(), port) for port in peer_ports]
    members = []
    for own, other in zip(peer_ports, reversed(gates), strict=True):
        http, rpc, admin = (processes.free_port() for _ in range(3))
        listening = [
            f"--http-port={http}",
            f"--grpc-port={rpc}",
            f"--admin-port={admin}",
            f"--peer-port={own}",
        ]
        command: list[object] = ["route", *flags, *listening, f"--peer=127.0.0.1:{other.port}"]
        members.append(Member(command, http, log, rpc, admin, f"router-{own}"))
    return members, gates
