import importlib
import os
from pathlib import Path
from typing import Annotated

import typer

SIMULATED = (
    "profiles timing handoff rivals agents pools costs scheduling batching tuning autoscaling mixes "
    "planning flex sharing learning overload tiers misled rules"
)
LIVE = "real split latency cost routers teams cutoff"
MODULES = {name: f"benchmarks.simulated.{name}" for name in SIMULATED.split()}
MODULES |= {name: f"benchmarks.live.{name}" for name in LIVE.split()}
NAMES = list(MODULES)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: {' '.join(NAMES)}")] = None,
    prompts: Path | None = None,
    traces: Path | None = None,
) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from benchmarks.support.inputs import Inputs
    from tailcut.core.errors import InputError

    if unknown := set(names or ()) - set(NAMES):
        raise typer.BadParameter(f"there is no {unknown.pop()}; there are: {', '.join(NAMES)}")
    try:
        inputs = Inputs(prompts, traces)
        for name in names or NAMES:
            module = importlib.import_module(MODULES[name])
            print(f"\n## {name}\n\n{module.__doc__}", flush=True)
            module.run(inputs)
    except InputError as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    typer.run(main)
