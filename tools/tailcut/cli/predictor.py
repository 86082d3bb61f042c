"""predictor train, eval and predict."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from tailcut.cli.options import AsJson, Column, PredictorFolder, Service, hints_of
from tailcut.cli.output import usable
from tailcut.tools.readers.services import EVERY
from tailcut.tools.readers.traffic import read_rows

app = Typer(no_args_is_help=True, help="Train, evaluate and try the output-length predictor.")

_ROWS = "JSON Lines or CSV, plain or gzip. A row has messages or prompt"
_KNOWN = f"{_ROWS}, and output_tokens, usage or a response. Request logs and ShareGPT files work too."


@app.command()
def train(
    files: Annotated[list[Path], Argument(metavar="FILE...", help=_KNOWN)],
    out: Annotated[Path, Option(metavar="DIR", help="Folder to write the predictor to.")],
    column: Column = None,
    service: Service = None,
) -> None:
    """Train a predictor on prompts whose answers' lengths are known."""
    from tailcut.router.predict import folder
    from tailcut.router.predict.train import train
    from tailcut.tools.readers.examples import read_examples

    rows = [row for path in files for row in usable(*read_examples(path, hints_of(column, service=service)))]
    folder.write(folder.files_of(train(rows)), out)
    print(f"Trained on {len(rows)} rows; wrote {out}")


@app.command("eval")
def evaluate(
    file: Annotated[Path, Argument(help=_KNOWN)],
    predictor: PredictorFolder = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the scores: .png, .svg or .pdf.")] = None,
    column: Column = None,
    service: Service = None,
    as_json: AsJson = False,
) -> None:
    """Score a predictor on prompts that it was not trained on."""
    from tailcut.router.predict.evaluate import Evaluation
    from tailcut.router.predict.model import Predictor
    from tailcut.tools.readers.examples import read_examples

    result = Evaluation(
        Predictor.load(predictor), usable(*read_examples(file, hints_of(column, service=service)))
    )
    scores = {name: vars(each) for name, each in result.scores.items()}
    if as_json:
        print(json.dumps({"rows": result.rows, **scores.pop("predictor"), "baselines": scores}))
    else:
        print(
            f"{result.rows} whole answers".ljust(20)
            + "".join(f"{name.replace('_', ' '):>15}" for name in scores)
        )
        for measure in scores["predictor"]:
            cells = ("-" if each[measure] is None else f"{each[measure]:.3f}" for each in scores.values())
            print(f"{measure.replace('_', ' '):20}" + "".join(f"{cell:>15}" for cell in cells))
    if plot:
        result.plot(plot)


@app.command()
def predict(
    file: Annotated[Path, Argument(help=f"{_ROWS}.")],
    predictor: PredictorFolder = None,
    column: Column = None,
) -> None:
    """Print a JSON line a row: tokens, p90 and pool. A bad row gets a line with error, and exit status 1."""
    from tailcut.core.errors import InputError
    from tailcut.core.spec.routing import RouterConfig
    from tailcut.router.predict.model import Predictor

    model, config = Predictor.load(predictor), RouterConfig.default()
    rows, bad = read_rows(file, hints_of(column, service=EVERY), labelled=False)
    print(f"tailcut: read {file}: {bad.summary}", file=sys.stderr)
    lines: list[tuple[int, object]] = [
        (line, {"error": problem, "line": line}) for line, problem in bad.problems
    ]
    for row in rows:
        tokens, p90 = model.predict(row.prompt)
        lines.append((row.line, {"tokens": tokens, "p90": p90, "pool": config.home(tokens).name}))
    for _, said in sorted(lines, key=lambda each: each[0]):
        print(json.dumps(said))
    if bad:
        raise InputError(str(bad))
