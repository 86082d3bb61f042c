"""The `tailcut` command."""

import asyncio
import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tailcut.cli import batch, bench, explain, plan, predictor, processes, serve, simulate, usage
from tailcut.core.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(serve.app)
app.add_typer(simulate.app)
app.add_typer(plan.app)
app.add_typer(bench.app)
app.add_typer(batch.app)
app.add_typer(explain.app)
app.add_typer(usage.app)
app.add_typer(predictor.app, name="predictor")
app.add_typer(processes.app)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("tailcut"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Serve a language model so that short answers stop waiting behind long ones."""


def main() -> None:
    # Our matrices are tiny: a pool of BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Our children exec at once, and gRPC's fork handlers would only log that they skip.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not have every character of an answer
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="tailcut")
    except InputError as error:
        sys.exit(f"tailcut: {error}")
    except asyncio.CancelledError:
        sys.exit(130)
