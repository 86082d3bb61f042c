"""predictor train, eval and predict."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from tailcut.cli.options import AsJson, PredictorFolder
from tailcut.cli.output import usable
from tailcut.core.promptfile import read_rows

app = Typer(no_args_is_help=True, help="Train, evaluate and try the output-length predictor.")

_ROWS = "JSON Lines or CSV, plain or gzip. A row has messages or prompt"


@app.command()
def train(
    files: Annotated[list[Path], Argument(metavar="FILE...", help=f"{_ROWS}, and output_tokens.")],
    out: Annotated[Path, Option(metavar="DIR", help="Folder to write the predictor to.")],
) -> None:
    """Train a predictor on prompts whose answers' lengths are known."""
    from tailcut.router.predict import folder
    from tailcut.router.predict.train import train

    rows = [row for path in files for row in usable(*read_rows(path, labelled=True))]
    folder.save(train([row.prompt for row in rows], [row.output_tokens or 0 for row in rows]), out)
    print(f"Trained on {len(rows)} rows; wrote {out}")


@app.command("eval")
def evaluate(
    file: Annotated[Path, Argument(help=f"{_ROWS}, and output_tokens.")],
    predictor: PredictorFolder = None,
    as_json: AsJson = False,
) -> None:
    """Score a predictor on prompts that it was not trained on."""
    from tailcut.router.predict.evaluate import evaluate
    from tailcut.router.predict.model import Predictor

    scores = dataclasses.asdict(evaluate(Predictor.load(predictor), usable(*read_rows(file, labelled=True))))
    lines = (
        f"{name.replace('_', ' '):22}{'-' if value is None else value}" for name, value in scores.items()
    )
    print(json.dumps(scores) if as_json else "\n".join(lines))


@app.command()
def predict(file: Annotated[Path, Argument(help=f"{_ROWS}.")], predictor: PredictorFolder = None) -> None:
    """Print a JSON line a row: tokens, p90 and pool. A bad row gets a line with error, and exit status 1."""
    from tailcut.core.errors import InputError
    from tailcut.core.routing import RouterConfig
    from tailcut.router.predict.model import Predictor

    model, config = Predictor.load(predictor), RouterConfig.default()
    rows, bad = read_rows(file, labelled=False)
    lines: dict[int, object] = {line: {"error": problem, "line": line} for line, problem in bad.problems}
    for row in rows:
        tokens, p90 = model.predict(row.prompt)
        lines[row.line] = {"tokens": tokens, "p90": p90, "pool": config.pools[config.home(tokens)].name}
    for line in sorted(lines):
        print(json.dumps(lines[line]))
    if bad:
        raise InputError(str(bad))
