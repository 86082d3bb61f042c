"""CPU for a 200-chunk answer under `tailcut up`, with local workers and on Ray. Run it with `make
bench-ray`."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.live.cost import cpu_ms
from benchmarks.support import processes
from benchmarks.support.inputs import print_table
from tailcut.core import lifetime
from tailcut.core.spec.service import API_VERSION, KIND
from tailcut.tools.traffic.prompts import made_up


def _table(path: Path) -> Iterator[list[object]]:
    for name, flags in (("local", []), ("Ray", ["--ray", "local"])):
        port = processes.free_port()
        with processes.started(
            *processes.TAILCUT, "up", "-f", path, "--http-port", port, "--grpc-port", 0, *flags, port=port
        ) as up:
            up.wait()
            alone = processes.Server(up.process, up.url, with_children=False)
            yield [
                name,
                *(
                    statistics.median(lifetime.run(cpu_ms(s, up.url, made_up(200, n))) for n in range(3))
                    for s in (alone, up)
                ),
            ]
            up.process.terminate()
            up.process.wait()


def main() -> None:
    pools = [{"name": "all", "minReplicas": 3, "maxReplicas": 3}]
    spec = {
        "model": "simulated",
        "engine": {"type": "sim", "slots": 64, "sim": {"tokensPerSecond": 200}},
        "pools": pools,
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "service.yaml")).write_text(
            json.dumps({"apiVersion": API_VERSION, "kind": KIND, "spec": spec})
        )
        print_table(["fleet", "the router, ms", "with the workers and Ray's own processes, ms"], _table(path))


if __name__ == "__main__":
    main()
